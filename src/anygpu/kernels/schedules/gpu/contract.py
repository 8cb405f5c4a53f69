"""The contraction's GPU schedule: slabs in local memory, and a block of totals in registers.

While a work-group multiplies one slab of k, it fetches the next into registers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import TypeAlias

from anygpu.ir.symbolic.sizes import Axis, Size, ceil_div, least, same
from anygpu.kernels.language import Builder, Operands, Pointer, Tile, Value, index, register_type
from anygpu.kernels.language.matrix import STEP, MatrixCore, MatrixTile, Panel
from anygpu.kernels.schedules.gpu.epilogue import Epilogue, Share
from anygpu.kernels.schedules.gpu.masked import Vote, row_by_row, skips_slabs
from anygpu.kernels.schedules.gpu.row_order import RowOrder
from anygpu.kernels.schedules.gpu.slabs import Operand, Slab
from anygpu.kernels.schedules.gpu.tilings import PADDING, Tiling
from anygpu.kernels.schedules.shared.product import tiled_product
from anygpu.kernels.section import Section
from anygpu.kernels.work import Contraction, PartialSums, effort

# A slab's place in local memory, and the offset there of a line's word.
_Layout: TypeAlias = tuple[Pointer, Callable[[Size, Size], Size]]


def schedule(
    work: Contraction, tiling: Tiling, part: Axis, length: Size, title: str, order: RowOrder | None
) -> Section:
    """Each part of k has this length, and is summed on its own. Tiles take the rows in `order`."""
    kernel, m, n, k = Builder(unsigned=True), work.m.extent, work.n.extent, work.k.extent
    rows, columns, group = tiling.rows, tiling.columns, tiling.group
    items = part.extent * tiling.tiles(work) * group
    vectors = kernel.array("vectors", tiling.word.wide(4), tiling.local_words // 4, "local")
    words = kernel.pointer("words", vectors.as_vectors(1))
    slot = kernel.slot().as_axis(group).expr()
    down, across = Axis("down", ceil_div(m, rows)), Axis("across", ceil_div(n, columns))
    kernel.decode([part, work.batch, down, across], kernel.item(items) // group)
    top, left = down.expr() * rows, across.expr() * columns
    start = 0 if same(part.extent, 1) else part.expr() * length
    back = kernel.define(Axis("back", k + 1), least(start + length, k))

    instruction = tiling.arithmetic.instruction
    core = MatrixCore(kernel, instruction, slot, group) if instruction else None
    vote = Vote(kernel, slot) if skips_slabs(work, tiling) else None
    walked = row_by_row(work) if vote else work
    loop = MainLoop(kernel, walked, tiling, slot, (top, left), words, core, order)
    partials = PartialSums.of(work.sample, down.extent, n) if work.sample else None
    epilogue = Epilogue(
        kernel, work, top, left, rows, columns, loop.share, slot, group, words, partials, order
    )
    tiled_product(kernel, loop.tile, loop.loads(start, back, vote), epilogue)

    total = work.batch.extent * m * n * (k + effort(work.stores, *work.sampled))
    lines = ceil_div(k, tiling.depth) * tiling.depth
    return replace(
        kernel.finish(title, items, total, group),
        multiply_adds=tiling.tiles(work) * rows * columns * lines,
        partials=partials,
        per_instruction=instruction.per_lane if instruction else tiling.pack,
    )


class MainLoop:
    """The way along k for the tile at `corner`. `slot` counts the `tiling.group` work-items that
    share it, and `words` is their local memory."""

    def __init__(
        self,
        kernel: Builder,
        work: Contraction,
        tiling: Tiling,
        slot: Size,
        corner: tuple[Size, Size],
        words: Pointer,
        core: MatrixCore | None,
        order: RowOrder | None = None,
    ) -> None:
        self._kernel, self._k, self._depth = kernel, work.k.extent, tiling.depth
        a = Operand(work.a, work.m, work.k, corner[0], tiling.rows, order)
        b = Operand(work.b, work.n, work.k, corner[1], tiling.columns)
        memory = (words, words + tiling.slab_words[0])
        self._inner: _ByWaves | _ByItems = (
            _ByWaves(core, tiling, memory, slot, a, b)
            if core
            else _ByItems(kernel, tiling, work, memory, slot)
        )
        self._slabs = [Slab(kernel, *x, tiling, slot) for x in (("next_a", a), ("next_b", b))]
        self.tile, self.share = self._inner.tile, self._inner.share
        self._is_skipped = order.is_skipped(kernel, corner[0]) if order else 0

    def loads(self, start: Size, back: Size, vote: Vote | None = None) -> Iterator[Operands]:
        """The short slab comes first, so that the loop needs no test for the end of k."""
        kernel, k, depth, short = self._kernel, self._k, self._depth, None
        if not same(k % depth, 0):
            short = kernel.define(Axis("short_slab", k + 1), (back - start - 1) % depth + 1)
        for slab in self._slabs:
            slab.fetch(start, short)
        second = start + (depth if short is None else short)
        stop = (back + 1) * (1 - self._is_skipped)  # PoCL 3.1 miscompiles a branch around this
        with kernel.loop(Axis("front", k + 1), second, stop, depth, unroll=1) as front:
            for slab, layout in zip(self._slabs, self._inner.layouts, strict=True):
                slab.place(*layout)
            if vote:
                vote.cast(self._slabs[1], front)
            kernel.barrier()
            with kernel.when(index(front) < back):
                for slab in self._slabs:
                    slab.fetch(front)
            with vote.if_filled(front) if vote else nullcontext():
                yield from self._inner.operands()
            kernel.barrier()


class _ByItems:
    """The work-item at (y, x) multiplies on its own. A slab lies word by word."""

    def __init__(
        self,
        kernel: Builder,
        tiling: Tiling,
        work: Contraction,
        memory: tuple[Pointer, Pointer],
        slot: Size,
    ) -> None:
        self._kernel, self._tiling = kernel, tiling
        down, across = tiling.down, tiling.across
        self._y = kernel.define(Axis("y", down), slot // across)
        self._x = kernel.define(Axis("x", across), slot % across)
        type_ = register_type(work.a.dtype, 4)
        self.tile = Tile(4 * tiling.tall, tiling.wide, type_, "dot2" if tiling.pack > 1 else "mad")
        self.layouts: tuple[_Layout, _Layout] = (
            (memory[0], lambda line, word: word * (tiling.rows + PADDING) + line),
            (memory[1], lambda line, word: word * (tiling.columns + PADDING) + line),
        )
        self.share = Share(
            self._y,
            lambda y, row: (row // 4 * down + y) * 4 + row % 4,
            [(v * across + self._x) * 4 for v in range(tiling.wide)],
        )

    def operands(self) -> Iterator[Operands]:
        kernel, tiling = self._kernel, self._tiling
        depth = tiling.depth // tiling.pack

        def read(layout: _Layout, line: Size) -> Value:
            words, offset = layout
            return kernel.let(words.as_vectors(4)[offset(line, word) // 4])

        with kernel.loop(Axis("word", depth), 0, depth, unroll="fully") as word:
            rows = (self.share.row(self._y, 4 * v) for v in range(tiling.tall))
            left = [read(self.layouts[0], row) for row in rows]
            right = [read(self.layouts[1], column) for column in self.share.columns]
            yield Operands(lambda row: left[row // 4].lane(row % 4), right.__getitem__)


class _ByWaves:
    """The wave at (y, x) multiplies on a matrix unit."""

    def __init__(
        self,
        core: MatrixCore,
        tiling: Tiling,
        memory: tuple[Pointer, Pointer],
        slot: Size,
        a: Operand,
        b: Operand,
    ) -> None:
        tile = MatrixTile(core.instruction, tiling.tall, tiling.wide)
        wave, depth = slot // core.instruction.lanes, tiling.depth // tiling.pack
        self._core, self._steps, self.tile = core, depth // STEP, (core, tile)
        self._y = core.kernel.define(Axis("y", tiling.down), wave // tiling.across)
        self._x = core.kernel.define(Axis("x", tiling.across), wave % tiling.across)
        self._a = Panel(memory[0], tile.left, depth, a.is_along_k)
        self._b = Panel(memory[1], tile.right, depth, b.is_along_k)
        self.layouts = (memory[0], self._a.offset), (memory[1], self._b.offset)
        down, left = tile.instruction.lanes // tile.across, self._x * tile.right.lines
        self.share = Share(
            self._y * down + core.lane // tile.across,
            lambda y, row: y // down * tile.left.lines + tile.row(y % down, row),
            [left + tile.column(core.lane % tile.across, v) for v in range(tile.own.vectors)],
        )

    def operands(self) -> Iterator[Operands]:
        core, steps = self._core, self._steps
        with core.kernel.loop(Axis("step", steps), 0, steps, unroll="fully") as step:
            yield Operands(self._a.reader(core, self._y, step), self._b.reader(core, self._x, step))
