"""The rows family on a GPU: a team of work-items strides along each row, held in local memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from anygpu.ir.dtypes import DType
from anygpu.ir.symbolic.sizes import Axis, ceil_div, hint, least, product
from anygpu.kernels.language import INT, Builder, Pointer, all_of, index, register_type
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.gpu.reduce import Team, join
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.schedules.shared.rows import Rows, RowsBuilder, merged, stage_of
from anygpu.kernels.schedules.shared.totals import accumulate, new_totals
from anygpu.kernels.section import Section
from anygpu.kernels.work import Reduction

_HELD_BYTES = 12 << 10  # more would leave room for few work-groups on a compute unit
_EACH_LANE = 4  # elements of a row, until the row has a whole work-group


def schedule(work: Rows, title: str, profile: Profile) -> list[Section]:
    group = profile.group_size
    lanes = min(1 << ((hint(work.longest) - 1) // _EACH_LANE).bit_length(), group)
    items = ceil_div(work.count * lanes, group) * group
    kernel = RowsBuilder(work, group // lanes, "local", min(_HELD_BYTES, profile.local_bytes // 2))
    partials = _arrays_for_totals(kernel, work, group)
    item, slot = kernel.item(items), kernel.slot()
    kernel.define(kernel.own, slot // lanes, INT)
    lane = kernel.define(Axis("lane", lanes), slot.as_axis(group).expr() % lanes)
    # Work-items past the last row only meet the barriers.
    is_real = kernel.let(index(item) // lanes < work.count, "is_real")
    row = kernel.define(Axis("row", work.count), least(item // lanes, work.count - 1))
    kernel.decode(work.axes, row)

    @contextmanager
    def strided(along: Sequence[Axis]) -> Iterator[None]:
        places = Axis("place", product(axis.extent for axis in along))
        with kernel.when(is_real), kernel.loop(places, lane, places.extent, lanes) as place:
            kernel.decode(along, place)
            yield

    for number, phase in enumerate(work.phases):
        if number:
            kernel.barrier(orders_global_memory=True)
        if isinstance(phase, Reduction):
            stage = stage_of(phase)
            with kernel.scope():
                totals = new_totals(kernel, phase)
                with strided(stage.work.reduced):
                    accumulate(Emitter(kernel, stage.renamed), phase, totals)
                arrays = partials[stage.dtype][: len(totals)]
                join(kernel, phase, totals, arrays, Team(lanes, index(lane), slot), profile)
                with kernel.when(all_of(is_real, index(lane).equals(0))):
                    Emitter(kernel, stage.renamed).run(phase.stores, *totals)
        else:
            along, renamed = merged(phase)
            with strided(along):
                Emitter(kernel, renamed).run(phase.stores)
    return [kernel.finish(title, items, work.effort, group)]


def _arrays_for_totals(kernel: Builder, work: Rows, group: int) -> dict[DType, list[Pointer]]:
    """Reductions of one type use the same ones."""
    found: dict[DType, list[Pointer]] = {}
    for phase in work.phases:
        if isinstance(phase, Reduction):
            dtype = phase.operand.dtype
            arrays = found.setdefault(dtype, [])
            while len(arrays) < len(phase.operands):
                arrays.append(kernel.array("partials", register_type(dtype), group, "local"))
    return found
