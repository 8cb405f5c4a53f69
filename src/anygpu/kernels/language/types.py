"""The types of a kernel's values, and which of them hold the IR's types.

A bool is an `int`: 0 or 1 as a scalar, 0 or -1 in a vector, as OpenCL's comparisons give them.
"""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from anygpu.ir.dtypes import BOOL, FLOAT32, FLOAT64, HALVES, DType

Space: TypeAlias = Literal["global", "local", "private"]

# A 16-bit float is its bits in memory. Loading it gives this type, and storing it rounds.
HALF_ARITHMETIC = FLOAT32

_SIGNED = {1: "char", 2: "short", 4: "int", 8: "long"}
_NUMBERS: dict[DType, str] = {
    FLOAT32: "float",
    FLOAT64: "double",
    **{np.dtype(f"i{size}"): name for size, name in _SIGNED.items()},
    **{np.dtype(f"u{size}"): f"u{name}" for size, name in _SIGNED.items()},
}
_ITEMSIZES = {"index": 8, **{name: dtype.itemsize for dtype, name in _NUMBERS.items()}}
_IN_MEMORY = {**_NUMBERS, BOOL: "uchar", **dict.fromkeys(HALVES, "ushort")}


class Type(NamedTuple):
    """A scalar or a vector. With a `space`, it is the address of one."""

    scalar: str
    width: int = 1
    space: Space | None = None

    def __str__(self) -> str:
        name = f"{self.scalar} x {self.width}" if self.width > 1 else self.scalar
        return f"pointer to {self.space} {name}" if self.space else name

    @property
    def is_float(self) -> bool:
        return self.scalar in ("float", "double")

    @property
    def itemsize(self) -> int:
        """The most bytes that one lane takes."""
        return _ITEMSIZES[self.scalar]

    @property
    def mask(self) -> Type:
        """What a comparison gives."""
        return INT if self.width == 1 else Type(_SIGNED[self.itemsize], self.width)

    @property
    def unsigned(self) -> Type:
        return Type(f"u{_SIGNED[self.itemsize]}", self.width)

    def wide(self, width: int) -> Type:
        return self if width == self.width and not self.space else Type(self.scalar, width)


INT, UINT, LONG, ULONG, FLOAT = map(Type, ("int", "uint", "long", "ulong", "float"))
INDEX = Type("index")  # an int, or a long in a kernel whose sizes need that


def register_type(dtype: DType, width: int = 1) -> Type:
    name = _NUMBERS.get(dtype) or (_NUMBERS[HALF_ARITHMETIC] if dtype in HALVES else "int")
    return Type(name, width)


def memory_type(dtype: DType, width: int = 1) -> Type:
    return Type(_IN_MEMORY[dtype], width)
