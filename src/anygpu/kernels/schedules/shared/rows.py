"""The rows family: reductions along each row and the maps around them, as in a softmax or a layer
norm, in one kernel. A row is read from memory once, and what is between the phases stays close by.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from anygpu.ir.symbolic.positions import axes, ravel
from anygpu.ir.symbolic.sizes import Atom, Axis, Shape, Size, as_factor, hint, product
from anygpu.kernels.language import Builder, Pointer, Space, memory_type
from anygpu.kernels.schedules.shared.totals import Stage
from anygpu.kernels.work import (
    Buffer,
    Element,
    Load,
    Map,
    Reduction,
    effort,
    elements_of,
    loops_of,
    merge_axes,
    offsets_of,
)

Phase = Map | Reduction


def row_number(shape: Shape) -> Size:
    return ravel(axes(shape, "row"), shape)


@dataclass(frozen=True)
class Rows:
    """For each position in `shape`: run the phases in order. Their own axes stay within that row,
    and a reduction has one total. Nothing else reads the temporaries."""

    shape: Shape
    phases: tuple[Phase, ...]
    temporaries: tuple[Buffer, ...] = ()

    @property
    def count(self) -> Size:
        return product(self.shape)

    @property
    def axes(self) -> tuple[Axis, ...]:
        return loops_of(axes(self.shape, "row"))

    @property
    def longest(self) -> Size:
        return max(map(length_of, self.phases), key=hint)

    @property
    def effort(self) -> Size:
        return self.count * sum(length_of(x) * effort(x.stores, *_roots(x)) for x in self.phases)

    def width(self, buffer: Buffer) -> Size:
        return buffer.count // product(map(as_factor, self.shape))


def _roots(phase: Phase) -> Sequence[Element]:
    return phase.operands if isinstance(phase, Reduction) else ()


def loads_of(phase: Phase) -> list[Load]:
    elements = elements_of([*_roots(phase), *(store.element for store in phase.stores)])
    return [x for x in elements if isinstance(x, Load)]


def _along(phase: Phase) -> tuple[Axis, ...]:
    return phase.reduced if isinstance(phase, Reduction) else phase.axes


def length_of(phase: Phase) -> Size:
    return product(axis.extent for axis in _along(phase))


def merged(phase: Phase) -> tuple[list[Axis], dict[Atom, Size]]:
    return merge_axes(_along(phase), offsets_of(phase.stores, *_roots(phase)))


def stage_of(phase: Reduction) -> Stage:
    along, renamed = merged(phase)
    whole = (0, along[0].extent)
    return Stage(replace(phase, reduced=tuple(along)), renamed, whole, length_of(phase))


class RowsBuilder(Builder):
    """Keeps temporaries in arrays that hold only the rows in work, as far as `room` bytes go."""

    def __init__(self, work: Rows, rows: int, space: Space, room: int) -> None:
        super().__init__()
        self.own = Axis("own", rows)  # which of them; to be defined if there are several
        self._work, self._arrays = work, dict[Buffer, Pointer]()
        self._own = self.own.expr() if rows > 1 else 0
        self._reread = {x.buffer for phase in work.phases for x in loads_of(phase)}
        fixed = {x: width for x in work.temporaries if isinstance(width := work.width(x), int)}
        for buffer, width in sorted(fixed.items(), key=lambda pair: pair[1]):
            if (room := room - rows * width * buffer.dtype.itemsize) >= 0:
                element = memory_type(buffer.dtype)
                self._arrays[buffer] = self.array(
                    "held", element, rows * width, space, aligned=space == "local"
                )

    def streams(self, buffer: Buffer) -> bool:
        return buffer not in self._reread and buffer not in self._arrays and super().streams(buffer)

    def address(self, buffer: Buffer, offset: Size, written: bool = False) -> tuple[Pointer, Size]:
        if buffer not in self._arrays:
            return super().address(buffer, offset, written)
        shift = self._own - row_number(self._work.shape)
        return self._arrays[buffer], offset + shift * self._work.width(buffer)
