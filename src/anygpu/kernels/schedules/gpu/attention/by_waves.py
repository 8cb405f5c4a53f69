"""Each wave multiplies one block of rows on a matrix unit, by all of a tile's columns.

The weights go back through local memory, since each vendor lays out an operand in its own way.
"""

from __future__ import annotations

from dataclasses import replace

from anygpu.ir.dtypes import FLOAT32
from anygpu.ir.symbolic.sizes import Axis, Size, ceil_div
from anygpu.kernels.language import UINT, Builder, Fragment, Operands, Pointer, Value, functions
from anygpu.kernels.language.matrix import (
    STEP,
    Instruction,
    MatrixCore,
    MatrixFragment,
    MatrixTile,
    Panel,
    as_tf32,
    as_words,
    instruction_for,
)
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.gpu.attention.products import Change, Products, filled, rows_for
from anygpu.kernels.schedules.gpu.slabs import Operand, Slab
from anygpu.kernels.schedules.gpu.tilings import Arithmetic, Tiling
from anygpu.kernels.schedules.shared.attention import Pass
from anygpu.kernels.schedules.shared.halves import common_half

_ROWS = 64
_DEEPEST = 32  # words in a slab of a product


def instruction_of(work: Pass, profile: Profile) -> Instruction | None:
    """One that takes every operand of the pass as it is, or as TF32 if that is allowed."""
    factors = [x for product in work.products for x in (product.left, product.right)]
    half = common_half(
        *factors, *(x for output in work.outputs for x in (output.weight, output.values))
    )
    instruction = instruction_for(profile, FLOAT32 if half is None else half)
    return instruction if instruction and profile.group_size >= 4 * instruction.lanes else None


def _widths(work: Pass, instruction: Instruction, profile: Profile) -> tuple[int, int]:
    """The most columns and channels that a lane's registers hold."""
    scores = max(len(work.products), len(work.weights)) + bool(work.summed)
    room = max(profile.registers, 80) * instruction.lanes // instruction.rows
    fewest = max(2 * instruction.columns, instruction.depth)  # a lane has the two halves of a word

    def fits(columns: int, channels: int) -> bool:
        totals = sum(min(int(x.channel.extent), channels) for x in work.outputs)
        return (scores + 1) * columns + totals <= room

    channels = next((x for x in (128, 64) if fits(fewest, x)), 32)
    return next((x for x in (64, 32) if x > fewest and fits(x, channels)), fewest), channels


