"""Whether symbolic integers fit a machine type.

Sizes are unbounded and tensors' integers wrap, so a size stands for an element only where it fits.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from anygpu.ir.dtypes import DType, extremes
from anygpu.ir.symbolic.sizes import (
    Atom,
    Axis,
    Call,
    Size,
    Undecided,
    by_position,
    greatest,
    never_negative,
    product,
    varies,
)

_LARGEST_PART = 2**62  # a kernel adds two parts of a position in 64 bits


def fits(size: Size, dtype: DType) -> bool:
    """True only if the size lies in the type's range at every position. It records guards."""
    lowest, highest = map(int, extremes(dtype))
    if varies(size) and not all(x <= _LARGEST_PART for x in magnitudes(size)):
        return False
    with contextlib.suppress(Undecided):
        return lowest <= size <= highest
    return lowest < 0 and _magnitude(size) <= highest


def wrapped(number: int, dtype: DType) -> int:
    """What two's complement arithmetic in this type makes of a number."""
    lowest, highest = map(int, extremes(dtype))
    return (number - lowest) % (highest - lowest + 1) + lowest


def magnitudes(position: Size) -> Iterator[Size]:
    """Bounds, over all positions, on the absolute values that computing a position meets."""
    yield _magnitude(position)
    for atoms in by_position(position):
        for atom in atoms:
            for operand in atom.operands:
                yield from magnitudes(operand)


def _magnitude(position: Size) -> Size:
    return sum(
        greatest(factor, -factor) * product(map(_atom_magnitude, atoms))
        for atoms, factor in by_position(position).items()
    )


def _atom_magnitude(atom: Atom) -> Size:
    if isinstance(atom, Axis):
        return atom.extent - 1
    assert isinstance(atom, Call)
    left, right = atom.operands
    if atom.function == "%":
        return _magnitude(right)
    if atom.function != "//":
        return greatest(_magnitude(left), _magnitude(right))
    is_positive = not varies(right) and never_negative(right - 1)
    return _magnitude(left) // right + 1 if is_positive else _magnitude(left)
