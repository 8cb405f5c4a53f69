"""The rows family on a CPU: a work-item takes a row through all phases while it is in the cache."""

from __future__ import annotations

from anygpu.kernels.language import Builder
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.cpu.bands import each_row
from anygpu.kernels.schedules.cpu.reduce import reduce_row
from anygpu.kernels.schedules.cpu.vectors import sweep, vector_width
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.schedules.shared.rows import Rows, RowsBuilder, merged, stage_of
from anygpu.kernels.section import Section
from anygpu.kernels.work import Map, Reduction

_TASK = 16384  # elements for one work-item
_HELD_BYTES = 64 << 10


def schedule(work: Rows, title: str, profile: Profile) -> list[Section]:
    kernel = RowsBuilder(work, 1, "private", _HELD_BYTES)
    with each_row(kernel, work.axes, work.count, _TASK // work.longest) as items:
        for phase in work.phases:
            with kernel.scope():
                if isinstance(phase, Reduction):
                    reduce_row(kernel, stage_of(phase), profile)
                else:
                    _map_row(kernel, phase, profile)
    return [kernel.finish(title, items, work.effort)]


def _map_row(kernel: Builder, phase: Map, profile: Profile) -> None:
    along, renamed = merged(phase)
    if not along:
        Emitter(kernel, renamed).run(phase.stores)
        return
    *outer, inner = along
    width = vector_width(profile, inner.extent)
    with kernel.loops(outer):
        for emitter in sweep(kernel, renamed, inner, (0, inner.extent), width):
            emitter.run(phase.stores)
