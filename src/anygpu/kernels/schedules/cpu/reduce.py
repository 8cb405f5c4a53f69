"""One stage of a reduction on a CPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from anygpu.ir.symbolic.sizes import Axis, ceil_div, least, product
from anygpu.kernels.language import Builder, Value, functions, memory_type
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.cpu.bands import each_row
from anygpu.kernels.schedules.cpu.vectors import sweep, vector_width
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.schedules.shared.totals import (
    Method,
    Stage,
    accumulate,
    combined,
    folded,
    neutral_of,
    new_totals,
)
from anygpu.kernels.section import Section

_TASK = 32768  # elements for one work-item
_COLUMNS = 512  # sums that one work-item keeps in its first-level cache


def choose(whole: Stage, by_rows: bool, profile: Profile) -> Method:
    return Method(_TASK, _by_rows) if by_rows else Method(512, _by_columns)


def _by_rows(stage: Stage, title: str, profile: Profile) -> Section:
    kernel = Builder()
    with each_row(kernel, stage.work.axes, stage.outputs, _TASK // stage.length) as items:
        reduce_row(kernel, stage, profile)
    return kernel.finish(title, items, stage.effort)


def reduce_row(kernel: Builder, stage: Stage, profile: Profile) -> None:
    """Vectors run along the innermost reduced axis, and are folded at the row's end."""
    work, inner = stage.work, stage.work.reduced[-1]
    width = vector_width(profile, inner.extent, stage.dtype)
    totals, vectors = new_totals(kernel, work), new_totals(kernel, work, width)
    with stage.loops(kernel, len(work.reduced) - 1):
        bounds = stage.bounds if len(work.reduced) == 1 else (0, inner.extent)
        for emitter in sweep(kernel, stage.renamed, inner, bounds, width):
            accumulate(emitter, work, vectors if emitter.width > 1 else totals)
    for total, vector in zip(totals, vectors, strict=True):
        total.set(combined(work, total, folded(kernel, work, vector)))
    Emitter(kernel, stage.renamed).run(work.stores, *totals)


def _by_columns(stage: Stage, title: str, profile: Profile) -> Section:
    """A work-item adds whole rows to a strip of totals, so memory is read in order."""
    kernel, work, dtype = Builder(), stage.work, stage.dtype
    *outer, inner = work.axes
    piece = Axis("piece", ceil_div(inner.extent, _COLUMNS))
    items = product(axis.extent for axis in (*outer, piece))
    kernel.decode([*outer, piece], kernel.item(items))
    start = piece.expr() * _COLUMNS
    bounds, column = (start, least(start + _COLUMNS, inner.extent)), inner.expr() - start
    held = min(inner.extent, _COLUMNS) if isinstance(inner.extent, int) else _COLUMNS
    arrays = [kernel.array("totals", memory_type(dtype), held) for _ in work.operands]
    width = vector_width(profile, inner.extent, dtype)

    def across_the_strip() -> Iterator[Emitter]:
        return sweep(kernel, stage.renamed, inner, bounds, width)

    def current(width: int) -> list[Value]:
        return [kernel.let(functions.from_memory(x.load(column, width), dtype)) for x in arrays]

    def keep(totals: Sequence[Value]) -> None:
        for array, total in zip(arrays, totals, strict=True):
            array.store(column, functions.to_memory(total, dtype))

    for emitter in across_the_strip():
        keep([neutral_of(work, emitter.width)] * len(arrays))
    with stage.loops(kernel, len(work.reduced)):
        for emitter in across_the_strip():
            pairs = zip(current(emitter.width), map(emitter.value, work.operands), strict=True)
            keep([combined(work, total, value) for total, value in pairs])
    for emitter in across_the_strip():
        emitter.run(work.stores, *current(emitter.width))
    return kernel.finish(title, items, stage.effort)
