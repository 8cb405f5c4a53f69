"""The map family: each position is computed and stored on its own."""

from __future__ import annotations

from dataclasses import replace

from anygpu.ir.dtypes import HALVES
from anygpu.ir.sizes import Axis, ceil_div, greatest, least, product
from anygpu.kernels.language.code import Code
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.gpu import transposition
from anygpu.kernels.schedules.gpu.packed import WIDTH, Packed, packs
from anygpu.kernels.schedules.shared.emit import Emitter, sweep, vector_width
from anygpu.kernels.section import Section
from anygpu.kernels.work import Map, effort, elements_of, merge_axes, offsets_of

_CPU_TASK = 16384  # elements for one work-item: enough to hide the cost of handing it to a thread


def schedule(work: Map, title: str, profile: Profile, widest: int = 0) -> list[Section]:
    axes, renamed = merge_axes(work.axes, offsets_of(work.stores))
    count = product(axis.extent for axis in axes)
    code, total = Code(unsigned=profile.is_gpu), count * effort(work.stores)
    is_packed = profile.is_gpu and profile.fp16 and axes and _moves_halves(work)
    if is_packed and packs(axes[-1], work.stores, renamed=renamed):
        pack = Axis("pack", axes[-1].extent // WIDTH)
        code.decode([*axes[:-1], pack], Axis("item", count // WIDTH).expr())
        Packed(code, axes[-1], pack.expr(), renamed).run(work.stores)
        return [code.finish(title, count // WIDTH, total)]
    if profile.is_gpu and (step := transposition.schedule(work, axes, renamed, title, profile)):
        return [step]
    if profile.is_gpu or not axes:
        code.decode(axes, Axis("item", count).expr())
        Emitter(code, renamed).run(work.stores)
        return [code.finish(title, count, total)]

    *outer, inner = axes
    rows = product(axis.extent for axis in outer)
    rows_per_item = greatest(_CPU_TASK // (inner.extent * len(work.stores)), 1)
    band, piece = (
        Axis("band", ceil_div(rows, rows_per_item)),
        Axis("piece", ceil_div(inner.extent, _CPU_TASK)),
    )
    items = piece.extent * (band.extent if outer else 1)
    code.decode([band, piece] if outer else [piece], Axis("item", items).expr())
    start = piece.expr() * _CPU_TASK
    bounds, width = (
        (start, least(start + _CPU_TASK, inner.extent)),
        vector_width(replace(profile, simd_width=widest or profile.simd_width), inner.extent),
    )
    first = band.expr() * rows_per_item if outer else 0
    with code.loop(Axis("row", rows), first, least(first + rows_per_item, rows)) as row:
        code.decode(outer, row)
        sweep(code, renamed, inner, bounds, width, lambda emitter: emitter.run(work.stores))
    return [code.finish(title, items, total)]


def _moves_halves(work: Map) -> bool:
    elements = elements_of(store.element for store in work.stores)
    types = [x.dtype for x in elements if x.kind == "load"] + [x.buffer.dtype for x in work.stores]
    return any(dtype in HALVES for dtype in types)
