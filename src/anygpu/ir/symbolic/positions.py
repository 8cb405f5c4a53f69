"""Positions in row-major tensors: coordinates, flat offsets, and the way between them."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu.ir.symbolic.sizes import (
    Atom,
    Axis,
    Shape,
    Size,
    as_factor,
    by_position,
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
