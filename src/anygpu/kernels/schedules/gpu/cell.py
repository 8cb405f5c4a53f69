"""The cell's GPU schedule: the contraction's main loop, on a tile with all gates of a few units.

The result is too small to fill a card with large tiles, and a second launch cannot add up parts of
k. So a work-group is several teams, each with a part of k. Their totals meet in local memory, where
a work-item finds all gates of its unit.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from anygpu.ir.dtypes import BOOL, INT64
from anygpu.ir.symbolic.expected import usual
from anygpu.ir.symbolic.sizes import Atom, Axis, Size, ceil_div, hint, least, substitute
from anygpu.kernels.language import Builder, Fragment, all_of, index, register_type
from anygpu.kernels.language.matrix import STEP, MatrixCore
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.gpu import tilings
from anygpu.kernels.schedules.gpu.contract import MainLoop
from anygpu.kernels.schedules.gpu.tilings import Arithmetic, Tiling
from anygpu.kernels.schedules.shared.cell import Cell
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.schedules.shared.product import tiled_product
from anygpu.kernels.schedules.shared.recurrence import TooLarge
from anygpu.kernels.section import Section
from anygpu.kernels.work import (
    Apply,
    Constant,
    Contraction,
    Element,
    Position,
    effort,
    with_offsets,
)

_SECTOR = 32  # bytes; the least that memory delivers
_FULL_UNIT = 256  # work-items that a compute unit needs to use all its lanes
_USUAL_ROWS = 32  # that a symbolic batch is taken to reach

# Costs, in the multiply-adds that a compute unit does meanwhile.
_PER_LAUNCH = 1_000_000  # 10 us, since each launch waits for the one before
_PER_SLAB = 25_000  # the wait for its loads


@dataclass(frozen=True)
class _Layout:
    tiling: Tiling  # of one team
    teams: int

    @property
    def group(self) -> int:
        return self.teams * self.tiling.group

    @property
    def team_words(self) -> int:
        """For its slabs, and then for its totals."""
        tiling = self.tiling
        return -(-max(tiling.local_words, tiling.rows * tiling.columns) // 16) * 16


def cost(cell: Cell, profile: Profile) -> float:
    """Of a launch on the busiest compute unit, in multiply-adds."""
    costs = (_cost(cell, x, profile) for x in _layouts(cell, profile))
    return _PER_LAUNCH + min(costs, default=math.inf)


def _cost(cell: Cell, layout: _Layout, profile: Profile) -> float:
    work, tiling, k = cell.product, layout.tiling, int(cell.product.k.extent)
    m = usual(work.m.extent) or max(hint(work.m.extent), _USUAL_ROWS)
    run, length = tiling.columns // cell.gates, -(-k // layout.teams)
    groups = -(-m // tiling.rows) * -(-cell.units // run)
    each = -(-groups // profile.compute_units)
    extents = each * layout.teams, tiling.rows, tiling.columns, length
    batch, rows, n, depth = map(Axis, "gmnk", extents)
    own = replace(work, batch=batch, m=rows, n=n, k=depth)
    total = tilings.cost(own, tiling, 1, replace(profile, compute_units=1))
    in_waves = -(-layout.group // profile.simd_width) * profile.simd_width
    total *= max(in_waves, min(_FULL_UNIT, profile.group_size) / each) / layout.group
    if tiling.depth < 16:  # its barriers and fetches weigh more
        total *= 1.15
    itemsize = work.b.dtype.itemsize // tiling.arithmetic.per_register[1]
    if run * itemsize < _SECTOR:
        total *= 1.5
    if k % (4 * layout.teams) and not k % 4:  # the parts of k would cut through vectors
        total *= 1.5
    return total + _PER_SLAB * -(-length // tiling.depth)


def _layouts(cell: Cell, profile: Profile) -> Iterator[_Layout]:
    for tiling in _tilings(cell, Arithmetic.of(cell.product, profile)):
        word_bytes = tiling.local_bytes // tiling.local_words
        held = max(4 * tiling.words_in_flight, 3 * tiling.rows * tiling.columns // tiling.group)
        for layout in (_Layout(tiling, teams) for teams in (1, 2, 4, 8, 16)):
            # Emulated matrix instructions take some local memory too.
            room = profile.local_bytes - 64 * layout.group * bool(tiling.matrix)
            if (
                layout.group <= profile.group_size
                and layout.teams * layout.team_words * word_bytes <= room
                and held <= profile.registers * 4 // cell.product.a.dtype.itemsize
                and (layout.teams - 1) * tiling.depth < cell.product.k.extent
            ):
                yield layout


def _tilings(cell: Cell, arithmetic: Arithmetic) -> Iterator[Tiling]:
    """Those whose columns are the same units of each gate."""
    instruction = arithmetic.instruction
    for run in (64, 32, 16, 8, 4):
        columns = run * cell.gates
        if instruction is None:
            for down in (16, 8, 4, 2, 1):
                for tall, depth in ((1, 16), (1, 8), (2, 16)):
                    yield Tiling(down, columns // 4, tall, 1, depth, arithmetic)
        elif columns % instruction.columns == 0:
            blocks, depth = columns // instruction.columns, 16 * instruction.depth // STEP
            for wide in (x for x in (4, 3, 2, 1) if blocks % x == 0):
                for down, tall in ((4, 2), (2, 2), (1, 2), (4, 1), (2, 1), (1, 1)):
                    yield Tiling(down, blocks // wide, tall, wide, depth, arithmetic)


def schedule(cell: Cell, profile: Profile) -> Section:
    layout = min(_layouts(cell, profile), key=lambda x: _cost(cell, x, profile), default=None)
    if layout is None:
        raise TooLarge
    kernel, work, tiling = Builder(unsigned=True), cell.product, layout.tiling
    rows, columns, run = tiling.rows, tiling.columns, tiling.columns // cell.gates
    down = Axis("down", ceil_div(work.m.extent, rows))
    across = Axis("across", ceil_div(cell.units, run))
    items = down.extent * across.extent * layout.group
    length = layout.teams * layout.team_words
    vectors = kernel.array("vectors", tiling.word.wide(4), length // 4, "local")
    words = kernel.pointer("words", vectors.as_vectors(1))
    slot = kernel.slot().as_axis(layout.group).expr()
    team, member = Axis("team", layout.teams), Axis("member", tiling.group)
    kernel.decode([team, member], slot)
    kernel.decode([across, down], kernel.item(items) // layout.group)
    top, first = down.expr() * rows, across.expr() * run
    own = kernel.pointer("own", words + team.expr() * layout.team_words)

    instruction = tiling.arithmetic.instruction
    core = MatrixCore(kernel, instruction, slot, layout.group) if instruction else None
    part = _part(cell, first, run, team)
    loop = MainLoop(kernel, part, tiling, member.expr(), (top, 0), own, core)

    def epilogue(totals: Fragment) -> None:
        width = totals.tile.type.width
        for row, found in enumerate(totals.rows):
            for column, total in zip(loop.share.columns, found, strict=True):
                at = loop.share.row(loop.share.y, row) * columns + column
                own.as_vectors(width)[at // width] = total.reinterpret(words.element)
        kernel.barrier()
        with kernel.loop(Axis("place", rows * run), slot, rows * run, layout.group, 1) as place:
            m = kernel.define(work.m, top + place // run)
            unit = kernel.define(cell.unit, first + place % run)
            with kernel.when(all_of(index(m) < work.m.extent, index(unit) < cell.units)):
                gates, type_ = [], register_type(work.a.dtype)
                for gate in range(0, columns, run):
                    at = place // run * columns + gate + place % run
                    gates.append(kernel.variable("gate", type_, words[at].reinterpret(type_)))
                    for start in range(layout.team_words, length, layout.team_words):
                        gates[-1] += words[start + at].reinterpret(type_)
                Emitter(kernel).run(work.stores, *gates)

    tiled_product(kernel, loop.tile, loop.loads(0, part.k.extent), epilogue)
    lines = layout.teams * ceil_div(part.k.extent, tiling.depth) * tiling.depth
    total = work.m.extent * (cell.weights + cell.units * effort(work.stores))
    return replace(
        kernel.finish("cell", items, total, layout.group),
        multiply_adds=down.extent * across.extent * rows * columns * lines,
        per_instruction=core.instruction.per_lane if core else tiling.pack,
    )


def _part(cell: Cell, first: Size, run: int, team: Axis) -> Contraction:
    """One team's product: its part of k, and `run` units of each gate from `first` on."""
    work, whole = cell.product, int(cell.product.k.extent)
    n, k = Axis("n", run * cell.gates), Axis("k", -(-whole // int(team.extent)))
    grain = math.gcd(cell.units, run, 8)  # past the last unit, whole vectors repeat
    unit = first + n.expr() % run
    if cell.units % run:
        unit = least(unit // grain, cell.units // grain - 1) * grain + n.expr() % grain
    depth = team.expr() * k.extent + k.expr()
    values: dict[Atom, Size] = {
        work.n: n.expr() // run * cell.units + unit,
        work.k: least(depth, whole - 1),
    }

    def moved(element: Element) -> Element:
        element = with_offsets(element, lambda offset: substitute(offset, values))
        if whole % int(team.extent) == 0:
            return element
        bounds = Position(INT64, (), depth), Constant(INT64, number=whole)
        choices = Apply(BOOL, bounds, function="less"), element, Constant(element.dtype, number=0)
        return Apply(element.dtype, choices, function="select")

    return replace(work, n=n, k=k, a=moved(work.a), b=moved(work.b))
