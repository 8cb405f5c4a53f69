"""One stage of a reduction on a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from anygpu.ir.symbolic.sizes import Axis, ceil_div, least, product
from anygpu.kernels.language import (
    INT,
    Builder,
    Pointer,
    Value,
    Variable,
    all_of,
    index,
    register_type,
)
from anygpu.kernels.language.subgroups import Wave
from anygpu.kernels.language.values import number
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.schedules.shared.totals import Method, Stage, accumulate, combined, new_totals
from anygpu.kernels.section import Section
from anygpu.kernels.work import Reduction, effort, roughly_within

_COLUMNS = 16  # totals of one work-group: in float32, a line of the cache


def choose(whole: Stage, by_rows: bool, profile: Profile) -> Method:
    if by_rows:
        return Method(32 * profile.group_size, _by_rows)
    if _shares_columns(whole, profile):
        return Method(_longest_share(whole, profile), _by_shared_columns)
    return Method(32 if _is_narrow(whole, profile) else 512, _alone)


def _longest_share(whole: Stage, profile: Profile) -> int:
    """Shorter parts where that gives each compute unit a few groups, and repays a second launch."""
    count, each = whole.outputs * whole.length, 64
    if isinstance(count, int) and count >= 1 << 18:
        each = min(max(count // (4 * profile.group_size * profile.compute_units), 16), each)
    return each * profile.group_size // _COLUMNS


def _is_narrow(stage: Stage, profile: Profile) -> bool:
    """Whether a work-item for each total would leave the device short of work."""
    return roughly_within(stage.outputs, 4 * profile.group_size * profile.compute_units)


def _shares_columns(stage: Stage, profile: Profile) -> bool:
    """Tiny sums stay free of barriers, so that they can share a launch with their neighbours."""
    if profile.is_plain or roughly_within(stage.length, 32) or not _is_narrow(stage, profile):
        return False
    return not roughly_within(stage.outputs * stage.length, 32 * profile.group_size)


def _unrolling(work: Reduction) -> int | None:
    """A GPU waits for each iteration's loads, unless the loop is unrolled."""
    return 4 if effort((), *work.operands) <= 24 else None


def _alone(stage: Stage, title: str, profile: Profile) -> Section:
    """A work-item for each total. Neighbours read neighbouring elements."""
    kernel, work = Builder(unsigned=True), stage.work
    kernel.decode(work.axes, kernel.item(stage.outputs))
    totals, count = new_totals(kernel, work), len(work.reduced)
    with stage.loops(kernel, count, _unrolling(work) if count == 1 else None):
        accumulate(Emitter(kernel, stage.renamed), work, totals)
    Emitter(kernel, stage.renamed).run(work.stores, *totals)
    return kernel.finish(title, stage.outputs, stage.effort)


def _by_rows(stage: Stage, title: str, profile: Profile) -> Section:
    if profile.is_plain or roughly_within(stage.length, 32):
        return _alone(stage, title, profile)
    group = profile.group_size
    lanes = min(32, group) if roughly_within(stage.length, 512) else group
    return _together(stage, lanes, 1, title, profile)


def _by_shared_columns(stage: Stage, title: str, profile: Profile) -> Section:
    return _together(stage, max(profile.group_size // _COLUMNS, 1), _COLUMNS, title, profile)


class Team(NamedTuple):
    """The work-items that share a total."""

    size: int
    lane: Value  # this work-item's number among them
    slot: Value  # and in its group
    apart: int = 1  # slots from one to the next; those between have the neighbouring totals


def _together(stage: Stage, lanes: int, apart: int, title: str, profile: Profile) -> Section:
    """A team strides along each total's elements, then combines its totals in local memory."""
    kernel, work, group = Builder(unsigned=True), stage.work, profile.group_size
    items = ceil_div(stage.outputs, group // lanes) * group
    item, type_ = kernel.item(items), register_type(stage.dtype)
    arrays = [kernel.array("partials", type_, group, "local") for _ in work.operands]
    slot, lane = kernel.slot(), kernel.define(Axis("lane", lanes), item // apart % lanes)
    # Surplus work-items repeat the last total, because all must reach the barriers.
    wanted = item // (apart * lanes) * apart + item % apart
    row = kernel.define(Axis("row", stage.outputs), least(wanted, stage.outputs - 1))
    kernel.decode(work.axes, row)
    totals = new_totals(kernel, work)
    rest = product(axis.extent for axis in work.reduced[1:])
    flat, (start, stop) = Axis("flat", work.reduced[0].extent * rest), stage.bounds
    with kernel.loop(flat, start * rest + lane, stop * rest, lanes, _unrolling(work)) as position:
        kernel.decode(work.reduced, position)
        accumulate(Emitter(kernel, stage.renamed), work, totals)
    join(kernel, work, totals, arrays, Team(lanes, index(lane), slot, apart), profile)
    with kernel.when(all_of(index(lane).equals(0), index(wanted).equals(row))):
        Emitter(kernel, stage.renamed).run(work.stores, *totals)
    return kernel.finish(title, items, stage.effort, group)


def join(
    kernel: Builder,
    work: Reduction,
    totals: Sequence[Variable],
    arrays: Sequence[Pointer],
    team: Team,
    profile: Profile,
) -> None:
    """Leaves a team's totals in its lane 0. Each local array has a place for each slot."""
    pairs = list(zip(arrays, totals, strict=True))
    if not profile.subgroups:
        _join_in_a_tree(kernel, work, pairs, team)
        return
    together = min(max(profile.wave // team.apart, 1), team.size)  # those of a team in one wave
    if together > 1:
        wave = Wave(kernel, profile.wave)
        with kernel.count("step", INT, 0, together.bit_length() - 1) as step:
            for total in totals:
                partner = wave.lane ^ (number(team.apart, INT) << step)
                total.set(combined(work, total, wave.shuffle(total, partner)))
    if together < team.size:
        for array, total in pairs:
            array[team.slot] = total
        kernel.barrier()
        with (
            kernel.when(team.lane.equals(0)),
            kernel.count("other", INT, together, team.size, together) as other,
        ):
            for array, total in pairs:
                total.set(combined(work, total, array[team.slot + other * team.apart]))


def _join_in_a_tree(
    kernel: Builder, work: Reduction, pairs: Sequence[tuple[Pointer, Variable]], team: Team
) -> None:
    for array, total in pairs:
        array[team.slot] = total
    reach = kernel.variable("reach", INT, team.size // 2)
    with kernel.while_(reach > 0):
        kernel.barrier()
        for array, total in pairs:
            with kernel.when(team.lane < reach):
                total.set(combined(work, total, array[team.slot + reach * team.apart]))
                array[team.slot] = total
        reach //= 2
