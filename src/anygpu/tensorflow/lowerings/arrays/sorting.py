"""Sorting, searching what is sorted, and counting into bins."""

from __future__ import annotations

import numpy as np

from anygpu.ir.compose import (
    full,
    iota,
    item,
    literal,
    maximum,
    minimum,
    narrow,
    scatter,
    where,
    within,
)
from anygpu.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType
from anygpu.ir.library.ordering import argsort, search, take_in_rows
from anygpu.ir.symbolic.sizes import Size
from anygpu.ir.value import Value
from anygpu.tensorflow.lowerings.arguments import of_rank, require_shape, scalar
from anygpu.tensorflow.lowerings.data_errors import (
    check_elements,
)
from anygpu.tensorflow.lowerings.math.elementwise import is_finite
from anygpu.tensorflow.lowerings.networks.losses import in_top_k
from anygpu.tensorflow.lowerings.registry import Static, lowers, require


@lowers("TopKV2")
def top_k(x: Value, count: Static, *, index_type: DType) -> list[Value]:
    k = scalar(count)
    require(x.rank and 0 <= k <= x.shape[-1], f"{x} has no {k} largest elements in a row")
    require(x.shape[-1] - 1 <= np.iinfo(index_type).max, f"{index_type} cannot index {x}")
    order = argsort(x, descending=True, count=k)
    return [take_in_rows(x, order), order.cast(index_type)]


@lowers("InTopK")
def in_top_k_v1(scores: Value, targets: Value, *, k: int) -> Value:
    return in_top_k(scores, targets, full([], k, targets.dtype))


@lowers("NthElement")
def nth_element(x: Value, n: Static, *, reverse: bool) -> Value:
    place = scalar(n)
    require(x.rank and 0 <= place < x.shape[-1], f"the rows of {x} have no element {place}")
    position = narrow(argsort(x, reverse, place + 1), x.rank - 1, place, 1)
    return take_in_rows(x, position).reshape(x.shape[:-1])


def _lower_bound(op: str, after_equals: bool) -> None:
    @lowers(op)
    def bound(ordered: Value, values: Value, *, out_type: DType) -> Value:
        rows = of_rank(ordered, 2).shape[0]
        require(of_rank(values, 2).shape[0] == rows, f"{values} does not have {rows} rows")
        return search(ordered, values, after_equals).cast(out_type)


_lower_bound("LowerBound", after_equals=False)
_lower_bound("UpperBound", after_equals=True)


def _counted(bins: Value, weights: Value, count: Size, function: str = "add") -> Value:
    """Bins that are out of range are left out."""
    column, empty = weights.reshape([bins.size, 1]), full([count, 1], 0, weights.dtype)
    return scatter(empty, bins.reshape([bins.size]), column, function).reshape([count])


@lowers("Bincount")
def bincount(bins: Value, size: Static, weights: Value) -> Value:
    return dense_bincount(bins.reshape([bins.size]), size, _flat_weights(weights, bins))


def _flat_weights(weights: Value, bins: Value) -> Value:
    require(weights.size == 0 or weights.shape == bins.shape, f"{weights} cannot weigh {bins}")
    return weights.reshape([weights.size])


@lowers("DenseBincount")
def dense_bincount(
    bins: Value, size: Static, weights: Value, *, binary_output: bool = False
) -> Value:
    count, weights = scalar(size), _flat_weights(weights, bins)
    require(bins.rank <= 2 and count >= 0, f"cannot count {bins} into {count} bins")
    check_elements(bins, bins >= 0, "input", "must not be negative")
    if binary_output or weights.size == 0:  # a float32 would stop counting at 2**24
        own = full(bins.shape, 1, INT64 if bins.size >= 2**31 else INT32)
    else:
        own = weights
    rows, lead = (bins.shape[0], bins.shape[:1]) if bins.rank == 2 else (1, ())
    if lead:
        bins = where(within(bins, count), bins.cast(INT64) + iota(bins.shape, 0) * count, -1)
    totals = _counted(bins, own, rows * count, "replace" if binary_output else "add")
    return totals.cast(weights.dtype).reshape([*lead, count])


@lowers("Bucketize")
def bucketize(x: Value, *, boundaries: list[float]) -> Value:
    require(boundaries == sorted(boundaries), "the boundaries must be sorted")
    compared = FLOAT64 if x.dtype == FLOAT64 else FLOAT32
    edges, flat = literal(boundaries, compared), x.cast(compared).reshape([x.size])
    return search(edges, flat, after_equals=True).cast(INT32).reshape(x.shape)


@lowers("HistogramFixedWidth")
def histogram(x: Value, limits: Value, bins: Static, *, dtype: DType) -> Value:
    """In float64, as on the CPU: its rounding decides the bin of a value on an edge."""
    require_shape("value_range", limits, (2,))
    count, x = scalar(bins), x.cast(FLOAT64)
    require(count > 0, "the number of bins must be positive")
    low, high = (item(limits, k).cast(FLOAT64) for k in range(2))
    check_elements(item(limits, 1), low < high, "value_range[1]", "must exceed value_range[0]")
    check_elements(limits, is_finite(limits.cast(FLOAT64)), "value_range", "must be finite")
    check_elements(x, x.equal(x), "values", "must be a number")
    places = minimum((maximum(x, low) - low) / (high / count - low / count), count - 1)
    return _counted(places.cast(INT32), full(x.shape, 1, dtype), count)