class ByWaves(Products):
    """Left factors of one slab are placed once, if there is room for each."""

    def __init__(
        self, kernel: Builder, work: Pass, profile: Profile, instruction: Instruction
    ) -> None:
        columns, self.channels = _widths(work, instruction, profile)
        most = min(_ROWS, profile.group_size // instruction.lanes * instruction.rows)
        rows, arithmetic = (
            rows_for(work, profile, most, 32),
            Arithmetic(instruction.dtype, instruction),
        )
        tiling = Tiling(
            rows // instruction.rows, 1, 1, columns // instruction.columns, columns, arithmetic
        )
        self._tile = tile = MatrixTile(instruction, 1, tiling.wide)
        super().__init__(kernel, work, tiling, tile.across)
        self.own, self._wave = tile.own, self.slot // instruction.lanes
        self._core = MatrixCore(kernel, instruction, self.slot, tiling.group)
        widths = [min(int(x.channel.extent), self.channels) for x in work.outputs]
        tiles = [replace(tile, wide=-(-x // instruction.columns)) for x in widths]
        self.spans = [x.right.lines for x in tiles]
        self._totals = [MatrixFragment(self._core, x) for x in tiles]

        steps = [-(-int(x.depth.extent) // instruction.depth) for x in work.products]
        self._depths = [min(x * STEP, _DEEPEST) for x in steps]
        lefts = [Panel.size(tile.left, rows, x) for x in self._depths]
        weights = Panel.size(tile.left, rows, columns // tiling.pack)
        rights = max(
            [Panel.size(tile.right, columns, x) for x in self._depths]
            + [Panel.size(x.right, x.right.lines, columns // tiling.pack) for x in tiles]
        )
        has_room = 4 * (sum(lefts) + weights + rights) <= profile.local_bytes * 3 // 4
        self._kept = {
            k: self._words("kept", size)
            for k, size in enumerate(lefts)
            if has_room and steps[k] * STEP <= _DEEPEST
        }
        passing = [size for k, size in enumerate(lefts) if k not in self._kept]
        self._lefts = self._words("lefts", max([weights, *passing]))
        self._rights = self._words("rights", rights)

    def _words(self, name: str, count: int) -> Pointer:
        return self.kernel.array(name, UINT.wide(4), count // 4, "local").as_vectors(1)

    def row(self, own_row: Size) -> Size:
        within = self._tile.row(self._core.lane // self.across, own_row)
        return self._wave * self._tile.left.lines + within

    def column(self, own_vector: int, lane: int) -> Size:
        return self._tile.column(self.x, own_vector) + lane

    def _fetched(self, operand: Operand, panel: Panel, front: Size) -> Slab:
        depth = panel.depth * self.tiling.pack
        slab = Slab(self.kernel, "fetched", operand, replace(self.tiling, depth=depth), self.slot)
        slab.fetch(front, filled(operand.k, front, depth))
        return slab

    def _left(self, product: int, top: Size) -> tuple[Operand, Panel]:
        factors, words = self.work.products[product], self._kept.get(product, self._lefts)
        operand = Operand(factors.left, self.work.row, factors.depth, top, self.tiling.rows)
        return operand, Panel(words, self._tile.left, self._depths[product], operand.is_along_k)

    def begin(self, top: Size) -> None:
        if self.work.summed:
            self.kernel.barrier()
        for product in self._kept:
            operand, panel = self._left(product, top)
            self._fetched(operand, panel, 0).place(panel.words, panel.offset)

    def multiply(self, product: int, top: Size, front: Size) -> Fragment:
        kernel, factors, words = self.kernel, self.work.products[product], self._depths[product]
        scores, depth = MatrixFragment(self._core, self._tile), factors.depth
        operand = Operand(factors.right, self.work.column, depth, front, self.tiling.columns)
        left = self._left(product, top)
        right = (operand, Panel(self._rights, self._tile.right, words, operand.is_along_k))
        with self.slabs(depth, 0, int(depth.extent), words * self.tiling.pack) as (start, _):
            moved = [right] if product in self._kept else [left, right]
            slabs = [(self._fetched(*x, start), x[1]) for x in moved]
            kernel.barrier()
            for slab, panel in slabs:
                slab.place(panel.words, panel.offset)
            kernel.barrier()
            self._add_slab(scores, left[1], right[1])
        return scores.by_rows()

    def accumulate(self, output: int, weights: Fragment, front: Size, first_channel: Size) -> None:
        kernel, values, totals = self.kernel, self.work.outputs[output], self._totals[output]
        pack, dtype = self.tiling.pack, self.tiling.arithmetic.dtype
        words, span = self.tiling.columns // pack, self.spans[output]
        operand = Operand(values.values, values.channel, self.work.column, first_channel, span)
        left = Panel(self._lefts, self._tile.left, words)
        right = Panel(self._rights, totals.tile.right, words, operand.is_along_k)
        slab = self._fetched(operand, right, front)
        kernel.barrier()
        slab.place(right.words, right.offset)
        for row, vectors in enumerate(weights.rows):
            for v, x in enumerate(vectors):
                bits = as_tf32(x) if pack == 1 else as_words(functions.to_memory(x, dtype))
                bits, first = kernel.let(bits), self.column(v, 0) // pack
                for k in range(bits.type.width):
                    left.words[left.offset(self.row(row), first + k)] = bits.lane(k)
        kernel.barrier()
        self._add_slab(totals, left, right)

    def rescale(self, change: Change, by: Value) -> None:
        for totals in self._totals:
            totals.change_rows(change, by)

    def totals(self, output: int) -> Fragment:
        return self._totals[output].by_rows()

    def _add_slab(self, totals: MatrixFragment, left: Panel, right: Panel) -> None:
        core, steps = self._core, ceil_div(left.depth, STEP)
        with self.kernel.loop(Axis("step", steps), 0, steps, unroll="fully") as step:
            totals.multiply_add(
                Operands(left.reader(core, self._wave, step), right.reader(core, 0, step))
            )
