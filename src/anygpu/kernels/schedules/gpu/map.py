"""The map family on a GPU: a work-item for each position, or for four where 16-bit floats move."""

from __future__ import annotations

from anygpu.ir.dtypes import HALVES
from anygpu.ir.symbolic.sizes import Axis, product
from anygpu.kernels.language import Builder
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.gpu import transposition
from anygpu.kernels.schedules.gpu.packed import WIDTH, Packed, packs
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.section import Section
from anygpu.kernels.work import Map, elements_of, merge_axes, offsets_of


def schedule(work: Map, title: str, profile: Profile) -> list[Section]:
    offsets = offsets_of(work.stores)
    axes, renamed = merge_axes(work.axes, offsets)
    count = product(axis.extent for axis in axes)
    kernel, total = Builder(unsigned=True), count * len(offsets)
    is_packed = profile.fp16 and axes and _moves_halves(work)
    if is_packed and packs(axes[-1], work.stores, renamed=renamed):
        pack = Axis("pack", axes[-1].extent // WIDTH)
        kernel.decode([*axes[:-1], pack], kernel.item(count // WIDTH))
        Packed(kernel, axes[-1], pack.expr(), renamed).run(work.stores)
        return [kernel.finish(title, count // WIDTH, total)]
    if section := transposition.schedule(work, axes, renamed, title, profile):
        return [section]
    kernel.decode(axes, kernel.item(count))
    Emitter(kernel, renamed).run(work.stores)
    return [kernel.finish(title, count, total)]


def _moves_halves(work: Map) -> bool:
    elements = elements_of(store.element for store in work.stores)
    types = [x.dtype for x in elements if x.kind == "load"] + [x.buffer.dtype for x in work.stores]
    return any(dtype in HALVES for dtype in types)
