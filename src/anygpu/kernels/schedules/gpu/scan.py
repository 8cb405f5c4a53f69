"""The scan family on a GPU. It cuts a long line into parts: it totals each part, scans those
totals, and then starts each part from the total of all before it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from anygpu.ir.symbolic.sizes import Axis, Size, as_factor, ceil_div, least
from anygpu.kernels.language import INT, Builder, Variable, all_of, index, register_type
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.schedules.shared.scan import (
    combined,
    effort_of,
    lines_of,
    neutral_variable,
    offset_of,
    stores_to,
    walk,
)
from anygpu.kernels.section import Section
from anygpu.kernels.work import Buffer, Scan, heavily_within, load, roughly_within

_TILES = 16  # in a part that a work-group scans


@dataclass(frozen=True)
class _Pass:
    """One launch over parts of `chunk` elements."""

    work: Scan
    part: Axis
    chunk: Size
    totals: Buffer | None = None  # if given, each part's total is all that is stored
    carried: Buffer | None = None  # the scan of those totals

    @property
    def start(self) -> Size:
        return self.part.expr() * self.chunk

    def begin(self, kernel: Builder, flat: Size) -> Variable:
        """Define the part's axes. Returns the total of all the parts before it."""
        work, part = self.work, self.part
        kernel.decode([*work.outer, part, *work.inner], flat)
        total = neutral_variable(kernel, work, "total")
        if self.carried:
            with kernel.when(index(part.expr()) > 0):
                before = load(self.carried, offset_of(work, part.expr() - 1, part.extent))
                total.set(Emitter(kernel).value(before))
        return total


def schedule(work: Scan, title: str, profile: Profile) -> list[Section]:
    length, group = work.along.extent, profile.group_size
    elements = lines_of(work) * length
    if not work.inner and not heavily_within(length, 32, elements, False):
        chunk, write = _TILES * group, _by_rows
    else:
        is_narrow = heavily_within(
            lines_of(work), 4 * group * profile.compute_units, elements, True
        )
        chunk, write = 64 if is_narrow else 1024, _by_columns
    if roughly_within(length, 2 * chunk):
        return [write(_Pass(work, Axis("part", 1), length), title, profile)]
    part = Axis("part", as_factor(ceil_div(length, chunk)))
    totals, carried = (Buffer(work.target.dtype, lines_of(work) * part.extent) for _ in range(2))
    along = Axis("along", part.extent)
    operand = load(totals, offset_of(work, along.expr(), along.extent))
    return [
        write(_Pass(work, part, chunk, totals=totals), f"{title}_part", profile),
        *schedule(replace(work, along=along, operand=operand, target=carried), title, profile),
        write(_Pass(work, part, chunk, carried=carried), title, profile),
    ]


def _by_columns(stage: _Pass, title: str, profile: Profile) -> Section:
    """A work-item for each part of each line. Neighbours read neighbouring columns."""
    kernel, work = Builder(), stage.work
    items = lines_of(work) * stage.part.extent
    total = stage.begin(kernel, kernel.item(items))
    stop = least(stage.start + stage.chunk, work.along.extent)
    walk(kernel, work, total, (stage.start, stop), stores=not stage.totals)
    if stage.totals:
        Emitter(kernel).run(stores_to(work, stage.totals, stage.part), total)
    return kernel.finish(title, items, effort_of(work, 2))


def _by_rows(stage: _Pass, title: str, profile: Profile) -> Section:
    """Several work-items go through a part tile by tile, and scan each tile in local memory."""
    kernel, work, group = Builder(), stage.work, profile.group_size
    is_short = heavily_within(stage.chunk, 512, lines_of(work) * work.along.extent, True)
    lanes = min(32, group) if is_short else group
    rows = lines_of(work) * stage.part.extent
    items = ceil_div(rows * lanes, group) * group
    running = kernel.array("running", register_type(work.target.dtype), group, "local")
    item, slot = kernel.item(items), kernel.slot()
    lane = kernel.define(Axis("lane", lanes), item % lanes)
    # Surplus work-items repeat the last row, because all must reach the barriers.
    row = kernel.define(Axis("row", rows), least(item // lanes, rows - 1))
    total, is_own = stage.begin(kernel, row), (index(item) // lanes).equals(row)

    def scan_lanes(value: Variable) -> None:
        reach = kernel.variable("reach", INT, 1)
        with kernel.while_(reach < lanes):
            running[slot] = value
            kernel.barrier()
            with kernel.when(index(lane) >= reach):
                value.set(combined(kernel, work, running[slot - reach], value))
            kernel.barrier()
            reach *= 2

    tiles = ceil_div(stage.chunk, lanes)
    with kernel.loop(Axis("tile", tiles), 0, tiles) as tile:
        along = kernel.define(work.along, stage.start + tile * lanes + lane)
        is_inside, value = index(along) < work.along.extent, neutral_variable(kernel, work, "value")
        with kernel.when(is_inside):
            value.set(Emitter(kernel).value(work.operand))
        if stage.totals:
            total.set(combined(kernel, work, total, value))
        else:
            scan_lanes(value)
            value.set(combined(kernel, work, total, value))
            running[slot] = value
            kernel.barrier()
            total.set(running[slot - lane + (lanes - 1)])
            kernel.barrier()
            with kernel.when(all_of(is_inside, is_own)):
                Emitter(kernel).run(stores_to(work, work.target, work.along), value)
    if stage.totals:
        scan_lanes(total)
        with kernel.when(all_of(index(lane).equals(lanes - 1), is_own)):
            Emitter(kernel).run(stores_to(work, stage.totals, stage.part), total)
    return kernel.finish(title, items, effort_of(work, 2 if stage.totals else 32), group)
