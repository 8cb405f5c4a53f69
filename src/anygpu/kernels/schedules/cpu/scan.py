"""The scan family on a CPU, which walks each line in order."""

from __future__ import annotations

from anygpu.ir.symbolic.sizes import Axis, ceil_div, least, product, substitute
from anygpu.kernels.language import Builder
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.cpu.bands import each_row
from anygpu.kernels.schedules.cpu.vectors import sweep, vector_width
from anygpu.kernels.schedules.shared.scan import (
    combined,
    effort_of,
    lines_of,
    neutral_variable,
    stores_to,
    walk,
)
from anygpu.kernels.section import Section
from anygpu.kernels.work import Scan, load, merge_axes, offsets_of

_TASK = 32768  # elements for one work-item
_COLUMNS = 512


def schedule(work: Scan, title: str, profile: Profile) -> list[Section]:
    return [_by_columns(work, title, profile) if work.inner else _by_rows(work, title)]


def _by_rows(work: Scan, title: str) -> Section:
    kernel = Builder()
    with each_row(kernel, work.outer, lines_of(work), _TASK // work.along.extent) as items:
        total = neutral_variable(kernel, work, "total")
        walk(kernel, work, total, (0, work.along.extent), stores=True)
    return kernel.finish(title, items, effort_of(work, 4))


def _by_columns(work: Scan, title: str, profile: Profile) -> Section:
    """A work-item takes a strip of columns, and combines each row with the one that it wrote."""
    kernel, stores = Builder(), stores_to(work, work.target, work.along)
    (*middle, inner), renamed = merge_axes(work.inner, offsets_of(stores, work.operand))
    piece = Axis("piece", ceil_div(inner.extent, _COLUMNS))
    spread = [*work.outer, *middle, piece]
    items = product(axis.extent for axis in spread)
    kernel.decode(spread, kernel.item(items))
    start = piece.expr() * _COLUMNS
    bounds = (start, least(start + _COLUMNS, inner.extent))
    width = vector_width(profile, inner.extent, work.target.dtype)
    before = load(work.target, substitute(stores[0].offset, {work.along: work.along.expr() - 1}))
    for emitter in sweep(kernel, {**renamed, work.along: 0}, inner, bounds, width):
        emitter.run(stores, emitter.value(work.operand))
    with kernel.loop(work.along, 1, work.along.extent):
        for emitter in sweep(kernel, renamed, inner, bounds, width):
            total = combined(kernel, work, emitter.value(before), emitter.value(work.operand))
            emitter.run(stores, kernel.let(total))
    return kernel.finish(title, items, effort_of(work, 2))
