"""Leaving a masked loop's padding out of the products whose rows are its iterations' rows.

A work-group can skip only a whole tile, and masked rows lie anywhere. So a launch first lists
the wanted rows before the others, and tiles take their rows from that list. No sum changes.
"""

from __future__ import annotations

from dataclasses import dataclass

from anygpu.ir.dtypes import INT64
from anygpu.ir.symbolic.sizes import Axis, Size, ceil_div, least
from anygpu.kernels.language import INDEX, Builder, Value, index, select
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.gpu.tilings import inner_axis
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.section import Section
from anygpu.kernels.work import Buffer, Contraction, Element


@dataclass(frozen=True)
class RowOrder:
    m: Axis
    is_wanted: Element
    rows: Buffer  # all of them in that order, then the number of wanted ones

    @staticmethod
    def of(work: Contraction) -> RowOrder | None:
        """None where column sums, or vectors along m, depend on the rows' own order."""
        if not work.is_wanted or work.sample or inner_axis(work.a, work.m, work.k) is not work.k:
            return None
        return RowOrder(work.m, work.is_wanted, Buffer(INT64, work.m.extent + 1))

    def section(self, profile: Profile) -> Section:
        """One work-group. Each work-item counts a run of rows, and then lists them: the wanted
        ones from the front, and the others from the back."""
        kernel, group, count = Builder(), profile.group_size, self.m.extent
        counts, slot = kernel.array("counts", INDEX, group, "local"), kernel.slot().as_axis(group)
        start, end = (least((slot.expr() + k) * ceil_div(count, group), count) for k in (0, 1))
        own, before = (kernel.variable(name, INDEX, 0) for name in ("own", "before"))
        with kernel.loop(self.m, start, end), kernel.when(Emitter(kernel).value(self.is_wanted)):
            own += 1
        counts[slot.expr()] = own
        kernel.barrier()
        with kernel.loop(Axis("earlier", group), 0, slot.expr()) as earlier:
            before += counts[earlier]
        rows = kernel.buffer(self.rows, written=True)
        with kernel.loop(self.m, start, end) as row:
            is_wanted = Emitter(kernel).value(self.is_wanted)
            place = select(is_wanted, before, before + index(count - 1 - row))
            rows[place] = index(row).cast(rows.element)
            with kernel.when(is_wanted):
                before += 1
        with kernel.when(index(slot.expr()).equals(group - 1)):
            rows[count] = before.cast(rows.element)
        kernel.barrier()  # without it, PoCL 3.1 loses that store when sections share a kernel
        return kernel.finish("order_rows", group, 8 * count + group * group, group)

    def row(self, kernel: Builder, place: Size) -> Value:
        return kernel.buffer(self.rows)[place].cast(INDEX)

    def is_skipped(self, kernel: Builder, top: Size) -> Size:
        """1 for a tile whose first row is not wanted, and otherwise 0."""
        is_wanted = index(top) < self.row(kernel, self.m.extent)
        return kernel.define(Axis("is_skipped", 2), select(is_wanted, index(0), index(1)))
