"""Attention on a CPU. The lanes of a vector are rows, so a softmax needs no sum across lanes.

A task transposes its block of rows once, and its totals back at the end. The operands along the
columns are only copied, a tile at a time, and multiply as scalars.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from operator import or_

from anygpu.ir.attention import BAND
from anygpu.ir.dtypes import FLOAT32
from anygpu.ir.symbolic.sizes import Axis, Size, ceil_div, least, same
from anygpu.kernels.language import (
    FLOAT,
    INDEX,
    INT,
    Builder,
    Condition,
    Fragment,
    Operands,
    Pointer,
    Tile,
    Value,
    any_lane,
    functions,
    index,
    not_,
)
from anygpu.kernels.language.values import number
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.cpu.vectors import sweep, transposed, vector_width
from anygpu.kernels.schedules.shared import attention as running
from anygpu.kernels.schedules.shared.attention import Output, Pass, Softmax, Summed
from anygpu.kernels.schedules.shared.emit import Emitter, first_lane
from anygpu.kernels.schedules.shared.product import tiled_product
from anygpu.kernels.section import Section
from anygpu.kernels.work import Buffer, Element

_COLUMNS = 32  # of a tile, which with the block's operands and totals fills the first-level cache
_TALL = 4  # scalars in a register tile


def schedule(work: Pass, title: str, profile: Profile) -> Section:
    task = _Task(work, profile)
    kernel, stacks, blocks = task.kernel, work.stacks, task.blocks
    with kernel.loop(Axis("task", task.count), task.item, task.count, task.items) as task_number:
        kernel.decode(
            [blocks, stacks], task_number
        )  # so that each thread gets long and short blocks
        if work.summed:
            task.sum_repeats(work.summed)
        else:
            kernel.define(work.batch, stacks.expr())
            task.attend()
    return kernel.finish(title, task.items, work.effort)


def _exp(x: Value) -> Value:
    return functions.apply("exp", [x], FLOAT32)


class _Task:
    """Its arrays are in scratch memory. All but the panel have a line of vectors for each index."""

    def __init__(self, work: Pass, profile: Profile) -> None:
        self.work, self.profile, self.kernel = work, profile, Builder()
        self.width = width = profile.simd_width
        self.vectors = max(profile.registers // 8, BAND // width)
        self.rows, self.type = width * self.vectors, FLOAT.wide(width)
        self.blocks = Axis("block", ceil_div(work.row.extent, self.rows))
        self.top = self.blocks.expr() * self.rows
        self.count = work.stacks.extent * self.blocks.extent
        self.items = least(self.count, 8 * profile.compute_units)
        self.item = self.kernel.item(self.items)

        depths = [self._padded(x.depth) for x in work.products]
        channels = [self._padded(x.channel) for x in work.outputs]
        tiles = max(len(work.products), len(work.weights))
        panel = max(depths + channels) * max(_COLUMNS, width)
        lines = [*depths, *channels, *[_COLUMNS] * tiles, 1, 1, 1, 1]
        each = panel + sum(lines) * self.rows
        scratch = self.kernel.buffer(Buffer(FLOAT32, self.items * each), written=True)
        self.panel = self.kernel.pointer("panel", scratch + self.item * each)
        starts = (panel + sum(lines[:k]) * self.rows for k in range(len(lines)))
        arrays = (self.kernel.pointer("array", (self.panel + x).as_vectors(width)) for x in starts)
        self.lefts = [next(arrays) for _ in depths]
        self.totals = [next(arrays) for _ in channels]
        *self.tiles, self.maxima, self.sums, self.scales, self.peaks = arrays

    def _padded(self, axis: Axis) -> int:
        return -(-int(axis.extent) // self.width) * self.width

    def attend(self) -> None:
        kernel, work, softmax = self.kernel, self.work, self.work.softmax
        self._pack_lefts()
        for output, totals in zip(work.outputs, self.totals, strict=True):
            self._fill(totals, self._padded(output.channel), 0)
        if softmax:
            self._run_softmax(softmax)
        else:
            with self._each_tile() as (front, count), kernel.when(self._is_reached(front)):
                self._multiply(front, count)
                self._weigh(front, count)
                self._accumulate(front, count)
        for output, totals in zip(work.outputs, self.totals, strict=True):
            self._store(output, totals)

    def sum_repeats(self, summed: Summed) -> None:
        kernel, work = self.kernel, self.work
        target = kernel.buffer(summed.target, written=True)
        tile = self.tiles[0].as_vectors(1)
        rows = (self.top, least(self.top + self.rows, work.row.extent))
        with kernel.loop(work.row, *rows), kernel.loop(work.column, 0, work.column.extent):
            target[work.summed_offset] = 0
        with work.each_repeat(kernel):
            self._pack_lefts()
            with self._each_tile() as (front, count), kernel.when(self._is_reached(front)):
                self._multiply(front, count)
                self._weigh(front, count)
                with (
                    kernel.loop(work.row, *rows) as row,
                    kernel.loop(work.column, front, front + count) as column,
                ):
                    weight = tile[(column - front) * self.rows + row - self.top]
                    target[work.summed_offset] = target[work.summed_offset] + weight

    # Walking

    @contextmanager
    def _each_tile(self) -> Iterator[tuple[Size, Size]]:
        """Its first column, and how many it has."""
        columns = self.work.column.extent
        with self.kernel.loop(Axis("front", columns), 0, columns, _COLUMNS) as front:
            count: Size = _COLUMNS
            if not same(columns % _COLUMNS, 0):
                count = least(columns - front, _COLUMNS)
                count = self.kernel.define(Axis("count", _COLUMNS + 1), count)
            yield front, count

    def _is_reached(self, front: Size) -> Condition:
        return self.work.is_reached(self.kernel, self.top, self.rows, front, _COLUMNS)

    @contextmanager
    def _each_vector(self) -> Iterator[Size]:
        with self.kernel.loop(Axis("vector", self.vectors), 0, self.vectors, unroll=1) as vector:
            yield vector

    def _each_score(self, vector: Size, front: Size, count: Size) -> Iterator[tuple[Emitter, Size]]:
        """It yields in loops along the tile. Lanes past the last row repeat that row."""
        kernel, row, width = self.kernel, self.work.row, self.width
        first = self.top + vector * width
        is_ragged = not same(row.extent % self.rows, 0)
        for is_whole in (True, False)[: 1 + is_ragged]:
            fits: Condition = index(first + width) <= row.extent if is_ragged else True
            with kernel.when(fits) if is_whole else kernel.otherwise():
                lane = first_lane(kernel, width)
                place = first + lane.expr()
                place = place if is_whole else least(place, row.extent - 1)
                with kernel.loop(Axis("line", _COLUMNS), 0, count, unroll=1) as line:
                    kernel.define(self.work.column, front + line)
                    yield Emitter(kernel, {row: place}, lane, width), line * self.vectors + vector

    def _fill(self, array: Pointer, lines: int, value: float) -> None:
        with self.kernel.count("place", INT, 0, lines * self.vectors) as place:
            array[place] = value

    # Moving operands and results

    def _copy(self, element: Element, axis: Axis, first: Size, count: int, inner: Axis) -> None:
        """Into the panel. Lines past the axis's end repeat its last."""
        kernel, width = self.kernel, vector_width(self.profile, inner.extent)
        with kernel.loop(Axis("line", count), 0, count, unroll=1) as line:
            kernel.define(axis, least(first + line, axis.extent - 1))
            for emitter in sweep(kernel, {}, inner, (0, inner.extent), width):
                self.panel.store(line * self._padded(inner) + inner.expr(), emitter.value(element))

    def _each_square(self, axis: Axis, vector: Size) -> Iterator[tuple[list[Size], list[Size]]]:
        """It yields in a loop: the places of a square's vectors in the panel, and in an array."""
        squares, lanes = self._padded(axis) // self.width, range(self.width)
        with self.kernel.loop(Axis("square", squares), 0, squares, unroll=1) as square:
            in_array = [(square * self.width + k) * self.vectors + vector for k in lanes]
            yield [k * squares + square for k in lanes], in_array

    def _pack_lefts(self) -> None:
        kernel, width, panel = self.kernel, self.width, self.panel.as_vectors(self.width)
        for product, left in zip(self.work.products, self.lefts, strict=True):
            with self._each_vector() as vector:
                first = self.top + vector * width
                self._copy(product.left, self.work.row, first, width, product.depth)
                for sources, targets in self._each_square(product.depth, vector):
                    lines = transposed(kernel, [kernel.let(panel[x]) for x in sources])
                    for target, line in zip(targets, lines, strict=True):
                        left[target] = line

    def _store(self, output: Output, totals: Pointer) -> None:
        kernel, row, channel = self.kernel, self.work.row, output.channel
        panel = self.panel.as_vectors(self.width)
        with self._each_vector() as vector:
            for targets, sources in self._each_square(channel, vector):
                lines: list[Value] = [kernel.let(totals[x]) for x in sources]
                if self.work.softmax:
                    inverse = kernel.let(self.sums[vector])
                    lines = [kernel.let(running.normalized(x, inverse)) for x in lines]
                for target, line in zip(targets, transposed(kernel, lines), strict=True):
                    panel[target] = line
            first, width = (
                self.top + vector * self.width,
                vector_width(self.profile, channel.extent),
            )
            with kernel.loop(row, first, least(first + self.width, row.extent), unroll=1):
                at = (row.expr() - first) * self._padded(channel) + channel.expr()
                for emitter in sweep(kernel, {}, channel, (0, channel.extent), width):
                    emitter.run([output.store], kernel.let(self.panel.load(at, emitter.width)))

    # Arithmetic

    def _product(
        self,
        lines: Size,
        depth: Size,
        steps: tuple[int, int],
        right: Pointer,
        epilogue: Callable[[Size, Fragment], None],
    ) -> None:
        """The panel times an array. `steps` lead to the panel's next line, and along its depth."""
        kernel, tile = self.kernel, Tile(_TALL, self.vectors, self.type, "fma")

        def loads(first: Size) -> Iterator[Operands]:
            with kernel.loop(Axis("k", 1 << 30), 0, depth, unroll=4) as k:
                left = self.panel + (first * steps[0] + k * steps[1])
                yield Operands(lambda x: left[x * steps[0]], lambda v: right[k * self.vectors + v])

        with kernel.loop(Axis("first", 1 << 30), 0, lines, _TALL, unroll=1) as first:
            tiled_product(kernel, tile, loads(first), partial(epilogue, first))

    def _multiply(self, front: Size, count: Size) -> None:
        def keep(tile: Pointer, first: Size, scores: Fragment) -> None:
            scores.store(lambda line: tile + (first + line) * self.vectors)

        for product, left, tile in zip(self.work.products, self.lefts, self.tiles, strict=False):
            self._copy(product.right, self.work.column, front, _COLUMNS, product.depth)
            steps = (self._padded(product.depth), 1)
            self._product(count, product.depth.extent, steps, left, partial(keep, tile))

    def _provide(self, emitter: Emitter, at: Size) -> None:
        for product, tile in zip(self.work.products, self.tiles, strict=False):
            emitter.provide(product.total, self.kernel.let(tile[at]))

    def _put_weights(self, emitter: Emitter, at: Size) -> None:
        weights = [emitter.value(x) for x in self.work.weights]
        for tile, weight in zip(self.tiles, weights, strict=False):
            tile[at] = weight

    def _weigh(self, front: Size, count: Size) -> None:
        with self._each_vector() as vector:
            for emitter, at in self._each_score(vector, front, count):
                self._provide(emitter, at)
                self._put_weights(emitter, at)

    def _accumulate(self, front: Size, count: Size) -> None:
        def add(totals: Pointer, first: Size, sums: Fragment) -> None:
            for line, vectors in enumerate(sums.rows):
                for v, new in enumerate(vectors):
                    at = (first + line) * self.vectors + v
                    old = totals[at]
                    old = running.rescaled(old, self.scales[v]) if self.work.softmax else old
                    totals[at] = old + new

        for output, totals, tile in zip(self.work.outputs, self.totals, self.tiles, strict=False):
            self._copy(output.values, self.work.column, front, _COLUMNS, output.channel)
            steps = (1, self._padded(output.channel))
            self._product(output.channel.extent, count, steps, tile, partial(add, totals))

    # The running softmax

    def _run_softmax(self, softmax: Softmax) -> None:
        kernel = self.kernel
        self._fill(self.maxima, 1, -math.inf)
        self._fill(self.sums, 1, 0)
        reach = kernel.variable("reach", INDEX, 0)
        with self._each_tile() as (front, count):
            if diagonal := softmax.diagonal:
                with kernel.when(
                    index(front) >= self.work.first_hidden(diagonal, self.top, self.rows)
                ):
                    hidden = number(diagonal.score, self.type)
                    with kernel.when(not_(self._any_counts(lambda _: hidden))):
                        kernel.break_()
            self._multiply(front, count)
            self._score(softmax, front, count)
            with kernel.when(self._any_counts(self.peaks.__getitem__)):
                reach.set(index(front + count))
                self._exponentiate(softmax, front, count)
                self._accumulate(front, count)
        with self._each_vector() as vector:
            self.maxima[vector] = running.shift_of(self.maxima[vector])
            self.sums[vector] = number(1, self.type) / self.sums[vector]
        self._store_statistics(softmax, reach)

    def _any_counts(self, score: Callable[[int], Value]) -> Value:
        """Beside the maxima so far. A score above its row's counts, too."""
        shifts = (running.shift_of(self.maxima[v]) for v in range(self.vectors))
        masks = (running.counts(score(v), shift) for v, shift in enumerate(shifts))
        return any_lane(reduce(or_, masks))

    def _score(self, softmax: Softmax, front: Size, count: Size) -> None:
        with self._each_vector() as vector:
            peak = self.kernel.variable("peak", self.type, -math.inf)
            for emitter, at in self._each_score(vector, front, count):
                self._provide(emitter, at)
                self.tiles[0][at] = score = emitter.value(softmax.score)
                peak.set(running.greater_of(peak, score))
            self.peaks[vector] = peak

    def _exponentiate(self, softmax: Softmax, front: Size, count: Size) -> None:
        kernel = self.kernel
        with self._each_vector() as vector:
            old = kernel.let(self.maxima[vector], "old")
            self.maxima[vector] = running.greater_of(old, kernel.let(self.peaks[vector]))
            shift = kernel.let(running.shift_of(self.maxima[vector]), "shift")
            self.scales[vector] = scale = running.scale_of(kernel, old, shift, _exp)
            total = kernel.variable("total", self.type, 0)
            for emitter, at in self._each_score(vector, front, count):
                power = kernel.let(_exp(self.tiles[0][at] - shift), "power")
                total += power
                emitter.provide(softmax.power, power)
                self._put_weights(emitter, at)
            self.sums[vector] = running.rescaled(self.sums[vector], scale) + total

    def _store_statistics(self, softmax: Softmax, reach: Value) -> None:
        kernel, work, rows = self.kernel, self.work, self.work.row.extent
        end = least(self.top + self.rows, rows)
        for buffer, array in ((softmax.maxima, self.maxima), (softmax.inverses, self.sums)):
            if buffer:
                with kernel.loop(work.row, self.top, end) as row:
                    target = kernel.buffer(buffer, written=True)
                    target[work.batch.expr() * rows + row] = array.as_vectors(1)[row - self.top]
        if softmax.reach:
            bands = ceil_div(rows, BAND)
            with kernel.loop(Axis("band", bands), self.top // BAND, ceil_div(end, BAND)) as band:
                target = kernel.buffer(softmax.reach, written=True)
                target[work.batch.expr() * bands + band] = reach.cast(INT)
