"""The scatter family. There are no atomics, so the order of a sum depends only on the indices.

A CPU thread owns a part of the table and takes its updates in their order. A GPU first sorts the
updates by row, so that each element of the table can gather its own.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

from anygpu.ir.build import REPLACERS
from anygpu.ir.dtypes import INT32, INT64
from anygpu.ir.sizes import Axis, Size, as_factor, ceil_div, least
from anygpu.kernels.language.code import Code
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.shared.emit import Emitter, sweep, vector_width
from anygpu.kernels.section import Section
from anygpu.kernels.work import Buffer, Element, Scatter, Store, effort, load

_CPU_STRIP = 32  # columns: CPUs fetch cache lines in pairs, which threads should not share
# The length of the sorted runs before each merge. The last merge joins however many there are,
# so the number of launches does not depend on a symbolic size.
_RUNS = (1, 128, 2048, 65536)
_BLOCK = 64  # sorted updates that are combined ahead if they all go to one row, as padding's do


def schedule(work: Scatter, title: str, profile: Profile) -> list[Section]:
    if not profile.is_gpu:
        return [_cpu(work, title, profile)]
    return _place(work, title) if work.function == "place" else _gpu(work, title)


def _offset(work: Scatter) -> Size:
    return work.row.expr() * work.column.extent + work.column.expr()


def _is_in_place(work: Scatter) -> bool:
    return work.first.kind == "load" and work.first.detail is work.target


def _update_effort(work: Scatter) -> Size:
    return work.update.extent * work.column.extent * (effort((), work.value) + 3)


def _cpu(work: Scatter, title: str, profile: Profile) -> Section:
    """Columns are shared out first, since that is even however the updates crowd into rows."""
    code, dtype, offset = Code(), work.target.dtype, _offset(work)
    rows, columns, threads = work.row.extent, work.column.extent, profile.compute_units
    strip = ceil_div(columns, threads * _CPU_STRIP) * _CPU_STRIP
    piece = Axis("piece", ceil_div(columns, strip))
    band = Axis("band", least(ceil_div(threads, piece.extent), rows))
    items, height = piece.extent * band.extent, ceil_div(rows, band.extent)
    code.decode([band, piece], Axis("item", items).expr())
    left, top = piece.expr() * strip, band.expr() * height
    bottom = code.define(Axis("bottom", rows + 1), least(top + height, rows))
    bounds, width = (left, least(left + strip, columns)), vector_width(profile, columns, dtype)

    def store(element: Element) -> None:
        stores = [Store(work.target, offset, element)]
        sweep(code, {}, work.column, bounds, width, lambda emitter: emitter.run(stores))

    total = _update_effort(work) + items * work.update.extent * effort((), work.index)
    if not _is_in_place(work):
        total += work.target.count * (effort((), work.first) + 1)
        with code.loop(work.row, top, bottom):
            store(work.first)
    combined = Element("apply", dtype, (load(work.target, offset), work.value), work.function)
    with code.loop(work.update, 0, work.update.extent):
        index = Emitter(code).value(work.index)
        with code.block(f"if ({index} >= {code.index(top)} && {index} < bottom)"):
            code.line(f"const index {work.row.name} = {index};")
            store(work.value if work.function in REPLACERS else combined)
    return code.finish(title, items, total)


def _place(work: Scatter, title: str) -> list[Section]:
    """No two updates meet, so each writes its own row."""
    fill, code, count = Code(), Code(), work.target.count
    fill.decode([work.row, work.column], Axis("item", count).expr())
    Emitter(fill).run([Store(work.target, _offset(work), work.first)])
    filling = fill.finish(f"{title}_fill", count, count * (effort((), work.first) + 1))
    items = work.update.extent * work.column.extent
    code.decode([work.update, work.column], Axis("item", items).expr())
    index = Emitter(code).value(work.index)
    with code.block(f"if ({index} >= 0 && {index} < {code.index(work.row.extent)})"):
        code.line(f"const index {work.row.name} = {index};")
        Emitter(code).run([Store(work.target, _offset(work), work.value)])
    placing = code.finish(title, items, _update_effort(work))
    return [placing] if _is_in_place(work) else [filling, placing]


@dataclass(frozen=True)
class _Listing:
    """The updates in some order. One that names no row has the number of rows as its row."""

    rows: Buffer
    updates: Buffer

    @staticmethod
    def new(work: Scatter) -> _Listing:
        fits = work.row.extent < 2**31 and work.update.extent < 2**31
        return _Listing(*(Buffer(INT32 if fits else INT64, work.update.extent) for _ in range(2)))

    def write(self, code: Code, at: str, row: str, update: str) -> None:
        code.line(f"{code.buffer(self.rows, written=True)}[{at}] = {row};")
        code.line(f"{code.buffer(self.updates, written=True)}[{at}] = {update};")


def _gpu(work: Scatter, title: str) -> list[Section]:
    count, listing = work.update.extent, _Listing.new(work)
    steps = [_list(work, listing, f"{title}_list")]
    runs = [run for run in _RUNS if not isinstance(count, int) or run < count]
    for run, longer in itertools.zip_longest(runs, runs[1:]):
        unsorted, listing = listing, _Listing.new(work)
        steps.append(_merge(unsorted, listing, run, longer, f"{title}_sort"))
    starts = Buffer(listing.rows.dtype, work.row.extent + 1)
    steps.append(_find_starts(listing, starts, f"{title}_starts"))
    blocks = None
    if work.function != "replace" and (not isinstance(count, int) or count > 2 * _BLOCK):
        blocks = Buffer(work.target.dtype, ceil_div(count, _BLOCK) * work.column.extent)
        steps.append(_combine_blocks(work, listing, blocks, f"{title}_blocks"))
    return [*steps, _gather(work, listing, starts, blocks, title)]


def _list(work: Scatter, listing: _Listing, title: str) -> Section:
    code, count = Code(), work.update.extent
    code.line(f"const index {work.update.name} = item;")
    index, rows = Emitter(code).value(work.index), code.index(work.row.extent)
    # As unsigned, a negative index is past the end. Mesa 22.3 gets the signed comparison wrong.
    listing.write(code, "item", f"min((ulong){index}, (ulong)({rows}))", "item")
    return code.finish(title, count, count * (effort((), work.index) + 4))


def _search(code: Code, listing: _Listing, start: str, stop: str, row: str) -> None:
    """Leave in `low` the first place in a sorted range whose row is at least `row`."""
    code.line(f"index low = {start}, high = {stop};")
    with code.block("while (low < high)"):
        code.line("const index middle = low + (high - low) / 2;")
        code.line(f"if ({code.buffer(listing.rows)}[middle] < {row}) low = middle + 1;")
        code.line("else high = middle;")


def _merge(source: _Listing, target: _Listing, run: int, longer: int | None, title: str) -> Section:
    """Join sorted runs into `longer` ones, or into one. Each update counts those before it."""
    code, count = Code(), source.rows.count
    rows, end = code.buffer(source.rows), code.index(count)
    code.line(f"const index row = {rows}[item], own = item - item % {run};")
    if longer:
        code.line(f"const index first = item - item % {longer};")
        code.line(f"const index end = min(first + {longer}, (index){end});")
    else:
        code.line(f"const index first = 0, end = {end};")
    code.line("index place = first + item - own;")
    with code.block(f"for (index other = first; other < end; other += {run})"):
        code.line("const index limit = row + (other < own);  // equal rows keep their order")
        if run == 1:
            code.line(f"place += {rows}[other] < limit;")
        else:
            _search(code, source, "other", f"other == own ? own : min(other + {run}, end)", "limit")
            code.line("place += low - other;")
    target.write(code, "place", "row", f"{code.buffer(source.updates)}[item]")
    searches = ceil_div(least(count, longer) if longer else count, run)
    return code.finish(title, count, count * searches * 8 * run.bit_length())


def _find_starts(listing: _Listing, starts: Buffer, title: str) -> Section:
    code = Code()
    _search(code, listing, "0", code.index(listing.rows.count), "item")
    code.line(f"{code.buffer(starts, written=True)}[item] = low;")
    return code.finish(title, starts.count, starts.count * 128)


def _value_at(code: Code, work: Scatter, listing: _Listing, place: str) -> str:
    code.line(f"const index {work.update.name} = {code.buffer(listing.updates)}[{place}];")
    return Emitter(code).value(work.value)


def _accumulator(code: Code, work: Scatter, first: str) -> Callable[[str], None]:
    """Declare `total`, and return what combines a value into it."""
    spelling, dtype = Emitter(code).spelling, work.target.dtype
    code.line(f"{spelling.type(dtype)} total = {first};")

    def accumulate(value: str) -> None:
        if work.function != "replace":
            value = spelling.apply(work.function, ["total", value], dtype)
        code.line(f"total = {value};")

    return accumulate


def _combine_blocks(work: Scatter, listing: _Listing, blocks: Buffer, title: str) -> Section:
    code, rows = Code(), listing.rows
    block = Axis("block", as_factor(ceil_div(rows.count, _BLOCK)))
    item = Axis("item", blocks.count).expr()
    code.decode([block, work.column], item)
    code.line(f"const index first = block * {_BLOCK}, last = first + {_BLOCK - 1};")
    name = code.buffer(rows)
    with code.block(f"if (last < {code.index(rows.count)} && {name}[first] == {name}[last])"):
        accumulate = _accumulator(code, work, _value_at(code, work, listing, "first"))
        with code.block("for (index place = first + 1; place <= last; place++)"):
            accumulate(_value_at(code, work, listing, "place"))
        Emitter(code).run([Store(blocks, item, Element("total", blocks.dtype))], "total")
    return code.finish(title, blocks.count, _update_effort(work))


def _gather(
    work: Scatter, listing: _Listing, starts: Buffer, blocks: Buffer | None, title: str
) -> Section:
    """A work-item for each element. Neighbours read neighbouring columns of the same updates."""
    code, count, row = Code(), work.target.count, work.row.name
    code.decode([work.row, work.column], Axis("item", count).expr())
    code.line(f"index place = {code.buffer(starts)}[{row}];")
    code.line(f"const index end = {code.buffer(starts)}[{row} + 1];")
    with code.block("if (place < end)") if _is_in_place(work) else nullcontext():
        accumulate = _accumulator(code, work, Emitter(code).value(work.first))
        if work.function == "replace":
            code.line("place = max(place, end - 1);")
        with code.block("while (place < end)"):
            if blocks:
                block = Axis("block", ceil_div(listing.rows.count, _BLOCK))
                with code.block(f"if (place % {_BLOCK} == 0 && place + {_BLOCK} <= end)"):
                    code.line(f"const index block = place / {_BLOCK};")
                    offset = block.expr() * work.column.extent + work.column.expr()
                    accumulate(Emitter(code).value(load(blocks, offset)))
                    code.line(f"place += {_BLOCK};")
                    code.line("continue;")
            accumulate(_value_at(code, work, listing, "place++"))
        total = Element("total", work.target.dtype)
        Emitter(code).run([Store(work.target, _offset(work), total)], "total")
    return code.finish(title, count, count * (effort((), work.first) + 8) + _update_effort(work))
