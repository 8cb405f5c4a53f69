"""A report in a few lines, and the tables that the page shares."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anygpu.messages import counted, size_text, time_text
from anygpu.reports import advice
from anygpu.reports.figures import Figures

_WIDTH = 100
_TOP_KERNELS, _TOP_REBUILDS, _TOP_OPS = 5, 10, 4


class Table(NamedTuple):
    title: str
    rows: Sequence[Sequence[str]]  # each ends in words, which figures come before
    most: int | None = None  # rows in the short form


def _share(part: float, whole: float) -> str:
    return f"{min(part / whole, 1):.0%}" if whole else "0%"


def _listed(ops: Sequence[str]) -> str:
    return ", ".join(ops[:_TOP_OPS]) + f" and {len(ops) - _TOP_OPS} more" * (len(ops) > _TOP_OPS)


def summary(report: Figures) -> Iterator[str]:
    if report.not_in_use:
        yield f"anygpu was not in use: {report.not_in_use}"
    elif not report.is_complete:
        yield "This report is unfinished: its process or block had not come to its end."
    for use in report.devices:
        yield f"{use.device} is {use.name} ({use.kind}; {use.driver})"
        yield (
            f"  {counted(use.launches, 'launch')}; peak memory {size_text(use.peak_bytes)}, with "
            f"{size_text(use.reserved_bytes)} reserved of {size_text(use.memory)}"
        )
    for skipped in report.skipped_patches:
        yield f"Slower than it could be: {skipped}"
    if report.dropped_records:
        yield f"The figures lack {counted(report.dropped_records, 'command')} that came too fast."


def tables(report: Figures) -> Iterator[Table]:
    if not report.devices:
        return
    moved = ", ".join(f"{size_text(x.bytes)} {x.direction}" for x in report.copies)
    runs = f"{counted(report.compiled_steps, 'compiled step')}, "
    words = {
        "kernels": f"kernels: {runs}{counted(report.single_ops, 'single op')}",
        "copies": f"copies: {moved or 'none'}",
        "builds": f"builds: {report.kernels_built:,} new, {report.kernels_loaded:,} from the cache",
        "fallbacks": f"fallbacks to the CPU: {sum(x.count for x in report.fallbacks) or 'none'}",
        "python": "Python and TensorFlow, with the device idle",
    }
    rows = [(time_text(x), _share(x, report.seconds), words[k]) for k, x in report.times.items()]
    yield Table(f"Time: {time_text(report.seconds)}", rows)
    total = sum(x.seconds for x in report.kernels)
    kernels = [
        (
            *(time_text(x.seconds), _share(x.seconds, total), f"x{x.launches:,}"),
            x.source if x.ops in ([], [x.source]) else f"{x.source} ({_listed(x.ops)})",
        )
        for x in report.kernels
    ]
    fallbacks = [
        (time_text(x.seconds), f"x{x.count:,}", f"{x.op}: {x.reason}") for x in report.fallbacks
    ]
    rebuilds = [
        (time_text(x.seconds), f"x{x.count:,}", f"{x.name}: {x.cause}") for x in report.rebuilds
    ]
    listed = [
        Table("Top kernels", kernels, _TOP_KERNELS),
        Table("Fallbacks", fallbacks),
        Table("Rebuilds", rebuilds, _TOP_REBUILDS),
    ]
    yield from (table for table in listed if table.rows)


def _wrapped(head: str, words: str) -> list[str]:
    plain = "".join(x if x.isprintable() else "?" for x in words)
    return textwrap.wrap(
        plain, _WIDTH, initial_indent=head, subsequent_indent=" " * len(head),
        break_long_words=False, break_on_hyphens=False,
    )  # fmt: skip


def lines(report: Figures) -> Iterator[str]:
    yield from summary(report)
    for title, rows, most in tables(report):
        shown = rows[:most]
        yield title + f" ({len(shown)} of {len(rows):,})" * (len(shown) < len(rows))
        widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
        for *figures, words in shown:
            head = "".join(f"  {x:>{width}}" for x, width in zip(figures, widths, strict=False))
            yield from _wrapped(f"{head}  ", words)
    if sentences := list(advice.for_report(report)):
        yield "Advice"
        for sentence in sentences:
            yield from _wrapped("  - ", sentence)
