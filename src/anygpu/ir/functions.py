"""The element-wise functions. All but the routines, which iterate, are defined in NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from anygpu.ir.dtypes import (
    ALL,
    BOOL,
    FLOAT32,
    FLOATS,
    HALVES,
    INTEGERS,
    UINT32,
    UINT64,
    Array,
    DType,
)
from anygpu.ir.library import philox


@dataclass(frozen=True)
class Function:
    reference: Callable[..., Any]
    accepts: frozenset[DType]
    result: DType | None = None  # None: the operands' type
    leading: tuple[DType, ...] = ()  # the types of the first operands, where they are their own


def _divide(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return a / b
    divisor = np.where(b == 0, np.ones_like(b), b)
    # With the signs tested first, dividing a symbolic size records no guard on its remainder.
    rounds_up = np.where((a < 0) != (divisor < 0), a % divisor, 0) != 0
    return a // divisor + rounds_up.astype(a.dtype)


def _remainder(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return np.fmod(a, b)
    return a - _divide(a, b) * np.where(b == 0, np.ones_like(b), b)


def _popcount(x: Array) -> Any:
    bits = np.unpackbits(np.ascontiguousarray(x).reshape(-1, 1).view(np.uint8), axis=1)
    return bits.sum(axis=1).reshape(x.shape)


class NoReference(LookupError):
    """A routine has only its OpenCL source, in `kernels/language/routines`."""


def _routine(*_: Array) -> Any:
    raise NoReference


def _shift(direction: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, by: direction(x, by & (8 * x.dtype.itemsize - 1))


_NUMBERS = FLOATS | INTEGERS
_BITS = INTEGERS | {BOOL}
_SAME_NAME = "floor ceil rint sqrt exp expm1 log log1p sin cos tan sinh cosh tanh"
_INVERSES = "sin cos tan sinh cosh tanh tan2"
SPECIAL = """digamma zeta erfinv ndtri igamma igammac igamma_grad gamma_sample_grad betainc dawsn
    expint fresnel_sin fresnel_cos bessel_ie bessel_ke bessel_j bessel_y""".split()
# These take a key and a counter's low and high halves, then the distribution's parameters.
SAMPLERS = "draw_gamma draw_poisson draw_binomial draw_between draw_within_two".split()

FUNCTIONS: dict[str, Function] = {
    "add": Function(np.add, _NUMBERS),
    "subtract": Function(np.subtract, _NUMBERS),
    "multiply": Function(np.multiply, _NUMBERS),
    # Integers divide as in C, towards zero. A divisor of 0 counts as 1, so that nothing traps.
    "divide": Function(_divide, _NUMBERS),
    "remainder": Function(_remainder, _NUMBERS),
    "negate": Function(np.negative, _NUMBERS),
    "abs": Function(np.abs, _NUMBERS),
    "minimum": Function(np.minimum, ALL),  # NaN wins, here and in `maximum`
    "maximum": Function(np.maximum, ALL),
    "pow": Function(np.power, FLOATS),
    "rsqrt": Function(lambda x: 1 / np.sqrt(x), FLOATS),
    "erf": Function(np.vectorize(math.erf, otypes=[float]), FLOATS),
    "erfc": Function(np.vectorize(math.erfc, otypes=[float]), FLOATS),
    "lgamma": Function(_routine, FLOATS),
    **dict.fromkeys(SPECIAL, Function(_routine, FLOATS)),
    **dict.fromkeys(SAMPLERS, Function(_routine, FLOATS - HALVES, leading=(UINT64,) * 3)),
    **{name: Function(getattr(np, name), FLOATS) for name in _SAME_NAME.split()},
    **{f"a{name}": Function(getattr(np, f"arc{name}"), FLOATS) for name in _INVERSES.split()},
    "less": Function(np.less, _NUMBERS, BOOL),
    "less_equal": Function(np.less_equal, _NUMBERS, BOOL),
    "equal": Function(np.equal, ALL, BOOL),
    "not_equal": Function(np.not_equal, ALL, BOOL),
    "and": Function(np.bitwise_and, _BITS),
    "or": Function(np.bitwise_or, _BITS),
    "xor": Function(np.bitwise_xor, _BITS),
    "not": Function(np.invert, _BITS),
    # Shift counts wrap at the type's width.
    "shift_left": Function(_shift(np.left_shift), INTEGERS),
    "shift_right": Function(_shift(np.right_shift), INTEGERS),
    "popcount": Function(_popcount, INTEGERS),
    "select": Function(np.where, ALL, leading=(BOOL,)),
    # Both take (key, counter's low half, counter's high half, which of the four results).
    "philox": Function(philox.word, frozenset({UINT64}), UINT32),
    "truncated_normal": Function(philox.truncated_normal, frozenset({UINT64}), FLOAT32),
}
