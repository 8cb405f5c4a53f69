"""The map family on a GPU: a work-item for each position, or for each pack of them."""

from __future__ import annotations

from anygpu.ir.symbolic.sizes import product
from anygpu.kernels.language import Builder
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.gpu import transposition
from anygpu.kernels.schedules.gpu.packed import best_width, emitter_at, pack_count
from anygpu.kernels.section import Section
from anygpu.kernels.work import Map, merge_axes, offsets_of


def schedule(work: Map, title: str, profile: Profile) -> list[Section]:
    offsets = offsets_of(work.stores)
    axes, renamed = merge_axes(work.axes, offsets)
    if section := transposition.schedule(work, axes, renamed, title, profile):
        return [section]
    count, width = product(axis.extent for axis in axes), 1
    if axes:
        width = best_width(axes[-1], count, work.stores, renamed=renamed, profile=profile)
    kernel, items = Builder(unsigned=True), pack_count(axes, width)
    emitter_at(kernel, axes, kernel.item(items), renamed, width).run(work.stores)
    return [kernel.finish(title, items, count * len(offsets))]
