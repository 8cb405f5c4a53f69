"""The recurrence family: a whole loop in one kernel, which keeps each row's values close by.

This is what its two schedules share. Rows never meet, so a work-group needs no other's results.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from anygpu.ir.symbolic.sizes import (
    Atom,
    Axis,
    Iteration,
    Size,
    as_factor,
    hint,
    least,
    product,
    same,
    substitute,
)
from anygpu.kernels.kernel import ARGUMENT_BYTES, argument_bytes
from anygpu.kernels.language import CACHE_BYTES, Builder, Pointer, Space, Type, memory_type
from anygpu.kernels.section import Section
from anygpu.kernels.work import (
    Buffer,
    Contraction,
    Element,
    Map,
    Reduction,
    Store,
    Work,
    effort,
    with_offsets,
)


class CrossRowDependence(Exception):
    """One row's result depends on another row."""


class TooLarge(Exception):
    """One iteration of a row is too much for one work-group."""


@dataclass(frozen=True)
class Body:
    """One iteration of one row. A contraction's `b` is the same for all rows and iterations."""

    phases: tuple[Work, ...]
    temporaries: tuple[Buffer, ...]


@dataclass(frozen=True)
class Sum:
    """Fill `target` [m, n] with `first`, plus `left[m] * right[n]` of each active row of each
    iteration. The phases store those two as [iteration, row, m or n], for this sum alone."""

    m: Axis
    n: Axis
    left: Buffer
    right: Buffer
    first: Element
    target: Buffer


@dataclass(frozen=True)
class Recurrence:
    """For each row: `start` fills the state; then each iteration runs `active`, or `idle` where
    the flag is false. Offsets are over the axis "row", and the phases' own axes stay within it."""

    rows: Size
    iteration: Iteration
    start: tuple[Map, ...]
    active: Body
    flag: Element | None = None
    idle: Body = Body((), ())
    sums: tuple[Sum, ...] = ()

    @property
    def row(self) -> Axis:
        return Axis("row", as_factor(self.rows))

    @property
    def state(self) -> list[Buffer]:
        return [work.stores[0].buffer for work in self.start]

    @property
    def products(self) -> list[Contraction]:
        return [x for x in self.active.phases if isinstance(x, Contraction)]

    def width(self, buffer: Buffer) -> int:
        return int(buffer.count // self.rows)

    def effort(self, multiply_adds: int, others: int) -> int:
        """Of one iteration of one row. Raises `TooLarge` beyond either limit."""
        tiled = sum(x.n.extent * x.k.extent for x in self.products)
        rest = sum(map(_effort, self.active.phases))
        if not isinstance(tiled, int) or not isinstance(rest, int):
            raise TooLarge
        if tiled > multiply_adds or rest > others:
            raise TooLarge
        return tiled + rest


def _effort(work: Work) -> Size:
    assert isinstance(work, (Map, Reduction, Contraction))
    if isinstance(work, Contraction):
        return work.n.extent * effort(work.stores)
    each: Size = effort(work.stores)
    if isinstance(work, Reduction):
        each += product(x.extent for x in work.reduced) * effort((), work.operand)
    return each * product(x.extent for x in work.axes)


class RecurrenceBuilder(Builder):
    """Some buffers are arrays of only the rows in work, one for each `lane`."""

    def __init__(self, work: Recurrence, lanes: int, space: Space) -> None:
        super().__init__()
        self._work, self._space, self.lane = work, space, Axis("lane", lanes)
        self.held: dict[Buffer, Pointer] = {}
        self.reserved_bytes = 0
        # Stacks of which only some lines exist: where lane 0 goes, and the pitch.
        self.diverted: dict[Buffer, tuple[Pointer, int]] = {}

    def reserve(self, name: str, element: Type, length: Size) -> Pointer:
        self.reserved_bytes += -(-int(length) * element.itemsize // 64) * 64
        return self.array(name, element, int(length), self._space, aligned=True)

    def hold(self, buffers: Sequence[Buffer]) -> None:
        for buffer in buffers:
            length = self.lane.extent * self._work.width(buffer)
            self.held[buffer] = self.reserve("held", memory_type(buffer.dtype), length)

    def streams(self, buffer: Buffer) -> bool:
        stores = (x for phase in self._work.active.phases for x in getattr(phase, "stores", ()))
        stacks = {x.buffer for x in stores} - {*self.held, *self.diverted, *self._work.state}
        return buffer in stacks and sum(hint(x.nbytes) for x in stacks) > CACHE_BYTES

    def address(self, buffer: Buffer, offset: Size, written: bool = False) -> tuple[Pointer, Size]:
        work = self._work
        if buffer in self.diverted:
            lines, pitch = self.diverted[buffer]
            each = buffer.count // work.iteration.extent // work.rows
            return lines, self.lane.expr() * pitch + offset % each
        if buffer not in self.held and buffer not in work.state:
            return super().address(buffer, offset, written)
        each, row = work.width(buffer), 0 if same(work.rows, 1) else work.row.expr()
        if not same(offset // each, row):
            raise CrossRowDependence
        if buffer not in self.held:
            return super().address(buffer, offset, written)
        return self.held[buffer], offset + (self.lane.expr() - row) * each


def packing(work: Contraction, columns: int) -> tuple[Buffer, Map]:
    """A buffer, and the map that fills it with `b` as [panel][k][column].

    The last panel repeats the last column.
    """
    panels = Axis("panel", -(-int(work.n.extent) // columns))
    column, depth = Axis("column", columns), Axis("depth", work.k.extent)
    packed = Buffer(work.b.dtype, panels.extent * depth.extent * columns)
    n = least(panels.expr() * columns + column.expr(), work.n.extent - 1)
    values: dict[Atom, Size] = {work.n: n, work.k: depth.expr()}
    element = with_offsets(work.b, lambda offset: substitute(offset, values))
    offset = (panels.expr() * depth.extent + depth.expr()) * columns + column.expr()
    return packed, Map((panels, depth, column), (Store(packed, offset, element),))


def checked(section: Section) -> Section:
    if argument_bytes([section]) > ARGUMENT_BYTES:
        raise TooLarge
    return section
