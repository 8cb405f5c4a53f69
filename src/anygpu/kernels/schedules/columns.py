"""Column sums that are taken while their terms are computed: batch statistics, and the gradients
of biases and scales. Parts of the rows are summed first, and a small launch joins them."""

from __future__ import annotations

from dataclasses import replace

from anygpu.ir.symbolic.sizes import Axis
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.cpu import columns as cpu
from anygpu.kernels.schedules.gpu import columns as gpu
from anygpu.kernels.schedules.shared.columns import Pass
from anygpu.kernels.section import Section
from anygpu.kernels.work import ColumnSums, JoinedSums, Map, roughly_within


def in_parts(work: ColumnSums, title: str, profile: Profile) -> Section:
    return (gpu.schedule if profile.is_gpu else cpu.schedule)(Pass.of(work), title, profile)


def join(work: JoinedSums, title: str, profile: Profile) -> list[Section]:
    part = Axis("earlier_part", work.partials.parts)
    sample = work.partials.sample(part.expr(), work.column.expr())
    sums = ColumnSums(Map((part, work.column), ()), (sample,))
    if roughly_within(part.extent, gpu.most_parts(profile) if profile.is_gpu else cpu.MOST_PARTS):
        write = gpu.schedule if profile.is_gpu else cpu.schedule
        return [write(Pass.of(sums, work), title, profile)]
    first = in_parts(sums, f"{title}_part", profile)
    assert first.partials
    fewer = join(replace(work, partials=first.partials), title, profile)
    return [replace(first, partials=None), *fewer]
