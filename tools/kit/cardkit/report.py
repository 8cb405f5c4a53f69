"""The results as one JSON file and one page of Markdown."""

from __future__ import annotations

import json
import platform
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from cardkit.manifest import Manifest
from cardkit.supervisor import GOOD, NO_TIME, START, Part, Result

NAME = "anygpu-kit"
Results: TypeAlias = Mapping[str, Mapping[str, Result]]  # by part, then by item


def item_name(title: str, precision: str) -> str:
    """Both sides name an item alike, which puts them in one row."""
    return f"{title} [{precision}]"


def write(folder: Path, manifest: Manifest, parts: Sequence[Part], seconds: float) -> str:
    """Returns the Markdown."""
    results = {part.name: part.results for part in parts}
    head = {"commit": manifest.commit, "is_small": manifest.is_small, "seconds": seconds}
    head |= {"python": platform.python_version(), "system": platform.platform()}
    title = "anygpu {commit}, Python {python}, {system}, {seconds:.0f} s".format(**head)
    if manifest.is_small:
        title += ". This is a rehearsal at small sizes"
    facts = [f"- {line}" for line in (title, *_facts(results))]
    text = "\n".join([*facts, "", *_table(results), "", *_problems(results)]).rstrip() + "\n"
    folder.mkdir(parents=True, exist_ok=True)
    for suffix, content in (
        ("json", json.dumps(head | {"parts": results}, indent=1)),
        ("md", text),
    ):
        partial = folder / f"{NAME}.partial"
        partial.write_text(content, "utf-8")
        partial.replace(folder / f"{NAME}.{suffix}")
    return text


def _facts(results: Results) -> Iterator[str]:
    def passed(part: str, item: str) -> Result | None:
        result = results.get(part, {}).get(item)
        return result if result and result["status"] == "passed" else None

    if x := passed("device", "facts"):
        kind = "" if x["is_gpu"] else " (not a GPU)"
        yield (
            f"{x['device']}{kind}, {x['memory'] / 2**30:.1f} GiB, {x['platform']}, "
            f"driver {x['driver']}, schedules for {x['profile']}"
        )
    if x := passed("device", "peaks"):
        yield (
            f"Measured peaks: {x['flops'] / 1e12:.2f} TFLOP/s in float32, "
            f"{x['bandwidth'] / 1e9:.0f} GB/s, {x['launch'] * 1e6:.1f} us for a launch"
        )
    if checks := results.get("selftest"):
        counts = Counter(result["status"] for result in checks.values())
        yield "Self-test: " + ", ".join(f"{count} {status}" for status, count in counts.items())
    if x := passed("pytorch-kernels", "facts") or passed("pytorch-steps", "facts"):
        yield f"PyTorch {x['version']}, eager, on {x['device']}"


def _milliseconds(result: Result | None) -> str:
    if result is None or result["status"] == "skipped":
        return ""
    return f"{result['seconds'] * 1e3:.4g}" if "seconds" in result else result["status"]


def _table(results: Results) -> Iterator[str]:
    """A result that failed its check has no time in it."""
    sides: dict[str, dict[str, Result]] = defaultdict(dict)
    for part in ("kernels", "steps", "pytorch-kernels", "pytorch-steps"):
        for item, result in results.get(part, {}).items():
            if item.endswith("]"):
                side = "theirs" if part.startswith("pytorch") else "ours"
                if item.endswith("[tf32]"):
                    side, item = "tf32", item.replace("[tf32]", "[float32]")
                sides[item][side] = result
    yield "| Case | anygpu, ms | TFLOP/s | PyTorch, ms | With TF32, ms | Of PyTorch's speed |"
    yield "|---|--:|--:|--:|--:|--:|"
    for item, row in sides.items():
        ours, theirs = (row.get(side, {}).get("seconds") for side in ("ours", "theirs"))
        flop = row.get("ours", {}).get("flop")
        cells = [
            item,
            _milliseconds(row.get("ours")),
            f"{flop / ours / 1e12:.3g}" if ours and flop else "",
            _milliseconds(row.get("theirs")),
            _milliseconds(row.get("tf32")),
            f"{theirs / ours:.0%}" if ours and theirs else "",
        ]
        yield f"| {' | '.join(cells)} |"


def _problems(results: Results) -> Iterator[str]:
    for part, items in results.items():
        for item, x in items.items():
            where = part if item == START else f"{part}, {item}"
            if x["status"] not in (*GOOD, NO_TIME) or (item == START and "reason" in x):
                yield f"- {where}: **{x['status']}**: {x['reason'][:600]}"
            elif x.get("plainer_schedules"):
                yield f"- {where}: the driver refused a kernel, so plainer schedules were timed"
            elif x.get("unchecked"):
                yield f"- {where}: not checked, because {x['unchecked']}"
        if late := sum(x["status"] == NO_TIME for x in items.values()):
            yield f"- {part}: **{NO_TIME}** for {'all' if START in items else late} of its items"
