"""The rows family: reductions along each row and the maps around them, as in a softmax or a layer
norm, in one kernel. A row is read from memory once, and what is between the phases stays close by.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from anygpu.ir.positions import axes, ravel
from anygpu.ir.sizes import (
    Axis,
    Shape,
    Size,
    as_factor,
    product,
)
from anygpu.kernels.work import (
    Buffer,
    Element,
    Map,
    Reduction,
    elements_of,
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

    def width(self, buffer: Buffer) -> Size:
        return buffer.count // product(map(as_factor, self.shape))


def _roots(phase: Phase) -> Sequence[Element]:
    return phase.operands if isinstance(phase, Reduction) else ()


def loads_of(phase: Phase) -> list[Element]:
    elements = elements_of([*_roots(phase), *(store.element for store in phase.stores)])
    return [x for x in elements if x.kind == "load"]


def _along(phase: Phase) -> tuple[Axis, ...]:
    return phase.reduced if isinstance(phase, Reduction) else phase.axes


def length_of(phase: Phase) -> Size:
    return product(axis.extent for axis in _along(phase))
