"""A work-group's walk along the tiles of its rows, however they are multiplied."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce
from operator import add, or_

from anygpu.ir.attention import BAND
from anygpu.ir.symbolic.sizes import Axis, Size, ceil_div, least, same
from anygpu.kernels.language import (
    FLOAT,
    INDEX,
    INT,
    Builder,
    Condition,
    Fragment,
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
from anygpu.kernels.schedules.gpu.attention.by_items import ByItems
from anygpu.kernels.schedules.gpu.attention.by_waves import ByWaves, instruction_of
from anygpu.kernels.schedules.gpu.attention.products import Products
from anygpu.kernels.schedules.gpu.packed import Packed, packs
from anygpu.kernels.schedules.shared import attention as running
from anygpu.kernels.schedules.shared.attention import Output, Pass, Softmax, Summed
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.section import Section
from anygpu.kernels.work import Element

_TILE_COUNTS, _HIDDEN_COUNTS = 1, 2  # the bits of a vote
_Join = Callable[[Value, Value], Value]


def schedule(work: Pass, title: str, profile: Profile) -> Section:
    kernel, instruction = Builder(unsigned=True), instruction_of(work, profile)
    products = (
        ByWaves(kernel, work, profile, instruction)
        if instruction
        else ByItems(kernel, work, profile)
    )
    group, tiling = _Group(products), products.tiling
    if work.summed:
        group.sum_repeats(work.summed)
    else:
        group.attend()
    parts, step = (
        1 if work.summed else group.part.extent,
        instruction.depth if instruction else tiling.depth,
    )
    depth = sum(ceil_div(x.depth.extent, step) * step for x in work.products) + sum(products.spans)
    scores = work.batch.extent * group.block.extent * tiling.rows * group.tiles * tiling.columns
    return replace(
        kernel.finish(title, group.items, work.effort * parts, tiling.group),
        multiply_adds=scores * parts * depth,  # as if no tile were skipped
        per_instruction=instruction.per_lane if instruction else 1,
    )


def _exp(x: Value) -> Value:
    return call("exp", x)


class _Group:
    """A `part` is some of the channels of a wide head, or for a sum over repeats, one tile."""

    def __init__(self, products: Products) -> None:
        self.products, self.kernel, self.work = products, products.kernel, products.work
        kernel, work, tiling = self.kernel, self.work, products.tiling
        self.rows, self.columns, self.own = tiling.rows, tiling.columns, products.own
        self.tiles = ceil_div(work.column.extent, self.columns)
        channels = max((int(x.channel.extent) for x in work.outputs), default=1)
        self.part = Axis(
            "part", self.tiles if work.summed else ceil_div(channels, products.channels)
        )
        self.block = Axis("block", ceil_div(work.row.extent, self.rows))
        self.items = work.stacks.extent * self.block.extent * self.part.extent * tiling.group
        # A compiler sees that the whole group shares this, and keeps it in a scalar register.
        first = kernel.define(
            Axis("first_item", self.items), kernel.item(self.items) - products.slot
        )
        kernel.decode([work.stacks, self.block, self.part], first // tiling.group)
        self.top = self.block.expr() * self.rows
        self.first_channel = (
            0 if same(self.part.extent, 1) else self.part.expr() * products.channels
        )

    def attend(self) -> None:
        kernel, work = self.kernel, self.work
        kernel.define(work.batch, work.stacks.expr())
        self.products.begin(self.top)
        if work.softmax:
            _RunningSoftmax(self, work.softmax).run()
        else:
            with self.each_tile() as front, kernel.when(self._is_reached(front)):
                self.accumulate(self.apply(work.weights, self.multiply(front), front, 0), front)
        for k, output in enumerate(work.outputs):
            self._store(output, self.products.totals(k))

    def sum_repeats(self, summed: Summed) -> None:
        kernel, work, totals = self.kernel, self.work, Fragment(self.kernel, self.own)
        front = self.part.expr() * self.columns
        with work.each_repeat(kernel), kernel.when(self._is_reached(front)):
            self.products.begin(self.top)
            (weights,) = self.apply(work.weights, self.multiply(front), front, 0)
            for old, new in zip(totals.rows, weights.rows, strict=True):
                for total, weight in zip(old, new, strict=True):
                    total.set(total + weight)
        with self.each_row([totals]) as row:
            for v, total in enumerate(totals.rows[0]):
                for lane in range(total.type.width):
                    column = front + self.products.column(v, lane)
                    with self.inside((work.row, row), (work.column, column)):
                        target, at = kernel.address(summed.target, work.summed_offset, written=True)
                        target[at] = total.lane(lane)

    @contextmanager
    def inside(self, *places: tuple[Axis, Size]) -> Iterator[None]:
        """Defines the axes, in a branch that positions past an edge leave out."""
        with self.kernel.when(all_of(*(index(at) < axis.extent for axis, at in places))):
            for axis, at in places:
                self.kernel.define(axis, at)
            yield

    @contextmanager
    def each_tile(self) -> Iterator[Size]:
        with self.kernel.loop(Axis("tile", self.tiles), 0, self.tiles, unroll=1) as tile:
            yield tile * self.columns

    @contextmanager
    def each_row(self, fragments: Sequence[Fragment]) -> Iterator[Size]:
        """Each iteration works on the fragments' first rows, which then become their last. That
        needs few registers and little code."""
        count = self.own.rows
        with self.kernel.loop(Axis("own_row", count), 0, count, unroll=1) as row:
            yield self.top + self.products.row(row)
            for fragment in fragments:
                first = [self.kernel.let(x) for x in fragment.rows[0]]
                fragment.shift_up(1)
                for last, value in zip(fragment.rows[-1], first, strict=True):
                    last.set(value)

    def _is_reached(self, front: Size) -> Condition:
        return self.work.is_reached(self.kernel, self.top, self.rows, front, self.columns)

    def multiply(self, front: Size) -> dict[Element, Fragment]:
        factors = enumerate(self.work.products)
        return {x.total: self.products.multiply(k, self.top, front) for k, x in factors}

    def accumulate(self, weights: Sequence[Fragment], front: Size) -> None:
        for k, own in enumerate(weights):
            self.products.accumulate(k, own, front, self.first_channel)

    def apply(
        self,
        elements: Sequence[Element],
        given: dict[Element, Fragment],
        front: Size,
        past_the_edge: float,
    ) -> list[Fragment]:
        """Elements of each of this work-item's scores, which take the place of what is given.
        Rows past the edge repeat the last one."""
        kernel, work = self.kernel, self.work
        held = [*given.values(), *(Fragment(kernel, self.own) for _ in elements[len(given) :])]
        if not elements or (elements == [*given] and not past_the_edge):
            return held[: len(elements)]
        with self.each_row(held) as row:
            kernel.define(work.row, least(row, work.row.extent - 1))
            for v in range(self.own.vectors):
                lanes = []
                for lane in range(self.own.type.width):
                    at = least(front + self.products.column(v, lane), work.column.extent - 1)
                    column = kernel.define(Axis(f"column{v}_{lane}", work.column.extent), at)
                    emitter = Emitter(kernel, {work.column: column})
                    for element, fragment in given.items():
                        emitter.provide(element, kernel.let(fragment.rows[0][v].lane(lane)))
                    lanes.append([emitter.value(x) for x in elements])
                for fragment, values in zip(held, zip(*lanes, strict=True), strict=False):
                    fragment.rows[0][v].set(self.within(values, front, v, past_the_edge))
        return held[: len(elements)]

    def within(self, lanes: Sequence[Value], front: Size, v: int, otherwise: float) -> Value:
        """The vector, with another number in the columns past the edge."""
        columns = self.work.column.extent
        if same(columns % self.columns, 0):
            return vector(lanes)
        inside = (index(front + self.products.column(v, k)) < columns for k in range(len(lanes)))
        return vector([select(x, y, otherwise) for x, y in zip(inside, lanes, strict=True)])

    def _store(self, output: Output, totals: Fragment) -> None:
        kernel, channel, width = self.kernel, output.channel, totals.tile.type.width
        is_packed = width > 1 and packs(channel, [output.store], width=width)
        with self.each_row([totals]) as row, self.inside((self.work.row, row)):
            for v, total in enumerate(totals.rows[0]):
                pack = self.first_channel // width + v * self.products.across + self.products.x
                if is_packed:
                    with kernel.when(index(pack) < channel.extent // width):
                        Packed(kernel, channel, pack, width=width).run([output.store], total)
                for lane in range(0 if is_packed else width):
                    with self.inside((channel, pack * width + lane)):
                        Emitter(kernel).run([output.store], total.lane(lane))


class _RunningSoftmax:
    """Its vectors have a lane for each of the work-item's rows."""

    def __init__(self, group: _Group, softmax: Softmax) -> None:
        self.group, self.softmax, self.products = group, softmax, group.products
        self.kernel = kernel = group.kernel
        self.type, across = FLOAT.wide(group.own.rows), self.products.across
        self.lines = self.products.tiling.group // across
        self.partials = kernel.array("partials", self.type, self.lines * (across + 1), "local")
        self.votes = kernel.array("votes", INT, self.lines, "local")
        self.maxima = kernel.variable("maxima", self.type, -math.inf)
        self.sums = kernel.variable("sums", self.type, 0)
        self.reach = kernel.variable("reach", INDEX, 0)

    def run(self) -> None:
        kernel, group, work, diagonal = (
            self.kernel,
            self.group,
            self.group.work,
            self.softmax.diagonal,
        )
        fmax = partial(call, "fmax")
        with group.each_tile() as front:
            (scores,) = group.apply([self.softmax.score], group.multiply(front), front, -math.inf)
            for x in (x for row in scores.rows for x in row):
                x.set(call("fmin", x, math.inf))  # NaN counts as +infinity
            peaks = self._across(_by_row(scores, fmax), fmax)
            maxima = kernel.let(fmax(self.maxima, peaks), "greatest")
            shift = kernel.let(running.shift_of(maxima), "shift")
            bits = _bit(running.counts(peaks, shift), _TILE_COUNTS)
            if diagonal:
                bits |= _bit(
                    running.counts(number(diagonal.score, self.type), shift), _HIDDEN_COUNTS
                )
            vote, end = self._vote(bits), front + group.columns
            with kernel.when(vote & _TILE_COUNTS):
                self.reach.set(index(least(end, work.column.extent)))
                self._add_tile(scores, shift, front)
                self.maxima.set(maxima)
            if diagonal:
                is_hidden = index(end) >= work.first_hidden(diagonal, group.top, group.rows)
                with kernel.when(all_of(is_hidden, (vote & _HIDDEN_COUNTS).equals(0))):
                    kernel.break_()
        inverses = kernel.let(number(1, self.type) / self._across(self.sums, add), "inverses")
        self.products.rescale(running.normalized, inverses)
        with kernel.when(
            all_of(*(index(x).equals(0) for x in (self.products.x, group.part.expr())))
        ):
            self._store(kernel.let(running.shift_of(self.maxima)), inverses)

    def _add_tile(self, scores: Fragment, shift: Value, front: Size) -> None:
        kernel, group, width = self.kernel, self.group, self.group.own.type.width
        for row, vectors in enumerate(scores.rows):
            for v, x in enumerate(vectors):
                powers = kernel.let(_exp(x - shift.lane(row).splat(width)))
                x.set(group.within([powers.lane(k) for k in range(width)], front, v, 0))
        scale = running.scale_of(kernel, self.maxima, shift, _exp)
        self.sums.set(running.rescaled(self.sums, scale) + _by_row(scores, add))
        self.products.rescale(running.rescaled, scale)
        group.accumulate(
            group.apply(group.work.weights, {self.softmax.power: scores}, front, 0), front
        )

    def _across(self, own: Value, join: _Join) -> Value:
        """Join the vectors of all that share these rows. A vote lies between two of these."""
        kernel, across = self.kernel, self.products.across
        line = self.partials + self.products.y * (across + 1)
        # Oclgrind takes a plain assignment of this vector as uninitialised.
        (line + self.products.x).as_vectors(1).store(0, own)
        kernel.barrier()
        joined = kernel.variable("joined", self.type, line[0])
        with kernel.count("other", INT, 1, across, unroll=5) as other:
            joined.set(join(joined, line[other]))
        return joined

    def _vote(self, bits: Value) -> Value:
        """The bits that any row has set."""
        kernel = self.kernel
        with kernel.when(index(self.products.x).equals(0)):
            self.votes[self.products.y] = bits
        kernel.barrier()
        return kernel.let(reduce(or_, (self.votes[y] for y in range(self.lines))), "vote")

    def _store(self, maxima: Value, inverses: Value) -> None:
        kernel, group, softmax = self.kernel, self.group, self.softmax
        batch, row = group.work.batch.expr(), group.work.row
        for lane in range(self.type.width):
            with group.inside((row, group.top + self.products.row(lane))):
                for buffer, values in ((softmax.maxima, maxima), (softmax.inverses, inverses)):
                    if buffer:
                        target, at = kernel.address(buffer, batch * row.extent + row.expr(), True)
                        target[at] = values.lane(lane)
                if softmax.reach and not lane:
                    band = batch * ceil_div(row.extent, BAND) + row.expr() // BAND
                    with kernel.when(index(row.expr() % BAND).equals(0)):
                        kernel.buffer(softmax.reach, written=True)[band] = self.reach.cast(INT)


def _by_row(scores: Fragment, join: _Join) -> Value:
    lanes = range(scores.tile.type.width)
    return vector([reduce(join, (x.lane(k) for x in row for k in lanes)) for row in scores.rows])


def _bit(lanes: Value, bit: int) -> Value:
    return select(any_lane(lanes), number(bit, INT), 0)
