"""Element-wise arithmetic, comparisons, logic, casts and selections."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from anygpu.ir.compose import full, iota, log, maximum, minimum, where
from anygpu.ir.dtypes import BOOL, FLOATS, UINT8, DType
from anygpu.ir.graph import Invalid
from anygpu.ir.value import Value, apply, broadcast_shapes
from anygpu.tensorflow.api.status import Code
from anygpu.tensorflow.lowerings.arguments import require_one_shape
from anygpu.tensorflow.lowerings.data_errors import (
    check_elements,
)
from anygpu.tensorflow.lowerings.registry import lowers, require

Unary = Callable[[Value], Value]
Binary = Callable[[Value, Value], Value]


def lower_unary(ops: str, formula: Unary) -> None:
    @lowers(*ops.split())
    def unary(x: Value) -> Value:
        return formula(x.widened())


def lower_binary(ops: str, formula: Binary) -> None:
    @lowers(*ops.split())
    def binary(x: Value, y: Value) -> Value:
        return formula(x.widened(), y.widened())


def lower_gradient(ops: str, formula: Binary) -> None:
    """Unlike the other binary ops, gradients do not broadcast."""

    @lowers(*ops.split())
    def gradient(x: Value, y: Value) -> Value:
        require_one_shape(x, y)
        return formula(x.widened(), y.widened())


def is_finite(x: Value) -> Value:
    return abs(x) < math.inf


def sign(x: Value) -> Value:
    return where(x > 0, 1, where(x < 0, -1, x))  # 0 and NaN are their own signs


def _divisor(y: Value, x: Value, code: Code = Code.INVALID_ARGUMENT) -> Value:
    if y.dtype not in FLOATS and x.size != 0:
        check_elements(
            y, y.not_equal(0), "y", "an integer division by zero has no result", code=code
        )
    return y


# This and FloorDiv are not widened: the CPU rounds a 16-bit quotient before it drops the fraction.
@lowers("TruncateDiv")
def truncated_quotient(x: Value, y: Value) -> Value:
    quotient = x / _divisor(y, x, Code.INTERNAL)  # as on the CPU
    if x.dtype not in FLOATS:
        return quotient
    return where(quotient < 0, apply("ceil", quotient), apply("floor", quotient))


def _rounds_up(x: Value, y: Value) -> Value:
    """Where division towards zero gives more than the floor."""
    # With the signs tested first, shape arithmetic needs no guard on whether a size divides evenly.
    return where((x < 0).not_equal(y < 0), apply("remainder", x, y), 0).not_equal(0)


@lowers("FloorDiv")
def floor_quotient(x: Value, y: Value) -> Value:
    quotient = x / _divisor(y, x)
    return (
        apply("floor", quotient) if x.dtype in FLOATS else quotient - _rounds_up(x, y).cast(x.dtype)
    )


def _floor_remainder(x: Value, y: Value) -> Value:
    remainder = apply("remainder", x, _divisor(y, x))
    return where(_rounds_up(x, y), remainder + y, remainder)


def _power(base: Value, exponent: Value) -> Value:
    if base.dtype in FLOATS:
        return apply("pow", base, exponent)
    if base.size != 0:
        rule = "integers to negative integer powers are not allowed"
        check_elements(exponent, exponent >= 0, "y", rule)
    result = full([], 1, base.dtype)
    for bit in range(8 * base.dtype.itemsize - (base.dtype.kind == "i")):
        result = where((exponent & (1 << bit)).not_equal(0), result * base, result)
        base = base * base
    return result


def _shift_count(count: Value) -> Value:
    return minimum(maximum(count, 0), 8 * count.dtype.itemsize - 1)


_SAME_NAME = """Abs Floor Ceil Rint Sqrt Rsqrt Exp Expm1 Log Log1p Erf Erfc
    Sin Cos Tan Sinh Cosh Tanh Asin Acos Atan Asinh Acosh Atanh"""

_UNARY: dict[str, Unary] = {
    **{op: functools.partial(apply, op.lower()) for op in _SAME_NAME.split()},
    "Neg": operator.neg,
    "Invert LogicalNot": operator.invert,
    "Square": lambda x: x * x,
    "Reciprocal Inv": lambda x: 1 / x,
    "Sign": sign,
    "Round": lambda x: apply("rint", x) if x.dtype in FLOATS else x,
    "IsNan": lambda x: x.not_equal(x),
    "IsInf": lambda x: abs(x).equal(math.inf),
    "IsFinite": is_finite,
    "PopulationCount": lambda x: apply("popcount", x).cast(UINT8),
}

_BINARY: dict[str, Binary] = {
    "Add AddV2": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div RealDiv": lambda x, y: x / _divisor(y, x),
    "Mod TruncateMod": lambda x, y: apply("remainder", x, _divisor(y, x)),
    "FloorMod": _floor_remainder,
    "Pow": _power,
    "Atan2": functools.partial(apply, "atan2"),
    "Minimum": minimum,
    "Maximum": maximum,
    "SquaredDifference": lambda x, y: (difference := x - y) * difference,
    "DivNoNan": lambda x, y: where(y.equal(0), 0, x / y),
    "MulNoNan": lambda x, y: where(y.equal(0), 0, x * y),
    "Xdivy": lambda x, y: where(x.equal(0), 0, x / y),
    "Xlogy": lambda x, y: where(x.equal(0), 0, x * log(y)),
    "Xlog1py": lambda x, y: where(x.equal(0), 0, x * apply("log1p", y)),
    "Less": operator.lt,
    "LessEqual": operator.le,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
    "LogicalAnd BitwiseAnd": operator.and_,
    "LogicalOr BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "LeftShift": lambda x, count: x << _shift_count(count),
    "RightShift": lambda x, count: x >> _shift_count(count),
}

_GRADIENTS: dict[str, Binary] = {
    "SqrtGrad": lambda y, dy: where(dy.equal(0), 0, 0.5 * dy / y),
    "RsqrtGrad": lambda y, dy: where(dy.equal(0), 0, -0.5 * (dy * y) * (y * y)),
    "ReciprocalGrad InvGrad": lambda y, dy: where(dy.equal(0), 0, -dy * (y * y)),
    "TanhGrad": lambda y, dy: dy * (1 - y * y),
}

for _ops, _unary in _UNARY.items():
    lower_unary(_ops, _unary)
for _ops, _binary in _BINARY.items():
    lower_binary(_ops, _binary)
for _ops, _binary in _GRADIENTS.items():
    lower_gradient(_ops, _binary)


def _broadcastable(x: Value, y: Value) -> bool:
    try:
        broadcast_shapes(x.shape, y.shape)
    except Invalid:
        return False
    return True


@lowers("Equal")
def equal(x: Value, y: Value, *, incompatible_shape_error: bool) -> Value:
    return x.equal(y) if incompatible_shape_error or _broadcastable(x, y) else full([], False, BOOL)


@lowers("NotEqual")
def not_equal(x: Value, y: Value, *, incompatible_shape_error: bool) -> Value:
    compared = incompatible_shape_error or _broadcastable(x, y)
    return x.not_equal(y) if compared else full([], True, BOOL)


@lowers("ApproximateEqual")
def approximate_equal(x: Value, y: Value, *, tolerance: float) -> Value:
    require_one_shape(x, y)
    return abs(x - y) <= tolerance


@lowers("NextAfter")
def next_after(x: Value, goal: Value) -> Value:
    """On the bits, because a device may flush the numbers next to zero."""
    signed = np.dtype(f"i{x.dtype.itemsize}")
    lowest = int(np.iinfo(signed).min)

    def ranked(bits: Value) -> Value:
        """From sign and magnitude to two's complement, and back."""
        return where(bits < 0, lowest - bits, bits)

    here, there = ranked(x.bitcast(signed)), ranked(goal.bitcast(signed))
    moved = ranked(where(here < there, here + 1, here - 1)).bitcast(x.dtype)
    return where(x.equal(x) & goal.equal(goal), where(here.equal(there), goal, moved), math.nan)


