"""Which schedule each family of work gets on a device."""

from __future__ import annotations

from dataclasses import replace

from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules import choices, columns, reduce
from anygpu.kernels.schedules.cpu import attention as cpu_attention
from anygpu.kernels.schedules.cpu import map as cpu_map
from anygpu.kernels.schedules.cpu import rows as cpu_rows
from anygpu.kernels.schedules.cpu import scan as cpu_scan
from anygpu.kernels.schedules.cpu import scatter as cpu_scatter
from anygpu.kernels.schedules.cpu import sort as cpu_sort
from anygpu.kernels.schedules.gpu import map as gpu_map
from anygpu.kernels.schedules.gpu import rows as gpu_rows
from anygpu.kernels.schedules.gpu import scan as gpu_scan
from anygpu.kernels.schedules.gpu import scatter as gpu_scatter
from anygpu.kernels.schedules.gpu import sort as gpu_sort
from anygpu.kernels.schedules.gpu.attention import schedule as gpu_attention
from anygpu.kernels.schedules.shared.attention import Pass
from anygpu.kernels.schedules.shared.rows import Rows
from anygpu.kernels.section import Section
from anygpu.kernels.work import (
    ColumnSums,
    Contraction,
    JoinedSums,
    Map,
    Mix,
    Reduction,
    Scan,
    Scatter,
    Sort,
    Work,
)


def schedule(work: Work | Rows | Pass, title: str, profile: Profile) -> list[Section]:
    is_gpu = profile.is_gpu
    if isinstance(work.work if isinstance(work, ColumnSums) else work, Mix) and not is_gpu:
        # The tile's lines lie far apart and evict each other, so a CPU uses each of them whole.
        profile = replace(profile, simd_width=16)
    match work:
        case ColumnSums():
            return [columns.in_parts(work, title, profile)]
        case JoinedSums():
            return columns.join(work, title, profile)
        case Map():
            return (gpu_map.schedule if is_gpu else cpu_map.schedule)(work, title, profile)
        case Reduction():
            return reduce.schedule(work, title, profile)
        case Rows():
            return (gpu_rows.schedule if is_gpu else cpu_rows.schedule)(work, title, profile)
        case Pass():
            return [(gpu_attention if is_gpu else cpu_attention).schedule(work, title, profile)]
        case Contraction():
            return choices.schedule(work, title, profile)
        case Scatter():
            return (gpu_scatter.schedule if is_gpu else cpu_scatter.schedule)(work, title, profile)
        case Scan():
            return (gpu_scan.schedule if is_gpu else cpu_scan.schedule)(work, title, profile)
        case Sort():
            return (gpu_sort.schedule if is_gpu else cpu_sort.schedule)(work, title, profile)
