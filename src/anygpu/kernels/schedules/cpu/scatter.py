"""The scatter family on a CPU: a thread owns part of the table, and takes its updates in order."""

from __future__ import annotations

from anygpu.ir.build import REPLACERS
from anygpu.ir.symbolic.sizes import Axis, ceil_div, hint, least
from anygpu.kernels.language import INDEX, Builder, all_of, index
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.cpu.vectors import sweep, vector_width
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.section import Section
from anygpu.kernels.work import Apply, Element, Scatter, Store, effort, load

_STRIP = 32  # columns: CPUs fetch cache lines in pairs, which threads should not share
_SPARSE = 8  # rows for each update


def schedule(work: Scatter, title: str, profile: Profile) -> list[Section]:
    """Columns are shared out first, since that is even however the updates crowd into rows. But a
    table is filled faster in whole rows."""
    kernel, dtype, offset = Builder(), work.target.dtype, work.offset
    rows, columns, threads = work.row.extent, work.column.extent, profile.compute_units
    mostly_fills = not work.is_in_place and hint(rows) >= _SPARSE * hint(work.update.extent)
    strip = ceil_div(columns, (1 if mostly_fills else threads) * _STRIP) * _STRIP
    piece = Axis("piece", ceil_div(columns, strip))
    band = Axis("band", least(ceil_div(threads, piece.extent), rows))
    items, height = piece.extent * band.extent, ceil_div(rows, band.extent)
    kernel.decode([band, piece], kernel.item(items))
    left, top = piece.expr() * strip, band.expr() * height
    bottom = kernel.define(Axis("bottom", rows + 1), least(top + height, rows))
    bounds, width = (left, least(left + strip, columns)), vector_width(profile, columns, dtype)

    def store(element: Element) -> None:
        for emitter in sweep(kernel, {}, work.column, bounds, width):
            emitter.run([Store(work.target, offset, element)])

    total = work.update_effort + items * work.update.extent * effort((), work.index)
    if not work.is_in_place:
        total += work.target.count * (effort((), work.first) + 1)
        with kernel.loop(work.row, top, bottom):
            store(work.first)
    combined = Apply(dtype, (load(work.target, offset), work.value), function=work.function)
    with kernel.loop(work.update, 0, work.update.extent):
        row = Emitter(kernel).value(work.index)
        with kernel.when(all_of(row >= index(top), row < bottom)):
            kernel.define(work.row, row.cast(INDEX))
            store(work.value if work.function in REPLACERS else combined)
    return [kernel.finish(title, items, total)]
