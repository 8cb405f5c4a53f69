"""Reductions over sorted segments. The last id gives the size."""

from __future__ import annotations

from collections.abc import Callable

from anygpu.ir.build import neutral
from anygpu.ir.compose import full, iota, maximum, narrow, sqrt, where
from anygpu.ir.dtypes import INT32, INT64
from anygpu.ir.library.ordering import argsort, running
from anygpu.ir.symbolic.sizes import Size
from anygpu.ir.value import Value
from anygpu.tensorflow.lowerings.arguments import of_rank, require_one_shape, scalar
from anygpu.tensorflow.lowerings.arrays.gathers import gather_along
from anygpu.tensorflow.lowerings.arrays.repeats import shifted
from anygpu.tensorflow.lowerings.arrays.scatters import combined
from anygpu.tensorflow.lowerings.data_errors import (
    check_below,
    check_elements,
)
from anygpu.tensorflow.lowerings.data_sizes import sized_by_data, with_sizes
from anygpu.tensorflow.lowerings.registry import Static, lowers, require

Divisor = Callable[[Value], Value] | None  # from the sizes of the segments


def _as_column(x: Value, like: Value) -> Value:
    return x.reshape([x.size, *[1] * (like.rank - 1)])


def _sizes(ids: Value, count: Size) -> Value:
    return combined(full([count], 0, INT32), 1, ids, full(ids.shape, 1, INT32), "add")


def _reduced(rows: Value, ids: Value, count: Size, function: str) -> Value:
    start = full([count, *rows.shape[1:]], neutral(function, rows.dtype), rows.dtype)
    totals = combined(start, 1, ids, rows, function)
    if function in ("minimum", "maximum"):
        return where(_as_column(_sizes(ids, count), rows) > 0, totals, 0)
    return totals


def _divided(totals: Value, ids: Value, divisor: Divisor) -> Value:
    if divisor is None:
        return totals
    sizes = maximum(_sizes(ids, totals.shape[0]), 1)
    return totals / _as_column(divisor(sizes.cast(totals.dtype)), totals)


def _check_order(ids: Value) -> None:
    least = maximum(shifted(ids), 0)
    rule = "must be at least {}: ids are sorted, and not negative"
    check_elements(ids, ids >= least, "segment_ids", rule, least)


def _with_count(ids: Value, fill: Callable[[Size], Value]) -> list[Value]:
    if of_rank(ids, 1).size == 0:
        return [fill(0)]
    _check_order(ids)
    last = narrow(ids, 0, ids.size - 1, 1).cast(INT64)
    return with_sizes([last + 1], lambda count: [fill(count)])


def _lower_sorted(name: str, function: str, divisor: Divisor = None) -> None:
    @sized_by_data(f"Segment{name}")
    def segments(data: Value, ids: Value) -> list[Value]:
        require(data.rank and ids.shape == data.shape[:1], f"{ids} does not label {data}")
        return _with_count(
            ids,
            lambda count: _divided(_reduced(data.widened(), ids, count, function), ids, divisor),
        )


def _lower_sparse(name: str, divisor: Divisor) -> None:
    def pooled(data: Value, indices: Value, ids: Value, count: Size) -> Value:
        rows = gather_along(data, indices, 0, 0).widened()
        check_below(indices, data.shape[0], "indices")
        return _divided(_reduced(rows, ids, count, "add"), ids, divisor)

    def shares(dy: Value, indices: Value, ids: Value, rows: Size) -> Value:
        require_one_shape(of_rank(indices, 1), ids)
        require(dy.rank, "a scalar has no segments")
        check_below(ids, dy.shape[0], "segment_ids")
        check_below(indices, rows, "indices")
        return gather_along(_divided(dy.widened(), ids, divisor), ids, 0, 0)

    @sized_by_data(f"SparseSegment{name}")
    def forward(data: Value, indices: Value, ids: Value) -> list[Value]:
        require_one_shape(of_rank(indices, 1), ids)
        require(data.rank, "a scalar has no rows")
        return _with_count(ids, lambda count: pooled(data, indices, ids, count))

    @lowers(f"SparseSegment{name}WithNumSegments")
    def counted(data: Value, indices: Value, ids: Value, count: Static) -> Value:
        require_one_shape(of_rank(indices, 1), ids)
        _check_order(ids)
        check_below(ids, scalar(count), "segment_ids")
        return pooled(data, indices, ids, scalar(count))

    @lowers(f"SparseSegment{name}Grad")
    def gradient(dy: Value, indices: Value, ids: Value, rows: Static) -> Value:
        return _reduced(shares(dy, indices, ids, scalar(rows)), indices, scalar(rows), "add")

    @sized_by_data(f"SparseSegment{name}GradV2")
    def sparse_gradient(dy: Value, indices: Value, ids: Value, rows: Static) -> list[Value]:
        each = shares(dy, indices, ids, scalar(rows))
        if indices.size == 0:
            return [each, indices]
        order = argsort(indices)
        ordered = indices.take(order, 0)
        starts = ordered.not_equal(shifted(ordered)) | iota(indices.shape, 0).equal(0)
        groups = running(starts.cast(order.dtype), "add", 0) - 1

        def fill(count: Size, order: Value, groups: Value) -> list[Value]:
            distinct = combined(
                full([count], 0, indices.dtype), 1, groups, indices.take(order, 0), "replace"
            )
            return [_reduced(each.take(order, 0), groups, count, "add"), distinct]

        return with_sizes([groups.max() + 1], fill, order, groups)


_lower_sorted("Sum", "add")
_lower_sorted("Prod", "multiply")
_lower_sorted("Min", "minimum")
_lower_sorted("Max", "maximum")
_lower_sorted("Mean", "add", lambda size: size)
_lower_sparse("Sum", None)
_lower_sparse("Mean", lambda size: size)
_lower_sparse("SqrtN", sqrt)
