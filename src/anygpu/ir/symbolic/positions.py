"""Positions in row-major tensors: coordinates, flat offsets, and the way between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from anygpu.ir.symbolic.sizes import (
    Atom,
    Axis,
    Shape,
    Size,
    as_factor,
    by_position,
    hint,
    product,
    remembered,
    same,
    substitute,
)

# A view repeats the position that it is given in each of its coordinates, so along a chain whose
# divisions do not cancel, positions grow exponentially. Nothing composes views beyond this.
MOST_ATOMS = 64


@remembered
def atom_count(*positions: Size) -> int:
    """The axes, and the functions of them, that the positions have when written out in full."""
    atoms = (atom for x in positions for varying in by_position(x) for atom in varying)
    return sum(1 + atom_count(*atom.operands) for atom in atoms)


@remembered
def axes(shape: Shape, prefix: str = "d") -> tuple[Size, ...]:
    """One coordinate for each dimension. In a dimension of size 1 it is just 0."""
    return tuple(
        0 if same(extent, 1) else Axis(f"{prefix}{k}", as_factor(extent)).expr()
        for k, extent in enumerate(shape)
    )


def at(expressions: Sequence[Size], shape: Shape, coordinates: Sequence[Size]) -> tuple[Size, ...]:
    """Expressions over `axes(shape)`, taken at other coordinates."""
    return _moved(tuple(expressions), tuple(shape), tuple(coordinates))


@remembered
def _moved(expressions: Shape, shape: Shape, coordinates: Shape) -> Shape:
    values: dict[Atom, Size] = {
        Axis(f"d{k}", as_factor(extent)): coordinate
        for k, (extent, coordinate) in enumerate(zip(shape, coordinates, strict=True))
    }
    return tuple(substitute(expression, values) for expression in expressions)


def ravel(coordinates: Sequence[Size], shape: Shape) -> Size:
    return _ravelled(tuple(coordinates), tuple(shape))


@remembered
def _ravelled(coordinates: Shape, shape: Shape) -> Size:
    offset: Size = 0
    for coordinate, extent in zip(coordinates, shape, strict=True):
        offset = offset * as_factor(extent) + coordinate
    return offset


@remembered
def unravel(offset: Size, shape: Shape) -> tuple[Size, ...]:
    coordinates = []
    for extent in map(as_factor, reversed(shape[1:])):
        coordinates.append(offset % extent)
        offset = offset // extent
    return (offset, *reversed(coordinates)) if shape else ()


@dataclass(frozen=True, eq=False)
class Place:
    """An element's coordinates, which lie within the shape. Its offset alone would lose that
    knowledge, and with it the way back to the coordinates without a division."""

    coordinates: Shape
    shape: Shape

    @staticmethod
    def flat(offset: Size) -> Place:
        return Place((offset,), (1,))  # a first extent plays no part

    @property
    def offset(self) -> Size:
        return _ravelled(self.coordinates, self.shape)

    def within(self, shape: Shape) -> Shape:
        """The coordinates of the same offset in another shape."""
        return _regrouped(self.coordinates, self.shape, shape)


@remembered
def _regrouped(coordinates: Shape, old: Shape, new: Shape) -> Shape:
    """Last axes that hold as many elements in both shapes are converted on their own."""
    i, j = len(old) - 1, len(new) - 1
    while i > 0 and j > 0:
        a, b = product(old[i:]), product(new[j:])
        if same(a, b):
            last = unravel(ravel(coordinates[i:], old[i:]), new[j:])
            return (*_regrouped(coordinates[:i], old[:i], new[:j]), *last)
        i, j = (i - 1, j) if hint(a) < hint(b) else (i, j - 1)
    return unravel(ravel(coordinates, old), new)
