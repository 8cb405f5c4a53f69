"""Column sums on a CPU. A task reads whole rows, and its sums stay in the first-level cache."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from anygpu.ir.dtypes import FLOAT32
from anygpu.ir.symbolic.sizes import Axis, Size, ceil_div, hint, least
from anygpu.kernels.language import FLOAT, Builder, functions, index
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.cpu.vectors import sweep, vector_width
from anygpu.kernels.schedules.shared.columns import Pass, RunningSums, as_float
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.section import Section
from anygpu.kernels.work import PartialSums, Sample

MOST_PARTS = 512  # that one launch joins
_COLUMNS, _JOINED_COLUMNS = 1024, 128  # of one task
_TASK = 1 << 16  # elements


class Part:
    """One part's sums, in their place among the partial sums, for the columns within `bounds`."""

    def __init__(
        self,
        kernel: Builder,
        partials: PartialSums,
        part: Size,
        column: Axis,
        bounds: tuple[Size, Size],
        width: int,
    ) -> None:
        self._kernel, self._partials, self._part = kernel, partials, part
        self._left, self._values = bounds[0], kernel.buffer(partials.values, written=True)
        self._offsets = partials.offsets(part, column.expr())
        self.count = kernel.variable("rows_summed", FLOAT, 0)
        self._following = kernel.variable("rows_to_be", FLOAT, 0)
        for emitter in sweep(kernel, {}, column, bounds, width):
            for at in self._offsets:
                self._values.store(at, functions.constant(0, FLOAT32).splat(emitter.width))

    def load(self, sample: Sample, width: int) -> RunningSums:
        sums = RunningSums(self._kernel, sample, width)
        sums.count.set(self.count)
        for field, at in zip(sums.fields, self._offsets, strict=True):
            field.set(self._values.load(at, width))
        return sums

    @contextmanager
    def row(self) -> Iterator[None]:
        yield
        self.count.set(self._following)

    def add(self, emitter: Emitter, samples: Sequence[Sample]) -> None:
        """Within a row, for the emitter's columns."""
        sums = self.load(samples[0], emitter.width)
        for sample in samples:
            sums.add(emitter, sample)
        for field, at in zip(sums.fields, self._offsets, strict=True):
            self._values.store(at, field)
        self._following.set(sums.count)

    def keep_count(self) -> None:
        if self._partials.spreads:
            with self._kernel.when(index(self._left).equals(0)):
                self._kernel.buffer(self._partials.counts, written=True)[self._part] = self.count


def schedule(work: Pass, title: str, profile: Profile) -> Section:
    kernel, column, rows, samples = Builder(), work.column, work.rows, work.sums.samples
    span, width = _JOINED_COLUMNS if work.joined else _COLUMNS, vector_width(profile, column.extent)
    length = min(max(_TASK // hint(column.extent), 64), 512) // len(samples)
    part = Axis("part", 1 if work.joined else ceil_div(rows, length))
    piece = Axis("piece", ceil_div(column.extent, span))
    items = part.extent * piece.extent
    kernel.decode([part, piece], kernel.item(items))
    bounds = (left := piece.expr() * span, least(left + span, column.extent))
    partials = PartialSums.of(samples[0], part.extent, column.extent)
    own = Part(kernel, partials, part.expr(), column, bounds, width)
    start = 0 if work.joined else part.expr() * length
    stop = rows if work.joined else least(start + length, rows)
    with kernel.loop(Axis("row", rows), start, stop) as row, own.row():
        kernel.decode(work.axes, row)
        for emitter in sweep(kernel, work.renamed, column, bounds, width):
            work.run(emitter)
            own.add(emitter, samples)
    if not work.joined:
        own.keep_count()
        return replace(kernel.finish(title, items, work.effort), partials=partials)

    count = kernel.let(as_float(work.joined.rows), "all_rows")
    for emitter in sweep(kernel, {}, column, bounds, width):
        sums = own.load(samples[0], emitter.width)
        centres = (kernel.let(sums.terms[x.term] / count.splat(sums.width)) for x in sums.moments)
        pairs = zip(sums.moments, centres, strict=True)
        about = [x for moments, centre in pairs for x in moments.about(kernel, centre, count)]
        emitter.run(work.joined.stores, *sums.terms, *about)
    return kernel.finish(title, items, work.effort)
