"""The cell's CPU schedule. The weights are packed before the loop, and a task owns some units.

Weights this large come from the last-level cache in every iteration. So all rows pass each panel
while it is close, and meanwhile the next panel is prefetched.
"""

from __future__ import annotations

from collections.abc import Iterator

from anygpu.ir.symbolic.expected import usual
from anygpu.ir.symbolic.sizes import Atom, Axis, Size, ceil_div, least, substitute
from anygpu.kernels.language import (
    LONG,
    Builder,
    Fragment,
    Name,
    Operands,
    Pointer,
    Tile,
    index,
    register_type,
)
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.cpu.vectors import sweep, vector_width
from anygpu.kernels.schedules.shared.cell import Cell
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.schedules.shared.product import tiled_product
from anygpu.kernels.section import Section
from anygpu.kernels.work import Buffer, Map, Store, effort, with_offsets

_HEIGHT = 6  # of the register tile
_MOST_STRIPS = 11  # of that height, in one task
_MOST_COLUMNS = 512  # in one task, so that its totals stay in the second-level cache
_DEEPEST = 256


class Schedule:
    """A block is a panel's width of units, and has a panel for each gate."""

    def __init__(self, cell: Cell, profile: Profile) -> None:
        work, self._cell, self._profile = cell.product, cell, profile
        width = vector_width(profile, profile.simd_width, work.a.dtype)
        rows, k = work.m.extent, int(work.k.extent)
        height = min(usual(rows) or _HEIGHT, _HEIGHT)
        vectors = min(profile.registers // 8, -(-cell.units // width))
        self._tile = Tile(height, vectors, register_type(work.a.dtype, width), "fma")
        self._columns = width * vectors
        self._blocks = -(-cell.units // self._columns)
        self._slab = Axis("slab", -(-k // _DEEPEST))
        self._depth = -(-k // (int(self._slab.extent) * 16)) * 16
        self._panel = self._depth * self._columns
        panels = self._slab.extent * self._blocks * cell.gates
        self._packed = Buffer(work.b.dtype, (panels + 2) * self._panel)  # with room to prefetch

    def _panel_start(self, block: Size, gate: Size) -> Size:
        return ((self._slab.expr() * self._blocks + block) * self._cell.gates + gate) * self._panel

    def packing(self) -> Map:
        """As [slab][block][gate][line][column]. Past an edge, the last weights repeat."""
        cell, work = self._cell, self._cell.product
        block, gate = Axis("block", self._blocks), Axis("gate", cell.gates)
        line, column = Axis("line", self._depth), Axis("column", self._columns)
        unit = least(block.expr() * self._columns + column.expr(), cell.units - 1)
        values: dict[Atom, Size] = {
            work.n: gate.expr() * cell.units + unit,
            work.k: least(self._slab.expr() * self._depth + line.expr(), work.k.extent - 1),
        }
        element = with_offsets(work.b, lambda offset: substitute(offset, values))
        start = self._panel_start(block.expr(), gate.expr())
        store = Store(self._packed, start + line.expr() * self._columns + column.expr(), element)
        return Map((self._slab, block, gate, line, column), (store,))

    def section(self, title: str) -> Section:
        cell, work, tile, kernel = self._cell, self._cell.product, self._tile, Builder()
        m, k, columns, scalar = work.m.extent, work.k.extent, self._columns, tile.type.wide(1)
        cores, most = self._profile.compute_units, max(_MOST_COLUMNS // (cell.gates * columns), 1)
        share = -(-self._blocks // (-(-self._blocks // (most * cores)) * cores))
        strips = min(usual(ceil_div(m, tile.rows)) or _MOST_STRIPS, _MOST_STRIPS)
        down = Axis("down", ceil_div(m, strips * tile.rows))
        across = Axis("across", -(-self._blocks // share))
        items = down.extent * across.extent
        # A line of the cache more keeps the rows of a tile in different sets.
        left_pitch, pitch = self._depth + 16, cell.gates * share * columns + 16
        inputs = kernel.array("inputs", scalar, strips * tile.rows * left_pitch, aligned=True)
        totals = kernel.array("totals", scalar, strips * tile.rows * pitch, aligned=True)
        kernel.decode([across, down], kernel.item(items))
        top, first = down.expr() * strips * tile.rows, across.expr() * share
        rows = kernel.define(Axis("rows", m + 1), least(m - top, strips * tile.rows))
        row, gate = Axis("tile_row", strips * tile.rows), Axis("gate", cell.gates)

        with kernel.loop(self._slab, 0, self._slab.extent) as slab:
            front = slab * self._depth
            back = kernel.define(Axis("back", k + 1), least(front + self._depth, k))
            with kernel.loop(row, 0, ceil_div(rows, tile.rows) * tile.rows):
                kernel.define(work.m, least(top + row.expr(), m - 1))
                for emitter in sweep(kernel, {}, work.k, (front, back), tile.type.width):
                    at = row.expr() * left_pitch + work.k.expr() - front
                    inputs.store(at, emitter.value(work.a))
            with (
                kernel.loop(Axis("block", share), 0, least(self._blocks - first, share)) as block,
                kernel.loop(gate, 0, cell.gates, unroll="rolled"),
            ):
                start = kernel.buffer(self._packed) + self._panel_start(first + block, gate.expr())
                panel = kernel.pointer("panel", start)
                ahead = kernel.pointer("ahead", panel + self._panel)
                pace = -(-columns // strips)
                with kernel.loop(row, 0, rows, tile.rows) as strip:
                    own = totals + (strip * pitch + (gate.expr() * share + block) * columns)
                    left = kernel.pointer("left", inputs + strip * left_pitch)
                    loads = self._loads(kernel, left, left_pitch, panel, back - front, ahead, pace)
                    self._add_tile(kernel, loads, kernel.pointer("own", own), pitch)

        units = first * columns, least((first + share) * columns, cell.units)
        with kernel.loop(row, 0, rows):
            kernel.define(work.m, top + row.expr())
            at = row.expr() * pitch + cell.unit.expr() - units[0]
            for emitter in sweep(kernel, {}, cell.unit, units, tile.type.width):
                places = (at + g * share * columns for g in range(cell.gates))
                emitter.run(work.stores, *(self._total(emitter, totals, x) for x in places))
        total = m * (cell.weights // 2 + cell.units * effort(work.stores))
        return kernel.finish(title, items, total)

    @staticmethod
    def _total(emitter: Emitter, totals: Pointer, at: Size) -> Name:
        return emitter.kernel.let(totals.load(at, emitter.width))

    def _loads(
        self,
        kernel: Builder,
        left: Pointer,
        pitch: int,
        panel: Pointer,
        lines: Size,
        ahead: Pointer,
        pace: int,
    ) -> Iterator[Operands]:
        vectors, weights = self._tile.vectors, panel.as_vectors(self._tile.type.width)
        with kernel.loop(Axis("line", self._depth), 0, lines, unroll=2, type_=LONG) as line:
            ahead.prefetch(0)
            ahead.advance(pace)
            yield Operands(
                lambda row: left[row * pitch + line], lambda v: weights[line * vectors + v]
            )

    def _add_tile(
        self, kernel: Builder, loads: Iterator[Operands], totals: Pointer, pitch: int
    ) -> None:
        def epilogue(fragment: Fragment) -> None:
            with kernel.when(index(self._slab.expr()).equals(0)):
                fragment.store(lambda row: totals + row * pitch)
            with kernel.otherwise():
                fragment.store(lambda row: totals + row * pitch, add=True)

        tiled_product(kernel, self._tile, loads, epilogue)
