"""Column sums on a GPU. A work-group is a grid, in which each work-item keeps to its columns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from anygpu.ir.dtypes import FLOAT32
from anygpu.ir.symbolic.sizes import Axis, Size, ceil_div, hint, least
from anygpu.kernels.language import FLOAT, Builder, Pointer, Value, all_of, functions, index
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.gpu.packed import WIDTH, Packed, packs
from anygpu.kernels.schedules.shared.columns import Pass, RunningSums, as_float
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.section import Section
from anygpu.kernels.work import PartialSums, Store, Total

_MOST_ROWS = 32  # for each work-item
_JOINED_COLUMNS = 8  # the least that memory delivers; few, so that there are more work-groups
_LIGHT = 64  # instructions; with more, vectors would take too many registers


def most_parts(profile: Profile) -> int:
    """That one launch joins."""
    return 128 * profile.group_size // _JOINED_COLUMNS


@dataclass(frozen=True)
class Grid:
    """The first `down * across` work-items of a group, each with `width` columns from `left` on.

    `scratch` is local memory for `down` rows. There are no more columns than work-items.
    """

    kernel: Builder
    slot: Size
    down: int
    across: int
    width: int
    left: Size
    scratch: Pointer

    @property
    def columns(self) -> int:
        return self.across * self.width

    @property
    def y(self) -> Size:
        return self.slot // self.across

    @property
    def x(self) -> Size:
        """The first of its columns, counted from `left`."""
        return self.slot % self.across * self.width

    def _total(self, value: Value) -> Value:
        """Each of the first work-items gets the sum down one column."""
        kernel, scratch = self.kernel, self.scratch
        with kernel.when(index(self.slot) < self.down * self.across):
            scratch.store(self.slot * self.width, value.reinterpret(scratch.element))
        kernel.barrier()
        total = kernel.variable("column_total", FLOAT, 0)
        with (
            kernel.when(index(self.slot) < self.columns),
            kernel.loop(Axis("member", self.down), 0, self.down, unroll=4) as member,
        ):
            total += scratch[member * self.columns + self.slot].reinterpret(FLOAT)
        kernel.barrier()
        return total

    def _broadcast(self, value: Value) -> Value:
        """From the work-items that have the totals, to all that have the columns."""
        kernel, scratch = self.kernel, self.scratch
        with kernel.when(index(self.slot) < self.columns):
            scratch[self.slot] = value.reinterpret(scratch.element)
        kernel.barrier()
        own = kernel.let(scratch.load(self.x, self.width).reinterpret(FLOAT), "centres")
        kernel.barrier()
        return own

    def join(self, sums: RunningSums, count: Value) -> tuple[list[Value], list[list[Value]]]:
        """The terms' totals; and each spread's mean, with the sums of deviations from that."""
        terms, spreads = list(map(self._total, sums.terms)), []
        for moments in sums.moments:
            centre = self.kernel.let(terms[moments.term] / count, "centre")
            about = moments.about(self.kernel, self._broadcast(centre), sums.count)
            spreads.append([centre, *map(self._total, about)])
        return terms, spreads

    def keep(
        self, sums: RunningSums, partials: PartialSums, part: Size, rows: Size | None = None
    ) -> None:
        """Stores the group's sums. `rows` is how many numbers they cover, if that is known."""
        kernel = self.kernel
        if rows is None and sums.moments:
            count = self._total(sums.count.splat(self.width))
        else:
            count = as_float(rows if rows is not None else 0)
        fields, spreads = self.join(sums, count)
        column = Axis("summed", partials.columns)

        def store() -> None:
            for centre, deviations, squares in spreads:
                mean = kernel.let(deviations / count, "shift")
                about_mean = [
                    kernel.let(squares - deviations * mean),
                    functions.constant(0, FLOAT32),
                ]
                fields.extend([centre, mean, functions.apply("maximum", about_mean, FLOAT32)])
            offsets = enumerate(partials.offsets(part, column.expr()))
            stores = [Store(partials.values, at, Total(FLOAT32, index=k)) for k, at in offsets]
            Emitter(kernel).run(stores, *fields)
            if spreads:
                with kernel.when(index(column.expr()).equals(0)):
                    Emitter(kernel).run([Store(partials.counts, part, Total(FLOAT32))], count)

        self.with_totals(column, store)

    def with_totals(self, column: Axis, action: Callable[[], None]) -> None:
        at = self.left + self.slot
        with self.kernel.when(all_of(index(self.slot) < self.columns, index(at) < column.extent)):
            self.kernel.define(column, at)
            action()


def _shape(work: Pass, profile: Profile) -> tuple[int, int]:
    """The work-items across a group, and the columns of each."""
    sums, columns = work.sums, hint(work.column.extent)
    if work.joined:
        return _JOINED_COLUMNS, 1
    is_packed = work.each <= _LIGHT and packs(
        work.column, sums.work.stores, *sums.elements, renamed=work.renamed
    )
    width = WIDTH if is_packed else 1
    widths = (x for x in (32, 16, 8, 4, 2) if x * width <= min(profile.group_size, 64))
    wide_enough = [x for x in widths if x * width >= 8]
    return min(wide_enough, key=lambda x: ceil_div(columns, x * width) * (x * width + 2)), width


def schedule(work: Pass, title: str, profile: Profile) -> Section:
    kernel, group, column, rows = Builder(unsigned=True), profile.group_size, work.column, work.rows
    across, width = _shape(work, profile)
    down, strip = group // across, Axis("strip", ceil_div(column.extent, across * width))
    length: Size = rows
    if not work.joined:  # parts are as long as still gives each compute unit a few groups
        each = hint(rows * strip.extent) // (8 * down * profile.compute_units)
        length = down * min(max(each, 4), _MOST_ROWS) // min(len(work.sums.samples), 4)
    part = Axis("part", 1 if work.joined else ceil_div(rows, length))
    items = part.extent * strip.extent * group
    scratch = kernel.array("partials", FLOAT, group * width, "local")
    slot = kernel.slot().as_axis(group).expr()
    kernel.decode([part, strip], kernel.item(items) // group)
    grid = Grid(kernel, slot, down, across, width, strip.expr() * across * width, scratch)
    sums = RunningSums(kernel, work.sums.samples[0], width)
    start, first = 0 if work.joined else part.expr() * length, grid.left + grid.x
    stop, unroll = least(start + length, rows), 4 if work.each * width <= _LIGHT else 1
    with (
        kernel.when(index(first) < column.extent),
        kernel.loop(Axis("row", rows), start + grid.y, stop, down, unroll) as row,
    ):
        kernel.decode(work.axes, row)
        if width == 1:
            kernel.define(column, first)
            emitter = Emitter(kernel, work.renamed)
        else:
            emitter = Packed(kernel, column, first // width, work.renamed)
        work.run(emitter)
        for sample in work.sums.samples:
            sums.add(emitter, sample)

    if joined := work.joined:
        terms, spreads = grid.join(sums, as_float(joined.rows))
        totals = [*terms, *(x for _, *about in spreads for x in about)]
        grid.with_totals(column, lambda: Emitter(kernel).run(joined.stores, *totals))
        return kernel.finish(title, items, work.effort, group)
    sample, *more = work.sums.samples
    partials = PartialSums.of(sample, part.extent, column.extent)
    grid.keep(sums, partials, part.expr(), None if more or sample.count else stop - start)
    return replace(kernel.finish(title, items, work.effort, group), partials=partials)
