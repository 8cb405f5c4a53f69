"""Each work-item multiplies on its own: four rows, by the columns x, x + across, ... in a vector.

The weights in one lane of that vector, over all x, are then a slab of the product with the values.
All operands pass through local memory in slabs, so that it limits no head's size.
"""

from __future__ import annotations

from dataclasses import replace

from anygpu.ir.dtypes import FLOAT32
from anygpu.ir.symbolic.sizes import Axis, Size
from anygpu.kernels.language import FLOAT, Builder, Fragment, Operands, Tile, Unroll, Value, vector
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.gpu.attention.products import Change, Products, rows_for
from anygpu.kernels.schedules.gpu.slabs import Operand, Slab
from anygpu.kernels.schedules.gpu.tilings import PADDING, Arithmetic, Tiling
from anygpu.kernels.schedules.shared.attention import Pass

_VECTOR = FLOAT.wide(4)
_DEPTH = 16  # of a slab


class ByItems(Products):
    def __init__(self, kernel: Builder, work: Pass, profile: Profile) -> None:
        channels = [int(x.channel.extent) for x in work.outputs]
        widest = 1 << (profile.group_size.bit_length() - 1) // 2  # no more columns than rows
        across = min(16 if max(channels, default=64) > 32 else 8, widest)
        rows = rows_for(work, profile, 4 * min(16, profile.group_size // across), 256 // across)
        tiling = Tiling(rows // 4, across, 1, 1, _DEPTH, Arithmetic(FLOAT32))
        super().__init__(kernel, work, tiling, across)
        self.own = Tile(4, 1, _VECTOR, "mad")
        scores = max(len(work.products), len(work.weights))
        has_room = 16 * (scores + 2 * len(channels)) <= profile.registers
        self.channels = tiling.columns * (2 if has_room else 1)
        self.spans = [self.channels if x > tiling.columns else tiling.columns for x in channels]
        self._totals = [
            Fragment(kernel, self.own._replace(vectors=x // tiling.columns)) for x in self.spans
        ]
        # In longer code, GCN's compiler loads so far ahead that only one wave has registers.
        is_tight = profile.simd_width == 64 and len(channels) > 1
        self._unroll: Unroll = 4 if is_tight else "fully"
        self._pitch, longest = rows + PADDING, max(self.spans, default=tiling.columns) + PADDING
        self._lefts = kernel.array("lefts", _VECTOR, _DEPTH * self._pitch // 4, "local")
        self._rights = kernel.array("rights", _VECTOR, _DEPTH * longest // 4, "local")

    def row(self, own_row: Size) -> Size:
        return 4 * self.y + own_row

    def column(self, own_vector: int, lane: int) -> Size:
        return lane * self.across + self.x

    def begin(self, top: Size) -> None:
        pass

    def multiply(self, product: int, top: Size, front: Size) -> Fragment:
        kernel, work, tiling, across = self.kernel, self.work, self.tiling, self.across
        factors, scores = work.products[product], Fragment(kernel, self.own)
        depth, pitch = factors.depth, tiling.columns + PADDING
        operands = (
            Operand(factors.left, work.row, depth, top, tiling.rows),
            Operand(factors.right, work.column, depth, front, tiling.columns),
        )
        with self.slabs(depth, 0, int(depth.extent), _DEPTH) as (start, count):
            left, right = (Slab(kernel, "fetched", x, tiling, self.slot) for x in operands)
            left.fetch(start, count)
            right.fetch(start, count)
            kernel.barrier()
            left.place(self._lefts.as_vectors(1), lambda row, k: k * self._pitch + row)
            right.place(
                self._rights.as_vectors(1),
                lambda column, k: k * pitch + column % across * 4 + column // across,
            )
            kernel.barrier()
            self._add_slab(scores, _DEPTH, pitch)
        return scores

    def accumulate(self, output: int, weights: Fragment, front: Size, first_channel: Size) -> None:
        kernel, work, span = self.kernel, self.work, self.spans[output]
        values, rows = work.outputs[output], [x for (x,) in weights.rows]
        operand = Operand(values.values, values.channel, work.column, first_channel, span)
        with self.slabs(work.column, front, self.tiling.columns, self.across) as (start, count):
            slab = Slab(
                kernel, "fetched", operand, replace(self.tiling, depth=self.across), self.slot
            )
            slab.fetch(start, count)
            kernel.barrier()
            self._lefts[self._own(self.x)] = vector([x.lane(0) for x in rows])
            for x in rows:
                x.set(vector([x.lane(lane) for lane in (1, 2, 3, 3)]))
            slab.place(self._rights.as_vectors(1), lambda line, k: k * (span + PADDING) + line)
            kernel.barrier()
            self._add_slab(self._totals[output], self.across, span + PADDING)

    def rescale(self, change: Change, by: Value) -> None:
        for totals in self._totals:
            for row, vectors in enumerate(totals.rows):
                for total in vectors:
                    total.set(change(total, by.lane(row).splat(4)))

    def totals(self, output: int) -> Fragment:
        return self._totals[output]

    def _add_slab(self, totals: Fragment, lines: int, pitch: int) -> None:
        with self.kernel.loop(Axis("line", lines), 0, lines, unroll=self._unroll) as line:
            left = self.kernel.let(self._lefts[self._own(line)])
            right = self._rights + (line * (pitch // 4) + self.x)
            totals.multiply_add(Operands(left.lane, lambda v: right[v * self.across]))

    def _own(self, line: Size) -> Size:
        """The place of this work-item's rows on a line of the left slab."""
        return line * (self._pitch // 4) + self.y
