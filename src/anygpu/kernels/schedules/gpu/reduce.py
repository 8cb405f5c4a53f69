"""One stage of a reduction on a GPU."""

from __future__ import annotations

from anygpu.ir.symbolic.expected import expected, is_general, usual
from anygpu.ir.symbolic.sizes import Axis, Size, ceil_div, hint, least, same
from anygpu.kernels.language import Builder, Variable, all_of, index
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.gpu.packed import best_width, emitter_at, pack_count
from anygpu.kernels.schedules.gpu.teams import Team, join
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.schedules.shared.totals import Method, Stage, accumulate, folded, new_totals
from anygpu.kernels.section import Section
from anygpu.kernels.work import Reduction, effort, heavily_within

_COLUMNS = 16  # totals of one work-group: in float32, a line of the cache


def choose(whole: Stage, by_rows: bool, profile: Profile) -> Method:
    if by_rows:
        return Method(32 * profile.group_size, _by_rows)
    if _shares_columns(whole, profile):
        return Method(_longest_share(whole, profile), _by_shared_columns)
    return Method(32 if _is_narrow(whole, profile) else 512, by_columns)


def _longest_share(whole: Stage, profile: Profile) -> int:
    """Shorter parts where that gives each compute unit a few groups, and repays a second launch."""
    count, each = usual(whole.elements), 64
    if count and count >= 1 << 18:
        each = min(max(count // (4 * profile.group_size * profile.compute_units), 16), each)
    return each * profile.group_size // _COLUMNS


def _is_short(stage: Stage) -> bool:
    return heavily_within(stage.length, 32, stage.elements, False)


def _is_narrow(stage: Stage, profile: Profile) -> bool:
    """Whether a work-item for each total would leave the device short of work."""
    return heavily_within(
        stage.outputs, 4 * profile.group_size * profile.compute_units, stage.elements, True
    )


def _shares_columns(stage: Stage, profile: Profile) -> bool:
    """Tiny sums stay free of barriers, so that they can share a launch with their neighbours."""
    if profile.is_plain or _is_short(stage) or not _is_narrow(stage, profile):
        return False
    return not heavily_within(stage.elements, 32 * profile.group_size, stage.elements, False)


def _unrolling(work: Reduction) -> int | None:
    """A GPU waits for each iteration's loads, unless the loop is unrolled."""
    return 4 if effort((), *work.operands) <= 24 else None


def _width_across(stage: Stage, profile: Profile) -> int:
    """How many neighbouring totals a work-item takes."""
    work, count = stage.work, stage.elements
    if not work.axes:
        return 1
    last, renamed = work.axes[-1], stage.renamed
    return best_width(last, count, work.stores, *work.operands, renamed=renamed, profile=profile)


def _width_along(stage: Stage, profile: Profile) -> int:
    """How many neighbouring elements of one total a work-item takes at once."""
    work, count = stage.work, stage.elements
    if is_general(count):  # the order of its sums must not depend on an alignment
        return 1
    last, renamed = work.reduced[-1], stage.renamed
    width = best_width(last, count, (), *work.operands, renamed=renamed, profile=profile)
    return width if len(work.reduced) > 1 or same(stage.bounds[0] % width, 0) else 1


def _by_rows(stage: Stage, title: str, profile: Profile) -> Section:
    width, group = _width_along(stage, profile), profile.group_size
    if profile.is_plain or _is_short(stage):
        if width == 1:
            return _alone(stage, 1, title)
        kernel, work = Builder(unsigned=True), stage.work
        kernel.decode(work.axes, kernel.item(stage.outputs))
        totals = _strided(Emitter(kernel, stage.renamed), stage, 0, 1, width)
        Emitter(kernel, stage.renamed).run(work.stores, *totals)
        return kernel.finish(title, stage.outputs, stage.effort)
    lanes = min(32, group) if heavily_within(stage.length, 512, stage.elements, True) else group
    if length := usual(stage.length):
        lanes = min(lanes, 1 << ((length - 1) // width).bit_length())
    return _together(stage, lanes, 1, title, profile, along=width)


def by_columns(stage: Stage, title: str, profile: Profile) -> Section:
    has_work_to_spare = expected(stage.outputs) >= 8 * profile.group_size * profile.compute_units
    return _alone(stage, _width_across(stage, profile) if has_work_to_spare else 1, title)


def _by_shared_columns(stage: Stage, title: str, profile: Profile) -> Section:
    group, each = profile.group_size, len(stage.work.operands) * max(stage.dtype.itemsize, 4)
    # Packs spread a total over more work-items, each with places in local memory.
    width = min(_width_across(stage, profile), 4) if hint(stage.length) >= group else 1
    if each * width * group > profile.local_bytes // 2 or is_general(stage.elements):
        width = 1
    apart = _COLUMNS // width
    return _together(stage, max(group // apart, 1), apart, title, profile, across=width)


def _alone(stage: Stage, width: int, title: str) -> Section:
    """A work-item for each total, or each pack of them. Neighbours read neighbouring elements."""
    kernel, work = Builder(unsigned=True), stage.work
    items, count = pack_count(work.axes, width), len(work.reduced)
    emitter = emitter_at(kernel, work.axes, kernel.item(items), stage.renamed, width)
    totals = new_totals(kernel, work, width)
    with stage.loops(kernel, count, _unrolling(work) if count == 1 else None):
        accumulate(emitter.fresh(), work, totals)
    emitter.run(work.stores, *totals)
    return kernel.finish(title, items, stage.effort)


def _strided(emitter: Emitter, stage: Stage, lane: Size, lanes: int, along: int) -> list[Variable]:
    """One lane's part of the emitter's totals. It takes `along` elements of each at once."""
    kernel, work = emitter.kernel, stage.work
    totals = new_totals(kernel, work, along * emitter.width)
    if len(work.reduced) == 1:
        start, stop = (x // along for x in stage.bounds)
    else:
        start, stop = (x * pack_count(work.reduced[1:], along) for x in stage.bounds)
    flat = Axis("flat", pack_count(work.reduced, along))
    with kernel.loop(flat, start + lane, stop, lanes, _unrolling(work)) as position:
        inner = emitter_at(kernel, work.reduced, position, stage.renamed, along)
        accumulate(inner if along > 1 else emitter.fresh(), work, totals)
    return [folded(kernel, work, total) for total in totals] if along > 1 else totals


def _together(
    stage: Stage,
    lanes: int,
    apart: int,
    title: str,
    profile: Profile,
    along: int = 1,
    across: int = 1,
) -> Section:
    """A team strides along the elements of a total, or of a pack of them, then joins its parts."""
    kernel, work, group = Builder(unsigned=True), stage.work, profile.group_size
    outputs = pack_count(work.axes, across)
    items = ceil_div(outputs, group // lanes) * group
    item = kernel.item(items)
    slot, lane = kernel.slot(), kernel.define(Axis("lane", lanes), item // apart % lanes)
    team = Team(profile, lanes, index(lane), slot, apart)
    # Surplus work-items repeat the last total, because all must reach the barriers.
    wanted = item // (apart * lanes) * apart + item % apart
    row = kernel.define(Axis("row", outputs), least(wanted, outputs - 1))
    emitter = emitter_at(kernel, work.axes, row, stage.renamed, across)
    totals = _strided(emitter, stage, lane, lanes, along)
    arrays = [kernel.array("partials", x.type, group, "local") for x in totals if team.needs_arrays]
    join(kernel, work, totals, arrays, team)
    with kernel.when(all_of(index(lane).equals(0), index(wanted).equals(row))):
        emitter.run(work.stores, *totals)
    return kernel.finish(title, items, stage.effort, group)
