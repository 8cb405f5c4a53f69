"""Attention on a GPU: a work-group owns a block of rows, and its scores stay in registers.

The operands pass through local memory in slabs, so that memory limits no head's size. A work-item
at (y, x) has four rows, and the columns x, x + across, ... in the lanes of a vector. The
weights in one lane, over all x, are then a slab of the product with the values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add, or_

from anygpu.ir.attention import BAND
from anygpu.ir.symbolic.sizes import Axis, Size, ceil_div, hint, least, same
from anygpu.kernels.language import (
    FLOAT,
    INDEX,
    INT,
    Builder,
    Condition,
    Fragment,
    Operands,
    Tile,
    Value,
    all_of,
    any_lane,
    call,
    index,
    select,
    vector,
)
from anygpu.kernels.language.values import number
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.gpu.packed import Packed, packs
from anygpu.kernels.schedules.shared import attention as running
from anygpu.kernels.schedules.shared.attention import Output, Pass, Product, Softmax, Summed
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.section import Section
from anygpu.kernels.work import Element, runs_along

_VECTOR = FLOAT.wide(4)
_DEPTH = 16  # of a slab
_PADDING = 4  # of each line in local memory, which spreads the lines over the banks
_TILE_COUNTS, _HIDDEN_COUNTS = 1, 2  # the bits of a vote


@dataclass(frozen=True)
class _Tiling:
    down: int  # work-items
    across: int
    wide: int  # the most vectors of channels that a work-item has for an output

    @property
    def group(self) -> int:
        return self.down * self.across

    @property
    def rows(self) -> int:
        return 4 * self.down

    @property
    def columns(self) -> int:
        return 4 * self.across

    @property
    def channels(self) -> int:
        return 4 * self.wide * self.across


def _tiling(work: Pass, profile: Profile) -> _Tiling:
    """The largest tile that the registers hold, and that leaves work for each compute unit."""
    channels = max((int(x.channel.extent) for x in work.outputs), default=64)
    widest = 1 << (profile.group_size.bit_length() - 1) // 2  # as many rows as columns, or more
    across = min(16 if channels > 32 else 8, widest)
    scores = max(len(work.products), len(work.weights)) + bool(work.summed)
    fits_two = 16 * (scores + 2 * len(work.outputs)) <= profile.registers
    wide = 2 if channels > 4 * across and fits_two else 1
    down = min(16, profile.group_size // across)
    rows, stacks = hint(work.row.extent), hint(work.stacks.extent)
    while down * across > 64 and not work.summed:
        if rows > 2 * down and stacks * -(-rows // (4 * down)) >= 2 * profile.compute_units:
            break
        down //= 2
    return _Tiling(down, across, wide)


def schedule(work: Pass, title: str, profile: Profile) -> Section:
    tiling = _tiling(work, profile)
    group = _Group(work, tiling)
    if work.summed:
        group.sum_repeats(work.summed)
    else:
        group.attend()
    parts = 1 if work.summed else group.part.extent
    depth = sum(ceil_div(x.depth.extent, _DEPTH) * _DEPTH for x in work.products)
    depth += sum(x.tile.vectors * tiling.columns for x in group.totals)
    columns = ceil_div(work.column.extent, tiling.columns) * tiling.columns
    scores = work.batch.extent * group.block.extent * tiling.rows * columns
    section = group.kernel.finish(title, group.items, work.effort * parts, tiling.group)
    return replace(section, multiply_adds=scores * parts * depth)


def _exp(x: Value) -> Value:
    return call("exp", x)


class _Group:
    """A `part` is some of the channels of a wide head, or for a sum over repeats, one tile."""

    def __init__(self, work: Pass, tiling: _Tiling) -> None:
        self.work, self.tiling, self.kernel = work, tiling, Builder(unsigned=True)
        kernel, channels = self.kernel, [int(x.channel.extent) for x in work.outputs]
        parts = ceil_div(max(channels, default=1), tiling.channels)
        self.part = Axis(
            "part", ceil_div(work.column.extent, tiling.columns) if work.summed else parts
        )
        self.block = Axis("block", ceil_div(work.row.extent, tiling.rows))
        self.items = work.stacks.extent * self.block.extent * self.part.extent * tiling.group
        self.top = self.block.expr() * tiling.rows
        self.pitch = tiling.rows + _PADDING
        self.lefts = kernel.array("lefts", _VECTOR, _DEPTH * self.pitch // 4, "local")
        self.rights = kernel.array(
            "rights", _VECTOR, _DEPTH * (tiling.channels + _PADDING) // 4, "local"
        )
        if work.softmax:
            self.votes = kernel.array("votes", INT, tiling.down, "local")
        self.slot = kernel.slot().as_axis(tiling.group).expr()
        self.y, self.x = self.slot // tiling.across, self.slot % tiling.across
        kernel.decode([work.stacks, self.block, self.part], kernel.item(self.items) // tiling.group)
        widths = [min(-(-count // tiling.columns), tiling.wide) for count in channels]
        self.totals = [self._fragment(width) for width in widths]

    def _fragment(self, vectors: int = 1) -> Fragment:
        return Fragment(self.kernel, Tile(4, vectors, _VECTOR, "mad"))

    def attend(self) -> None:
        kernel, work = self.kernel, self.work
        kernel.define(work.batch, work.stacks.expr())
        if work.softmax:
            self._run_softmax(work.softmax)
        else:
            with self._each_tile() as front, kernel.when(self._is_reached(front)):
                self._accumulate(self._weights(front), front)
        for output, totals in zip(work.outputs, self.totals, strict=True):
            self._store(output, totals)

    def sum_repeats(self, summed: Summed) -> None:
        kernel, work, totals = self.kernel, self.work, self._fragment()
        front = self.part.expr() * self.tiling.columns
        with work.each_repeat(kernel), kernel.when(self._is_reached(front)):
            for (total,), (weight,) in zip(totals.rows, self._weights(front)[0].rows, strict=True):
                total.set(total + weight)
        for row, (total,) in enumerate(totals.rows):
            for lane in range(4):
                with self._inside(
                    (work.row, self._row(row)), (work.column, self._column(front, lane))
                ):
                    target, at = kernel.address(summed.target, work.summed_offset, written=True)
                    target[at] = total.lane(lane)

    # Places

    def _row(self, row: int) -> Size:
        return self.top + 4 * self.y + row

    def _column(self, front: Size, lane: int) -> Size:
        return front + lane * self.tiling.across + self.x

    @contextmanager
    def _inside(self, *places: tuple[Axis, Size]) -> Iterator[None]:
        """Defines the axes, in a branch that positions past an edge leave out."""
        with self.kernel.when(all_of(*(index(at) < axis.extent for axis, at in places))):
            for axis, at in places:
                self.kernel.define(axis, at)
            yield

    @contextmanager
    def _each_tile(self) -> Iterator[Size]:
        tiles = ceil_div(self.work.column.extent, self.tiling.columns)
        with self.kernel.loop(Axis("tile", tiles), 0, tiles, unroll=1) as tile:
            yield tile * self.tiling.columns

    def _is_reached(self, front: Size) -> Condition:
        tiling = self.tiling
        return self.work.is_reached(self.kernel, self.top, tiling.rows, front, tiling.columns)

    # Products

    def _fetch(
        self, element: Element, *sides: tuple[Axis, Size, int]
    ) -> list[tuple[Condition, Size, Size, Value]]:
        """This work-item's share of a slab, which has zeros past the edges. A side is an axis, the
        first position and their number. It gives vectors along the second side, or scalars."""
        kernel, group = self.kernel, self.tiling.group
        is_turned = runs_along(element, sides[0][0]) > runs_along(element, sides[1][0])
        (outer, top, lines), (inner, left, length) = sides[::-1] if is_turned else sides
        width = 4 if not is_turned and packs(inner, (), element) else 1
        run, found = length // width, list[tuple[Condition, Size, Size, Value]]()
        for first in range(0, lines * run, group):
            line, place = (first + self.slot) // run, (first + self.slot) % run
            fetched = kernel.variable("fetched", FLOAT.wide(width))
            with kernel.scope():
                kernel.define(outer, least(top + line, outer.extent - 1))
                at = least(left // width + place, inner.extent // width - 1)
                if width == 1:
                    kernel.define(inner, at)
                value = (Emitter(kernel) if width == 1 else Packed(kernel, inner, at)).value(
                    element
                )
                for axis, count, at in (
                    (outer, lines, top + line),
                    (inner, length, left + place * width),
                ):
                    if not same(axis.extent % count, 0):
                        value = select(index(at) < axis.extent, value, 0)
                fetched.set(value)
            is_own = first + group <= lines * run or index(line) < lines
            found.append(
                (is_own, *((place, line) if is_turned else (line, place * width)), fetched)
            )
        return found

    def _multiply(self, product: Product, front: Size) -> Fragment:
        kernel, work, tiling, scores = self.kernel, self.work, self.tiling, self._fragment()
        slabs, pitch = ceil_div(product.depth.extent, _DEPTH), tiling.columns + _PADDING
        with kernel.loop(Axis("slab", slabs), 0, slabs, unroll=1) as slab:
            depth = (product.depth, slab * _DEPTH, _DEPTH)
            left = self._fetch(product.left, (work.row, self.top, tiling.rows), depth)
            right = self._fetch(product.right, (work.column, front, tiling.columns), depth)
            kernel.barrier()
            for is_own, row, line, value in left:
                with kernel.when(is_own):
                    for lane in range(value.type.width):
                        self.lefts.as_vectors(1)[(line + lane) * self.pitch + row] = value.lane(
                            lane
                        )
            for is_own, column, line, value in right:
                place = column % tiling.across * 4 + column // tiling.across
                with kernel.when(is_own):
                    for lane in range(value.type.width):
                        self.rights.as_vectors(1)[(line + lane) * pitch + place] = value.lane(lane)
            kernel.barrier()
            self._add_slab(scores, _DEPTH, pitch)
        return scores

    def _add_slab(self, totals: Fragment, lines: int, pitch: int) -> None:
        kernel, tiling = self.kernel, self.tiling
        with kernel.loop(Axis("line", lines), 0, lines, unroll="fully") as line:
            left = kernel.let(self.lefts[self._own(line)])
            right = self.rights + (line * (pitch // 4) + self.x)
            totals.multiply_add(Operands(left.lane, lambda v: right[v * tiling.across]))

    def _own(self, line: Size) -> Size:
        """The place of this work-item's rows on a line of `lefts`."""
        return line * (self.pitch // 4) + self.y

    def _accumulate(self, weights: Sequence[Fragment], front: Size) -> None:
        kernel, work, tiling = self.kernel, self.work, self.tiling
        for output, own, totals in zip(work.outputs, weights, self.totals, strict=True):
            span, rows = totals.tile.vectors * tiling.columns, [x for (x,) in own.rows]
            with kernel.loop(Axis("slab", 4), 0, 4, unroll=1) as slab:
                columns = (work.column, front + slab * tiling.across, tiling.across)
                values = self._fetch(output.values, columns, (output.channel, self._left, span))
                kernel.barrier()
                self.lefts[self._own(self.x)] = vector([x.lane(0) for x in rows])
                for x in rows:
                    x.set(vector([x.lane(lane) for lane in (1, 2, 3, 3)]))
                for is_own, line, channel, value in values:
                    width = value.type.width
                    with kernel.when(is_own):
                        at = (line * (span + _PADDING) + channel) // width
                        self.rights.as_vectors(width)[at] = value
                kernel.barrier()
                self._add_slab(totals, tiling.across, span + _PADDING)

    @property
    def _left(self) -> Size:
        """The group's first channel."""
        return 0 if same(self.part.extent, 1) else self.part.expr() * self.tiling.channels

    def _store(self, output: Output, totals: Fragment) -> None:
        kernel, channel = self.kernel, output.channel
        is_packed = packs(channel, [output.store])
        for row, vectors in enumerate(totals.rows):
            with self._inside((self.work.row, self._row(row))):
                for v, total in enumerate(vectors):
                    pack = self._left // 4 + v * self.tiling.across + self.x
                    if is_packed:
                        with kernel.when(index(pack) < channel.extent // 4):
                            Packed(kernel, channel, pack).run([output.store], total)
                    for lane in range(0 if is_packed else 4):
                        with self._inside((channel, pack * 4 + lane)):
                            Emitter(kernel).run([output.store], total.lane(lane))

    # From products to weights

    def _apply(
        self,
        elements: Sequence[Element],
        given: dict[Element, Fragment],
        front: Size,
        past_the_edge: float,
    ) -> list[Fragment]:
        """Elements of each of this work-item's scores. Rows past the edge repeat the last one."""
        kernel, work = self.kernel, self.work
        results = [self._fragment() for _ in elements]
        for row in range(4):
            with kernel.scope():
                kernel.define(work.row, least(self._row(row), work.row.extent - 1))
                lanes = []
                for lane in range(4):
                    at = least(self._column(front, lane), work.column.extent - 1)
                    column = kernel.define(Axis(f"column{lane}", work.column.extent), at)
                    emitter = Emitter(kernel, {work.column: column})
                    for element, fragment in given.items():
                        emitter.provide(element, kernel.let(fragment.rows[row][0].lane(lane)))
                    lanes.append([emitter.value(x) for x in elements])
                for result, values in zip(results, zip(*lanes, strict=True), strict=True):
                    result.rows[row][0].set(self._within(values, front, past_the_edge))
        return results

    def _within(self, lanes: Sequence[Value], front: Size, otherwise: float) -> Value:
        columns = self.work.column.extent
        if same(columns % self.tiling.columns, 0):
            return vector(lanes)
        inside = (index(self._column(front, lane)) < columns for lane in range(4))
        return vector([select(x, y, otherwise) for x, y in zip(inside, lanes, strict=True)])

    def _products(self, front: Size) -> dict[Element, Fragment]:
        return {x.total: self._multiply(x, front) for x in self.work.products}

    def _weights(self, front: Size) -> list[Fragment]:
        return self._apply(self.work.weights, self._products(front), front, 0)

    # The running softmax. Its vectors have a lane for each row.

    def _across(self, own: Value, join: Callable[[Value, Value], Value]) -> Value:
        """Join the vectors of all the work-items that share these rows."""
        kernel, across = self.kernel, self.tiling.across
        kernel.barrier()
        # Oclgrind takes a plain assignment of this vector as uninitialised.
        self.lefts.as_vectors(1).store(4 * self._own(self.x), own)
        kernel.barrier()
        joined = kernel.variable("joined", _VECTOR, self.lefts[self._own(0)])
        with kernel.loop(Axis("line", across), 1, across, unroll=5) as line:
            joined.set(join(joined, self.lefts[self._own(line)]))
        return joined

    def _vote(self, bits: Value) -> Value:
        """The bits that any row has set. The next vote is at least a barrier away."""
        kernel, down = self.kernel, self.tiling.down
        with kernel.when(index(self.x).equals(0)):
            self.votes[self.y] = bits
        kernel.barrier()
        return kernel.let(reduce(or_, (self.votes[y] for y in range(down))), "vote")

    def _run_softmax(self, softmax: Softmax) -> None:
        kernel, work, fmax = self.kernel, self.work, partial(call, "fmax")
        maxima = kernel.variable("maxima", _VECTOR, -math.inf)
        sums, reach = kernel.variable("sums", _VECTOR, 0), kernel.variable("reach", INDEX, 0)
        with self._each_tile() as front:
            end = front + self.tiling.columns
            (scores,) = self._apply([softmax.score], self._products(front), front, -math.inf)
            for (x,) in scores.rows:
                x.set(call("fmin", x, math.inf))  # NaN counts as +infinity
            peaks = self._across(_by_row(scores, fmax), fmax)
            shift = kernel.let(running.shift_of(fmax(maxima, peaks)), "shift")
            bits = _bit(running.counts(peaks, shift), _TILE_COUNTS)
            if softmax.diagonal:
                hidden = number(softmax.diagonal.score, _VECTOR)
                bits = bits | _bit(running.counts(hidden, shift), _HIDDEN_COUNTS)
            vote = self._vote(bits)
            with kernel.when(vote & _TILE_COUNTS):
                reach.set(index(least(end, work.column.extent)))
                for row, (x,) in enumerate(scores.rows):
                    powers = kernel.let(_exp(x - shift.lane(row).splat(4)))
                    x.set(self._within([powers.lane(lane) for lane in range(4)], front, 0))
                scale = running.scale_of(kernel, maxima, shift, _exp)
                maxima.set(fmax(maxima, peaks))
                sums.set(running.rescaled(sums, scale) + _by_row(scores, add))
                self._change_totals(running.rescaled, scale)
                self._accumulate(
                    self._apply(work.weights, {softmax.power: scores}, front, 0), front
                )
            if softmax.diagonal:
                first_hidden = work.first_hidden(softmax.diagonal, self.top, self.tiling.rows)
                with kernel.when(
                    all_of(index(end) >= first_hidden, (vote & _HIDDEN_COUNTS).equals(0))
                ):
                    kernel.break_()
        inverses = kernel.let(number(1, _VECTOR) / self._across(sums, add), "inverses")
        self._change_totals(running.normalized, inverses)
        with kernel.when(all_of(index(self.x).equals(0), index(self.part.expr()).equals(0))):
            self._store_statistics(softmax, kernel.let(running.shift_of(maxima)), inverses, reach)

    def _change_totals(self, change: Callable[[Value, Value], Value], by: Value) -> None:
        for totals in self.totals:
            for row, vectors in enumerate(totals.rows):
                for total in vectors:
                    total.set(change(total, by.lane(row).splat(4)))

    def _store_statistics(
        self, softmax: Softmax, maxima: Value, inverses: Value, reach: Value
    ) -> None:
        kernel, batch, row = self.kernel, self.work.batch.expr(), self.work.row
        for lane in range(4):
            with self._inside((row, self._row(lane))):
                for buffer, values in ((softmax.maxima, maxima), (softmax.inverses, inverses)):
                    if buffer:
                        target, at = kernel.address(buffer, batch * row.extent + row.expr(), True)
                        target[at] = values.lane(lane)
                if softmax.reach and not lane:
                    band = batch * ceil_div(row.extent, BAND) + row.expr() // BAND
                    with kernel.when(index(row.expr() % BAND).equals(0)):
                        kernel.buffer(softmax.reach, written=True)[band] = reach.cast(INT)


def _by_row(scores: Fragment, join: Callable[[Value, Value], Value]) -> Value:
    return vector([reduce(join, (x.lane(lane) for lane in range(4))) for (x,) in scores.rows])


def _bit(lanes: Value, bit: int) -> Value:
    return select(any_lane(lanes), number(bit, INT), 0)
