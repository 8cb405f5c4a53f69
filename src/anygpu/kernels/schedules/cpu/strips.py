"""The left operand of a large CPU contraction, prepared in strips of a register tile's height.

For each strip and slab, this lists the lines of k at which the strip is not all zeros. Behind a
ReLU, a quarter of the lines or more often are. Leaving out zeros changes no bit of a sum, unless
the other operand has an infinity or a NaN. An operand that is not contiguous along k is copied too.
"""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

from anygpu.ir.dtypes import INT32
from anygpu.ir.symbolic.sizes import Axis, Size, ceil_div, least
from anygpu.kernels.language import (
    INT,
    Builder,
    Pointer,
    Value,
    Variable,
    all_lanes,
    all_of,
    any_lane,
    index,
    lane_numbers,
    select,
)
from anygpu.kernels.schedules.cpu.left_operands import InPlace, Reader, Slab
from anygpu.kernels.schedules.cpu.lookahead import Lookahead, is_far
from anygpu.kernels.schedules.cpu.panels import Panels
from anygpu.kernels.schedules.cpu.vectors import sweep
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.section import Section
from anygpu.kernels.work import Buffer, Contraction, effort, runs_along

_BAND = 16  # strips that one work-item copies together, so that it uses whole cache lines


class Listing(NamedTuple):
    """The lines of a slab that one strip needs."""

    applies: Value  # whether the others may be skipped, and that pays
    entries: Pointer
    first: Size
    length: Value

    def lines(self, depth: Size) -> Value:
        """How many a tile runs through."""
        return select(self.applies, self.length, depth)

    def line(self, entry: Value) -> Value:
        return self.entries[self.first + entry]


