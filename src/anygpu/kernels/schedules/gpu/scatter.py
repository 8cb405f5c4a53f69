"""The scatter family on a GPU. It sorts the updates by row, so that each element of the table can
gather its own. There are no atomics, so the order of a sum depends only on the indices.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from anygpu.ir.dtypes import INT32, INT64
from anygpu.ir.symbolic.sizes import Axis, as_factor, ceil_div, least
from anygpu.kernels.language import (
    INDEX,
    ULONG,
    Builder,
    Operand,
    Value,
    Variable,
    all_of,
    call,
    functions,
    index,
    minimum,
    select,
)
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.gpu.search import first_not_before
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.section import Section
from anygpu.kernels.work import Buffer, Scatter, Store, Total, effort, load

# The length of the sorted runs before each merge. The last merge joins however many there are,
# so the number of launches does not depend on a symbolic size.
_RUNS = (1, 128, 2048, 65536)
_BLOCK = 64  # sorted updates that are combined ahead if they all go to one row, as padding's do


@dataclass(frozen=True)
class _Listing:
    """The updates in some order. One that names no row has the number of rows as its row."""

    rows: Buffer
    updates: Buffer

    @staticmethod
    def new(work: Scatter) -> _Listing:
        fits = work.row.extent < 2**31 and work.update.extent < 2**31
        return _Listing(*(Buffer(INT32 if fits else INT64, work.update.extent) for _ in range(2)))

    def write(self, kernel: Builder, at: Value, row: Value, update: Value) -> None:
        for buffer, value in ((self.rows, row), (self.updates, update)):
            target = kernel.buffer(buffer, written=True)
            target[at] = value.cast(target.element)

    def search(self, kernel: Builder, start: Operand, stop: Operand, row: Value) -> Value:
        """The first place in a sorted range whose row is at least this one."""
        rows = kernel.buffer(self.rows)
        return first_not_before(kernel, start, stop, lambda place: rows[place] < row)


def schedule(work: Scatter, title: str, profile: Profile) -> list[Section]:
    if work.function == "place":
        return _place(work, title)
    count, listing = work.update.extent, _Listing.new(work)
    sections = [_list(work, listing, f"{title}_list")]
    runs = [run for run in _RUNS if not isinstance(count, int) or run < count]
    for run, longer in itertools.zip_longest(runs, runs[1:]):
        unsorted, listing = listing, _Listing.new(work)
        sections.append(_merge(unsorted, listing, run, longer, f"{title}_sort"))
    starts = Buffer(listing.rows.dtype, work.row.extent + 1)
    sections.append(_find_starts(listing, starts, f"{title}_starts"))
    blocks = None
    if work.function != "replace" and (not isinstance(count, int) or count > 2 * _BLOCK):
        blocks = Buffer(work.target.dtype, ceil_div(count, _BLOCK) * work.column.extent)
        sections.append(_combine_blocks(work, listing, blocks, f"{title}_blocks"))
    return [*sections, _gather(work, listing, starts, blocks, title)]


def _place(work: Scatter, title: str) -> list[Section]:
    """No two updates meet, so each writes its own row."""
    kernel, items = Builder(), work.update.extent * work.column.extent
    kernel.decode([work.update, work.column], kernel.item(items))
    row = Emitter(kernel).value(work.index)
    with kernel.when(all_of(row >= 0, row < index(work.row.extent))):
        kernel.define(work.row, row.cast(INDEX))
        Emitter(kernel).run([Store(work.target, work.offset, work.value)])
    placing = kernel.finish(title, items, work.update_effort)
    return [placing] if work.is_in_place else [_fill(work, f"{title}_fill"), placing]


def _fill(work: Scatter, title: str) -> Section:
    kernel, count = Builder(), work.target.count
    kernel.decode([work.row, work.column], kernel.item(count))
    Emitter(kernel).run([Store(work.target, work.offset, work.first)])
    return kernel.finish(title, count, count * (effort((), work.first) + 1))


def _list(work: Scatter, listing: _Listing, title: str) -> Section:
    kernel, count = Builder(), work.update.extent
    item = index(kernel.item(count))
    kernel.define(work.update, item)
    row = Emitter(kernel).value(work.index)
    # As unsigned, a negative index is past the end. Mesa 22.3 gets the signed comparison wrong.
    listing.write(kernel, item, minimum(row.cast(ULONG), index(work.row.extent).cast(ULONG)), item)
    return kernel.finish(title, count, count * (effort((), work.index) + 4))


def _merge(source: _Listing, target: _Listing, run: int, longer: int | None, title: str) -> Section:
    """Join sorted runs into `longer` ones, or into one. Each update counts those before it."""
    kernel, count = Builder(), source.rows.count
    item, rows = index(kernel.item(count)), kernel.buffer(source.rows)
    row, own = kernel.let(rows[item].cast(INDEX), "row"), kernel.let(item - item % run, "own")
    first = kernel.let(item - item % longer if longer else index(0), "first")
    end = kernel.let(minimum(first + longer, count) if longer else index(count), "end")
    place = kernel.variable("place", INDEX, first + item - own)
    with kernel.count("other", INDEX, first, end, run) as other:
        limit = kernel.let(row + (other < own), "limit")  # equal rows keep their order
        if run == 1:
            place += rows[other] < limit
        else:
            stop = select(other.equals(own), own, minimum(other + run, end))
            place += source.search(kernel, other, stop, limit) - other
    target.write(kernel, place, row, kernel.buffer(source.updates)[item])
    searches = ceil_div(least(count, longer) if longer else count, run)
    return kernel.finish(title, count, count * searches * 8 * run.bit_length())


def _find_starts(listing: _Listing, starts: Buffer, title: str) -> Section:
    kernel = Builder()
    row = index(kernel.item(starts.count))
    start = listing.search(kernel, 0, listing.rows.count, row)
    target = kernel.buffer(starts, written=True)
    target[row] = start.cast(target.element)
    return kernel.finish(title, starts.count, starts.count * 128)


def _value_at(kernel: Builder, work: Scatter, listing: _Listing, place: Value) -> Value:
    kernel.define(work.update, kernel.buffer(listing.updates)[place].cast(INDEX))
    return Emitter(kernel).value(work.value)


def _accumulate(work: Scatter, total: Variable, value: Value) -> None:
    if work.function != "replace":
        value = functions.apply(work.function, [total, value], work.target.dtype)
    total.set(value)


def _combine_blocks(work: Scatter, listing: _Listing, blocks: Buffer, title: str) -> Section:
    kernel, count = Builder(), listing.rows.count
    block, item = Axis("block", as_factor(ceil_div(count, _BLOCK))), kernel.item(blocks.count)
    kernel.decode([block, work.column], item)
    first = kernel.let(index(block.expr() * _BLOCK), "first")
    last, rows = kernel.let(first + (_BLOCK - 1), "last"), kernel.buffer(listing.rows)
    with kernel.when(all_of(last < count, rows[first].equals(rows[last]))):
        start = _value_at(kernel, work, listing, first)
        total = kernel.variable("total", start.type, start)
        with kernel.count("place", INDEX, first + 1, last + 1) as place:
            _accumulate(work, total, _value_at(kernel, work, listing, place))
        Emitter(kernel).run([Store(blocks, item, Total(blocks.dtype))], total)
    return kernel.finish(title, blocks.count, work.update_effort)


def _gather(
    work: Scatter, listing: _Listing, starts: Buffer, blocks: Buffer | None, title: str
) -> Section:
    """A work-item for each element. Neighbours read neighbouring columns of the same updates."""
    kernel, count, row = Builder(), work.target.count, work.row.expr()
    kernel.decode([work.row, work.column], kernel.item(count))
    place = kernel.variable("place", INDEX, kernel.buffer(starts)[row].cast(INDEX))
    end = kernel.let(kernel.buffer(starts)[row + 1].cast(INDEX), "end")
    with kernel.when(place < end if work.is_in_place else True):
        first = Emitter(kernel).value(work.first)
        total = kernel.variable("total", first.type, first)
        if work.function == "replace":
            place.set(call("max", place, end - 1))
        with kernel.while_(place < end):
            if blocks:
                with kernel.when(all_of((place % _BLOCK).equals(0), place + _BLOCK <= end)):
                    axis = Axis("block", ceil_div(listing.rows.count, _BLOCK))
                    block = kernel.define(axis, place // _BLOCK)
                    offset = block * work.column.extent + work.column.expr()
                    _accumulate(work, total, Emitter(kernel).value(load(blocks, offset)))
                    place += _BLOCK
                    kernel.continue_()
            _accumulate(work, total, _value_at(kernel, work, listing, place))
            place += 1
        store = Store(work.target, work.offset, Total(work.target.dtype))
        Emitter(kernel).run([store], total)
    return kernel.finish(title, count, count * (effort((), work.first) + 8) + work.update_effort)
