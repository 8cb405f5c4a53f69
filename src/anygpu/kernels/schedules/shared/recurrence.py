"""The recurrence family: a whole loop in one kernel, which keeps each row's values close by.

This is what its two schedules share. Rows never meet, so a work-group needs no other's results.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from anygpu.ir.build import neutral
from anygpu.ir.sizes import (
    Atom,
    Axis,
    Size,
    Turn,
    as_factor,
    hint,
    least,
    product,
    same,
    substitute,
)
from anygpu.kernels.kernel import ARGUMENT_BYTES, argument_bytes
from anygpu.kernels.language import functions
from anygpu.kernels.language.code import CACHE_BYTES, Code
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules import map as map_family
from anygpu.kernels.schedules.shared.emit import Emitter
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
    """A row's step is too much for one work-group."""


@dataclass(frozen=True)
class Body:
    """One step of one row. A contraction's `b` is the same for all rows and steps."""

    phases: tuple[Work, ...]
    temporaries: tuple[Buffer, ...]


@dataclass(frozen=True)
class Recurrence:
    """For each row: `start` fills the state; then each turn runs `active`, or `idle` where the
    flag is false. Offsets are over the axis "row", and the phases' own axes stay within it."""

    rows: Size
    turn: Turn
    start: tuple[Map, ...]
    active: Body
    flag: Element | None = None
    idle: Body = Body((), ())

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
        """Of one step of one row. Raises `TooLarge` beyond either limit."""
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


class RowCode(Code):
    """Code in which some buffers are arrays of only the rows in work, one for each `lane`."""

    def __init__(self, work: Recurrence, lanes: int, space: str) -> None:
        super().__init__()
        self._work, self._space, self.lane = work, space, Axis("lane", lanes)
        self.arrays: dict[Buffer, str] = {}
        self.array_bytes = 0

    def array(self, c_type: str, name: str, count: Size, itemsize: int) -> None:
        self.line(f"{self._space}{c_type} {name}[{count}] __attribute__((aligned(64)));")
        self.array_bytes += -(-int(count) * itemsize // 64) * 64

    def hold(self, buffers: Sequence[Buffer]) -> None:
        for buffer in buffers:
            self.arrays[buffer] = name = f"held{len(self.arrays)}"
            count = self.lane.extent * self._work.width(buffer)
            self.array(functions.memory_type(buffer.dtype), name, count, buffer.dtype.itemsize)

    def streams(self, buffer: Buffer) -> bool:
        stores = (x for phase in self._work.active.phases for x in getattr(phase, "stores", ()))
        stacks = {x.buffer for x in stores} - {*self.arrays, *self._work.state}
        return buffer in stacks and sum(hint(x.nbytes) for x in stacks) > CACHE_BYTES

    def address(self, buffer: Buffer, offset: Size, written: bool = False) -> tuple[str, Size]:
        work = self._work
        if buffer not in self.arrays and buffer not in work.state:
            return super().address(buffer, offset, written)
        each, row = work.width(buffer), 0 if same(work.rows, 1) else work.row.expr()
        if not same(offset // each, row):
            raise CrossRowDependence
        if buffer not in self.arrays:
            return super().address(buffer, offset, written)
        return self.arrays[buffer], offset + (self.lane.expr() - row) * each


def pack(work: Contraction, columns: int, profile: Profile) -> tuple[Buffer, list[Section]]:
    """`b` as [panel][k][column]. The last panel repeats the last column."""
    panels = Axis("panel", -(-int(work.n.extent) // columns))
    column, depth = Axis("column", columns), Axis("depth", work.k.extent)
    packed = Buffer(work.b.dtype, panels.extent * depth.extent * columns)
    n = least(panels.expr() * columns + column.expr(), work.n.extent - 1)
    values: dict[Atom, Size] = {work.n: n, work.k: depth.expr()}
    element = with_offsets(work.b, lambda offset: substitute(offset, values))
    offset = (panels.expr() * depth.extent + depth.expr()) * columns + column.expr()
    packing = Map((panels, depth, column), (Store(packed, offset, element),))
    return packed, map_family.schedule(packing, "pack_weights", profile)


def reduce_serially(emitter: Emitter, work: Reduction) -> None:
    """One total for each of the emitter's lanes, then the stores."""
    code, spelling, dtype = emitter.code, emitter.spelling, work.operand.dtype
    start = spelling.splat(functions.constant(neutral(work.function, dtype), dtype), dtype)
    code.line(f"{spelling.type(dtype)} total = {start};")
    with ExitStack() as loops:
        for axis in work.reduced:
            loops.enter_context(code.loop(axis, 0, axis.extent))
        value = Emitter(code, emitter.renamed, emitter.axis, emitter.width).value(work.operand)
        code.line(f"total = {spelling.apply(work.function, ['total', value], dtype)};")
    emitter.run(work.stores, "total")


def checked(step: Section) -> Section:
    if argument_bytes([step]) > ARGUMENT_BYTES:
        raise TooLarge
    return step
