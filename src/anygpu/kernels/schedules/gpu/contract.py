"""The contraction's GPU schedule: tiles in local memory, and a block of totals in registers.

While a work-group multiplies one slab of k, it fetches the next into registers. Loads and stores
are vectors where the layout allows. Otherwise the totals leave through local memory, so that the
stores are still coalesced.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from anygpu.ir.symbolic.sizes import Axis, Size, ceil_div, least, same
from anygpu.kernels.language import (
    INT,
    Builder,
    Fragment,
    Operands,
    Tile,
    Value,
    all_of,
    index,
    register_type,
    select,
)
from anygpu.kernels.schedules.gpu.packed import WIDTH, Packed, packs
from anygpu.kernels.schedules.gpu.tilings import PADDING, Tiling
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.schedules.shared.product import tiled_product
from anygpu.kernels.section import Section
from anygpu.kernels.work import Contraction, Element, effort, runs_along


def schedule(work: Contraction, tiling: Tiling, part: Axis, length: Size, title: str) -> Section:
    """Each part of k has this length, and is summed on its own."""
    kernel, m, n, k = Builder(unsigned=True), work.m.extent, work.n.extent, work.k.extent
    items = part.extent * tiling.tiles(work) * tiling.group
    group = _Group(kernel, work, tiling, part, items)
    start = 0 if same(part.extent, 1) else part.expr() * length
    back = kernel.define(Axis("back", k + 1), least(start + length, k))

    tile = Tile(4 * tiling.tall, tiling.wide, register_type(work.a.dtype, 4), "mad")
    epilogue = group.store_vectors if packs(work.n, work.stores) else group.store_singly
    tiled_product(kernel, tile, group.loads(start, back), epilogue)

    total = work.batch.extent * m * n * (k + effort(work.stores))
    lines = ceil_div(k, tiling.depth) * tiling.depth
    multiply_adds = tiling.tiles(work) * tiling.rows * tiling.columns * lines
    return replace(kernel.finish(title, items, total, tiling.group), multiply_adds=multiply_adds)


class _Group:
    """A work-group's tile of the result, in which this work-item is at (y, x)."""

    def __init__(
        self, kernel: Builder, work: Contraction, tiling: Tiling, part: Axis, items: Size
    ) -> None:
        self.kernel, self.work, self.tiling = kernel, work, tiling
        vector = register_type(work.a.dtype, 4)
        self.vectors = kernel.array("vectors", vector, tiling.local_elements // 4, "local")
        self.scalars = kernel.pointer("scalars", self.vectors.as_vectors(1))
        slot = kernel.slot()
        self.slot = slot.as_axis(tiling.group).expr()
        self.y = kernel.let(slot // tiling.across, "y")
        self.x = kernel.let(slot % tiling.across, "x")
        down = Axis("down", ceil_div(work.m.extent, tiling.rows))
        across = Axis("across", ceil_div(work.n.extent, tiling.columns))
        kernel.decode([part, work.batch, down, across], kernel.item(items) // tiling.group)
        self.top, self.left = down.expr() * tiling.rows, across.expr() * tiling.columns

    def loads(self, start: Size, back: Size) -> Iterator[Operands]:
        kernel, work, tiling, k = self.kernel, self.work, self.tiling, self.work.k.extent
        a = _Slab(self, "next_a", work.a, work.m, self.top, tiling.rows, 0)
        b = _Slab(self, "next_b", work.b, work.n, self.left, tiling.columns, tiling.depth * a.pitch)
        # The short slab comes first, so that the loop needs no test for the end of k.
        short = None
        if not same(k % tiling.depth, 0):
            short = kernel.define(Axis("short_slab", k + 1), (back - start - 1) % tiling.depth + 1)
        a.fetch(start, short)
        b.fetch(start, short)
        second = start + (tiling.depth if short is None else short)
        with kernel.loop(Axis("front", k + 1), second, back + 1, tiling.depth, unroll=1) as front:
            a.place()
            b.place()
            kernel.barrier()
            with kernel.when(index(front) < back):
                a.fetch(front)
                b.fetch(front)
            with kernel.count("line", INT, 0, tiling.depth, unroll="fully") as line:
                left = [a.read(line, v * tiling.down, self.y) for v in range(tiling.tall)]
                right = [b.read(line, v * tiling.across, self.x) for v in range(tiling.wide)]
                yield Operands(lambda row: left[row // 4].lane(row % 4), right.__getitem__)
            kernel.barrier()

    @contextmanager
    def _each_row(self, totals: Fragment) -> Iterator[Size]:
        """Each iteration deals with the fragment's first row and moves the others up, so that the
        code of the stores is written once."""
        count = totals.tile.rows
        with self.kernel.loop(Axis("tile_row", count), 0, count, unroll=1) as row:
            yield row
            totals.shift_up()

    def store_vectors(self, totals: Fragment) -> None:
        kernel, work, tiling = self.kernel, self.work, self.tiling
        y, x = self.slot // tiling.across, self.slot % tiling.across
        with self._each_row(totals) as row:
            m = kernel.define(work.m, self.top + (row // 4 * tiling.down + y) * 4 + row % 4)
            for v, total in enumerate(totals.rows[0]):
                pack = self.left // WIDTH + v * tiling.across + x
                is_inside = all_of(index(m) < work.m.extent, index(pack) < work.n.extent // WIDTH)
                with kernel.when(is_inside):
                    Packed(kernel, work.n, pack).run(work.stores, total)

    def store_singly(self, totals: Fragment) -> None:
        kernel, work, tiling, columns = self.kernel, self.work, self.tiling, self.tiling.columns
        places = Axis("place", tiling.down * columns)
        with self._each_row(totals) as row:
            for v, total in enumerate(totals.rows[0]):
                self.vectors[self.y * (columns // 4) + v * tiling.across + self.x] = total
            kernel.barrier()
            with kernel.loop(places, self.slot, places.extent, tiling.group, unroll=1) as place:
                below = row // 4 * 4 * tiling.down + place // columns * 4 + row % 4
                m = kernel.define(work.m, self.top + below)
                n = kernel.define(work.n, self.left + place % columns)
                with kernel.when(all_of(index(m) < work.m.extent, index(n) < work.n.extent)):
                    Emitter(kernel).run(work.stores, kernel.let(self.scalars[place], "total"))
            kernel.barrier()


class _Slab:
    """One operand's way from global memory, through registers, to its tile in local memory.

    The tile covers `span` elements of the axis from `origin` on, and lies at `start`.
    """

    def __init__(
        self,
        group: _Group,
        name: str,
        element: Element,
        axis: Axis,
        origin: Size,
        span: int,
        start: int,
    ) -> None:
        tiling, k = group.tiling, group.work.k
        self.group, self.element, self.axis, self.origin = group, element, axis, origin
        self.start, self.pitch = start, span + PADDING
        self.along_k = runs_along(element, k) > runs_along(element, axis)
        self.width = WIDTH if packs(k if self.along_k else axis, (), element) else 1
        self.size = span * tiling.depth // self.width
        lines, run = (span, tiling.depth) if self.along_k else (tiling.depth, span)
        run //= self.width
        # A work-item keeps to few values of k, since finding one in a convolution takes divisions.
        each = run if self.along_k else min(run, max(tiling.group // tiling.depth, 8))
        # Each fetch has a line of the operand, and a place on it that counts in `width`.
        self.places = [
            (group.slot // each + line, group.slot % each + place)
            for line in range(0, lines, tiling.group // each)
            for place in range(0, run, each)
        ]
        type_ = register_type(element.dtype, self.width)
        self.fetched = [group.kernel.variable(f"{name}{i}", type_) for i in range(len(self.places))]

    def fetch(self, front: Size, count: Size | None = None) -> None:
        """Positions past an edge read the last element. From `count` on, k gives zeros."""
        kernel, k, width = self.group.kernel, self.group.work.k, self.width
        filled = self.group.tiling.depth if count is None else count
        for fetched, (line, place) in zip(self.fetched, self.places, strict=True):
            with kernel.scope():
                if self.along_k:
                    kernel.define(self.axis, least(self.origin + line, self.axis.extent - 1))
                    inner, depth = k, place * width
                    at = front // width + least(place, filled // width - 1)
                else:
                    kernel.define(k, front + least(line, filled - 1))
                    inner, depth = self.axis, line
                    at = least(self.origin // width + place, inner.extent // width - 1)
                if width == 1:
                    kernel.define(inner, at)
                emitter = Emitter(kernel) if width == 1 else Packed(kernel, inner, at)
                value = emitter.value(self.element)
                fetched.set(value if count is None else select(index(depth) < count, value, 0))

    def place(self) -> None:
        group, width = self.group, self.width
        all_have_some = self.size >= group.tiling.group
        with group.kernel.when(all_have_some or index(group.slot) < self.size):
            for fetched, (line, place) in zip(self.fetched, self.places, strict=True):
                if self.along_k:
                    for lane in range(width):
                        at = self.start + (place * width + lane) * self.pitch + line
                        group.scalars[at] = fetched.lane(lane)
                else:
                    target = group.scalars if width == 1 else group.vectors
                    target[(self.start + line * self.pitch) // width + place] = fetched

    def read(self, line: Value, block: int, own: Value) -> Value:
        """One of the tile's vectors."""
        at = line * (self.pitch // 4) + (self.start // 4 + block) + own
        return self.group.kernel.let(self.group.vectors[at])