class Strips(InPlace):
    _is_finite: Variable  # of the panels; negative until it is needed

    def __init__(self, work: Contraction, rows: int, depth: Size) -> None:
        super().__init__(work, rows)
        self._depth = depth
        self._strips, self._slabs = ceil_div(work.m.extent, rows), ceil_div(work.k.extent, depth)
        count = work.batch.extent * self._strips
        self._lists = Buffer(INT32, count * work.k.extent)  # counted from the slab's front
        self._lengths = Buffer(INT32, count * self._slabs)
        copy = Buffer(work.a.dtype, count * work.k.extent * rows)  # [strip][k][row]
        self.copy = None if runs_along(work.a, work.k) > 0 else copy

    def _first_entry(self, strip: Size, front: Size) -> Size:
        return (self.work.batch.expr() * self._strips + strip) * self.work.k.extent + front

    def _list_number(self, strip: Size, front: Size) -> Size:
        return (self.work.batch.expr() * self._strips + strip) * self._slabs + front // self._depth

    def reader(self, slab: Slab, top: Size) -> Reader:
        assert self.copy
        start = self._first_entry(top // self.rows, slab.front) * self.rows
        strip = slab.kernel.pointer("strip", slab.kernel.buffer(self.copy) + start)
        return lambda line: lambda row: (strip + line * self.rows)[row]

    def is_far(self) -> bool:
        return self.copy is not None and is_far(self.copy)

    def look_ahead(self, ahead: Lookahead, slab: Slab, top: Size, last: Size) -> None:
        assert self.copy
        strip = least(top // self.rows + 1, self._strips - 1)
        start = slab.kernel.buffer(self.copy) + self._first_entry(strip, slab.front) * self.rows
        ahead.add_stretch(start, slab.depth * self.rows)

    def forget_finiteness(self, kernel: Builder) -> None:
        """For each new slab."""
        self._is_finite = kernel.variable("is_finite", INT, -1)

    def listing(self, slab: Slab, top: Size, panels: Panels, columns: Size) -> Listing:
        """Zeros in `a` may be skipped only if they would be multiplied by numbers."""
        kernel, strip = slab.kernel, top // self.rows
        lengths = kernel.buffer(self._lengths)
        length = kernel.let(lengths[self._list_number(strip, slab.front)], "listed")
        is_sparse = kernel.let(length * 16 < index(slab.depth) * 15, "is_sparse")
        with kernel.when(all_of(is_sparse, self._is_finite < 0)):
            self._is_finite.set(panels.are_finite(columns, slab.depth))
        skips = kernel.let(all_of(is_sparse, self._is_finite), "skips")
        first = self._first_entry(strip, slab.front)
        return Listing(skips, kernel.buffer(self._lists), first, length)

    def prepare(self, title: str, width: int) -> Section:
        work, kernel = self.work, Builder()
        band, slab = Axis("band", ceil_div(self._strips, _BAND)), Axis("slab", self._slabs)
        items = work.batch.extent * band.extent * slab.extent
        kernel.decode([work.batch, band, slab], kernel.item(items))
        front, k = slab.expr() * self._depth, work.k.extent
        back = kernel.define(Axis("back", k + 1), least(front + self._depth, k))
        own, first = Axis("own", _BAND), band.expr() * _BAND
        strip, count = first + own.expr(), least(self._strips - first, _BAND)
        lengths = kernel.array("lengths", INT, _BAND, zeroed=True)

        def append(is_used: Value) -> None:
            entries = kernel.buffer(self._lists, written=True) + self._first_entry(strip, front)
            _append(kernel, entries, lengths + own.expr(), work.k.expr() - front, is_used)

        if self.copy:
            with kernel.loop(work.k, front, back), kernel.loop(own, 0, count):
                append(self._copy_line(kernel, self.copy, strip))
        else:
            with kernel.loop(own, 0, count):
                for emitter in sweep(kernel, {}, work.k, (front, back), width):
                    append(self._has_nonzero(kernel, strip, emitter.width))
        with kernel.loop(own, 0, count):
            target = kernel.buffer(self._lengths, written=True)
            target[self._list_number(strip, front)] = lengths[own.expr()]
        return kernel.finish(title, items, self._lists.count * self.rows * 4 * effort((), work.a))

    def _has_nonzero(self, kernel: Builder, strip: Size, width: int) -> Value:
        """For each of the lines from k on."""
        work, top = self.work, strip * self.rows
        values = [
            Emitter(kernel, {work.m: self._row(kernel, top, row)}, work.k, width).value(work.a)
            for row in range(self.rows)
        ]
        return functools.reduce(operator.or_, (x.differs(0) for x in values))

    def _copy_line(self, kernel: Builder, copy: Buffer, strip: Size) -> Value:
        """Returns whether it may have a value that is not zero."""
        work, rows, target = self.work, self.rows, kernel.buffer(copy, written=True)
        top, start = strip * rows, self._first_entry(strip, work.k.expr()) * rows
        is_used = kernel.variable("is_used", INT, 0)
        with kernel.when(index(top + rows) <= work.m.extent):
            for row, width in ((rows & -2 * width, width) for width in (8, 4, 2) if rows & width):
                at = Axis(f"m_{row}", work.m.extent)
                emitter = Emitter(kernel, {work.m: kernel.define(at, top + row)}, at, width)
                value = emitter.value(work.a)
                target.store(start + row, value)
                is_used |= any_lane(value.differs(0))
        with kernel.otherwise():
            is_used.set(1)
            for row in range(rows):
                emitter = Emitter(kernel, {work.m: self._row(kernel, top, row)})
                target[start + row] = emitter.value(work.a)
        return is_used


def _append(kernel: Builder, entries: Pointer, count: Pointer, line: Size, test: Value) -> None:
    """Add to a list the lines, from this one on, in whose lanes the test holds."""
    used, width = kernel.let(test.convert(INT) & 1, "used"), test.type.width
    entries, length = kernel.pointer("list", entries), kernel.variable("length", INT, count[0])
    if width > 1:
        with kernel.when(all_lanes(used.differs(0))):
            entries.store(length, lane_numbers(used.type) + index(line).cast(INT).splat(width))
            length += width
    with kernel.otherwise() if width > 1 else kernel.scope():
        for lane in range(width):
            entries[length] = index(line + lane).cast(INT)
            length += used.lane(lane)
    count[0] = length
