"""The map family on a CPU: a work-item sweeps a band of rows, or a piece of a long one."""

from __future__ import annotations

from anygpu.ir.symbolic.sizes import Axis, ceil_div, greatest, least, product
from anygpu.kernels.language import Builder
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.cpu.vectors import sweep, vector_width
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.section import Section
from anygpu.kernels.work import Map, merge_axes, offsets_of

_TASK = 16384  # elements for one work-item: enough to hide the cost of handing it to a thread


def schedule(work: Map, title: str, profile: Profile) -> list[Section]:
    offsets = offsets_of(work.stores)
    axes, renamed = merge_axes(work.axes, offsets)
    kernel, total = Builder(), product(axis.extent for axis in axes) * len(offsets)
    if not axes:
        Emitter(kernel, renamed).run(work.stores)
        return [kernel.finish(title, 1, total)]

    *outer, inner = axes
    rows = product(axis.extent for axis in outer)
    rows_per_item = greatest(_TASK // (inner.extent * len(work.stores)), 1)
    band = Axis("band", ceil_div(rows, rows_per_item))
    piece = Axis("piece", ceil_div(inner.extent, _TASK))
    items = piece.extent * (band.extent if outer else 1)
    kernel.decode([band, piece] if outer else [piece], kernel.item(items))
    start, first = piece.expr() * _TASK, band.expr() * rows_per_item if outer else 0
    bounds = (start, least(start + _TASK, inner.extent))
    with kernel.loop(Axis("row", rows), first, least(first + rows_per_item, rows)) as row:
        kernel.decode(outer, row)
        for emitter in sweep(kernel, renamed, inner, bounds, vector_width(profile, inner.extent)):
            emitter.run(work.stores)
    return [kernel.finish(title, items, total)]
