"""Reductions over axes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from anygpu.ir.compose import iota, sqrt, where
from anygpu.ir.dtypes import BOOL, FLOATS, INT32, INT64, LARGEST, UINT8, UINT64, DType
from anygpu.ir.symbolic.sizes import product
from anygpu.ir.value import Value
from anygpu.tensorflow.lowerings.arguments import distinct_axes, scalar
from anygpu.tensorflow.lowerings.registry import Static, lowers, require


def _lower_reduction(ops: str, reduction: Callable[..., Value]) -> None:
    @lowers(*ops.split())
    def reduce(x: Value, axes: Static, *, keep_dims: bool) -> Value:
        return reduction(x, distinct_axes(x, axes), keep_dims)


def _mean(x: Value, axes: list[int], keepdims: bool) -> Value:
    # Integers are summed in 64 bits, so that a mean within range does not overflow on the way.
    wide = x.widened() if x.dtype in FLOATS else x.cast(UINT64 if x.dtype.kind == "u" else INT64)
    return (wide.sum(axes, keepdims) / product(x.shape[k] for k in axes)).cast(x.dtype)


_lower_reduction("Sum", Value.sum)
_lower_reduction("Prod", Value.prod)
_lower_reduction("Min All", Value.min)
_lower_reduction("Max Any", Value.max)
_lower_reduction("Mean", _mean)


@lowers("EuclideanNorm", when=lambda attributes: attributes["T"] in FLOATS)
def euclidean_norm(x: Value, axes: Static, *, keep_dims: bool) -> Value:
    wide = x.widened()
    return sqrt((wide * wide).sum(distinct_axes(x, axes), keep_dims))


def _first_extreme(x: Value, axis: Static, largest: bool) -> Value:
    along = x.axis(scalar(axis))
    last = int(np.iinfo(np.int32).max)
    require(0 < x.shape[along] <= last, f"axis {along} of {x} is empty or too long")
    if x.dtype in FLOATS:  # the CPU starts from the worst finite number, which NaN never beats
        limit, x = LARGEST[x.dtype], x.widened()
        x = where(x > -limit, x, -limit) if largest else where(x < limit, x, limit)
    elif x.dtype == BOOL:
        x = x.cast(UINT8)
    extreme = (x.max if largest else x.min)(along, keepdims=True)
    return where(x.equal(extreme), iota(x.shape, along, INT32), last).min(along)


@lowers("ArgMax")
def arg_max(x: Value, axis: Static, *, output_type: DType) -> Value:
    return _first_extreme(x, axis, largest=True).cast(output_type)


@lowers("ArgMin")
def arg_min(x: Value, axis: Static, *, output_type: DType) -> Value:
    return _first_extreme(x, axis, largest=False).cast(output_type)