@lowers("AddN")
def add_n(terms: list[Value]) -> Value:
    require_one_shape(*terms)
    return functools.reduce(operator.add, (x.widened() for x in terms))


@lowers("ClipByValue")
def clip_by_value(x: Value, lowest: Value, highest: Value) -> Value:
    require_one_shape(x, *(bound for bound in (lowest, highest) if bound.rank))
    return maximum(minimum(x, highest), lowest)


@lowers("SelectV2")
def select_v2(condition: Value, then: Value, otherwise: Value) -> Value:
    return where(condition, then, otherwise)


@lowers("Select")
def select(condition: Value, then: Value, otherwise: Value) -> Value:
    require_one_shape(then, otherwise)
    if condition.rank == 1 and then.rank > 1:  # a vector picks whole rows
        require(condition.shape[0] == then.shape[0], f"{condition} does not fit the rows of {then}")
        condition = condition.reshape([condition.size, *[1] * (then.rank - 1)])
    elif condition.rank:
        require_one_shape(condition, then)
    return where(condition, then, otherwise)


@lowers("Cast", when=lambda attributes: not attributes["Truncate"])
def cast(x: Value, *, DstT: DType) -> Value:
    if x.dtype == DstT:
        return x
    return x.not_equal(0) if DstT == BOOL else x.widened().cast(DstT)


@lowers("Bitcast")
def bitcast(x: Value, *, type: DType) -> Value:
    """Between widths, a last axis holds the narrow parts, least significant first."""
    old, new = x.dtype.itemsize, type.itemsize
    if old == new:
        return x.bitcast(type)
    bits, unsigned = x.bitcast(np.dtype(f"u{old}")), np.dtype(f"u{new}")
    if old > new:
        shifts = iota([old // new], 0, bits.dtype) * (8 * new)
        return (bits.reshape([*x.shape, 1]) >> shifts).cast(unsigned).bitcast(type)
    require(x.shape[-1:] == (new // old,), f"cannot read the last axis of {x} as one {type}")
    shifts = iota([new // old], 0, unsigned) * (8 * old)
    return (bits.cast(unsigned) << shifts).sum(-1).bitcast(type)
