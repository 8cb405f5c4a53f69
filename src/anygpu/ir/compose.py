"""Operations on values that are not methods: sources, joins, padding and common functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anygpu.ir import build
from anygpu.ir.dtypes import BOOL, INT64, DType
from anygpu.ir.graph import Invalid
from anygpu.ir.symbolic.positions import axes
from anygpu.ir.symbolic.sizes import Size, greatest, least, product, same, varies
from anygpu.ir.value import Operand, Value, apply, broadcast_shapes


def parameter(name: str, shape: Sequence[Size], dtype: DType) -> Value:
    return Value(build.parameter(name, shape, dtype))


def full(shape: Sequence[Size], number: Any, dtype: DType) -> Value:
    return Value(build.constant(number, dtype, shape))


def literal(elements: Any, dtype: DType) -> Value:
    """A small tensor from nested numbers or sizes."""
    return Value(build.literal(np.array(elements, dtype=object), dtype))


def from_position(shape: Sequence[Size], formula: Callable[..., Size], dtype: DType) -> Value:
    """The tensor whose element (i, j, ...) is the integer `formula(i, j, ...)`."""
    return Value(build.index(shape, formula(*axes(tuple(shape))))).cast(dtype)


def iota(shape: Sequence[Size], axis: int, dtype: DType = INT64) -> Value:
    return from_position(shape, lambda *at: at[axis], dtype)


def where(condition: Value, then: Operand, otherwise: Operand) -> Value:
    """At least one of the two choices must be a tensor, which gives the type."""
    return apply("select", condition, then, otherwise)


def minimum(a: Operand, b: Operand) -> Value:
    return apply("minimum", a, b)


def maximum(a: Operand, b: Operand) -> Value:
    return apply("maximum", a, b)


def within(indices: Value, extent: Size | Value) -> Value:
    wide = indices.cast(INT64)
    return (wide >= 0) & (wide < extent)


def exp(x: Value) -> Value:
    return apply("exp", x)


def log(x: Value) -> Value:
    return apply("log", x)


def sqrt(x: Value) -> Value:
    return apply("sqrt", x)


def concat(pieces: Sequence[Value], axis: Size) -> Value:
    return Value(build.concat([x.node for x in pieces], pieces[0].axis(axis)))


def narrow(x: Value, axis: int, start: Size, length: Size) -> Value:
    """`length` slices along one axis."""
    if start < 0 or length < 0 or start + length > x.shape[axis]:
        raise Invalid(f"{x} has no {length} slices from {start} along axis {axis}")
    shape = [length if k == axis else size for k, size in enumerate(x.shape)]
    return x.view(shape, lambda *at: [i + start if k == axis else i for k, i in enumerate(at)])


def item(x: Value, position: Size) -> Value:
    """`x[position]`. In a loop's body, the position may depend on the iteration."""
    return narrow(x, 0, position, 1).reshape(x.shape[1:])


def scatter(x: Value, indices: Value, rows: Value, function: str) -> Value:
    return Value(build.scatter(x.node, indices.node, rows.node, function))


def pad(x: Value, widths: Sequence[Sequence[Size]], filler: Operand = 0) -> Value:
    """`widths` holds, for each axis, how many fillers go before and after."""
    if len(widths) != x.rank or any(width < 0 for pair in widths for width in pair):
        raise Invalid(f"cannot pad {x} by {widths}")
    shape = [before + size + after for size, (before, after) in zip(x.shape, widths, strict=True)]
    if build.is_empty(x.shape):
        return where(full(shape, True, BOOL), filler, full(shape, 0, x.dtype))
    padded = [k for k, pair in enumerate(widths) if not all(same(width, 0) for width in pair)]
    if (
        padded == [x.rank - 1]
        and not isinstance(filler, Value)
        and not any(map(varies, widths[-1]))
    ):
        # Along the axis that vectors follow, the selection below would gather lane by lane.
        front, back = (full([*x.shape[:-1], width], filler, x.dtype) for width in widths[-1])
        return concat([front, x, back], -1)

    def nearest(*at: Size) -> list[Size]:
        return [
            least(greatest(i - widths[k][0], 0), x.shape[k] - 1) if k in padded else i
            for k, i in enumerate(at)
        ]

    result = x.view(shape, nearest)
    for k in padded:
        position = iota(shape, k) - widths[k][0]
        result = where((position >= 0) & (position < x.shape[k]), result, filler)
    return result


def dilated(x: Value, axis: int, step: int) -> Value:
    """`x` with `step - 1` zeros between neighbours along an axis."""
    if step == 1:
        return x
    shape = [(size - 1) * step + 1 if k == axis else size for k, size in enumerate(x.shape)]
    repeated = x.view(shape, lambda *at: [i // step if k == axis else i for k, i in enumerate(at)])
    return where(from_position(shape, lambda *at: at[axis] % step, INT64).equal(0), repeated, 0)


def matmul(a: Value, b: Value) -> Value:
    """Matrix products over the last two axes. The axes before them broadcast."""
    if min(a.rank, b.rank) < 2 or a.shape[-1] != b.shape[-2]:
        raise Invalid(f"cannot multiply {a} by {b}")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    (m, k), n = a.shape[-2:], b.shape[-1]
    if same(product(b.shape[:-2]), 1):  # one right-hand matrix: the batch is just more rows
        left, right = a.reshape([1, product(batch) * m, k]), b.reshape([1, k, n])
    else:
        left = a.broadcast([*batch, m, k]).reshape([product(batch), m, k])
        right = b.broadcast([*batch, k, n]).reshape([product(batch), k, n])
    return Value(build.contract(left.node, right.node)).reshape([*batch, m, n])
