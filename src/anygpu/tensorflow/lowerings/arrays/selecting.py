"""Ops that keep some of their elements, so that the data decides the sizes of their results."""

from __future__ import annotations

from anygpu.ir.build import position_type
from anygpu.ir.compose import concat, full, iota, item, maximum, narrow, scatter, where
from anygpu.ir.dtypes import BOOL, INT32, INT64, DType
from anygpu.ir.library.ordering import argsort, numbered, placed, running, search, sort_keys
from anygpu.ir.loops import loop
from anygpu.ir.symbolic.sizes import Size, greatest, product
from anygpu.ir.value import Value, apply
from anygpu.tensorflow.lowerings.arguments import of_rank, vector
from anygpu.tensorflow.lowerings.data_errors import (
    check_below,
    check_elements,
)
from anygpu.tensorflow.lowerings.data_sizes import sized_by_data, with_sizes
from anygpu.tensorflow.lowerings.registry import Static, require


def _positions(numbers: Value, count: Size) -> Value:
    """Where the flags that `numbered` counted are."""
    return placed(iota(numbers.shape, 0, position_type(numbers.size)), numbers, count)


@sized_by_data("Where")
def nonzero(x: Value) -> list[Value]:
    require(1 <= x.rank <= 8, f"Where takes 1 to 8 axes, not {x}")
    total, numbers = numbered((x if x.dtype == BOOL else x.not_equal(0)).reshape([x.size]))

    def coordinates(count: Size, numbers: Value) -> list[Value]:
        flat = _positions(numbers, count).reshape([count, 1])
        columns = [
            apply("remainder", flat / product(x.shape[k + 1 :]), size).cast(INT64)
            for k, size in enumerate(x.shape)
        ]
        return [concat(columns, 1)]

    return with_sizes([total], coordinates, numbers)


def _sorted_rows(x: Value) -> Value:
    """An order in which equal rows are neighbours, the first of them first."""
    rows, width = x.shape
    if width == 1:
        return argsort(x.reshape([rows]))
    columns = x.transpose([1, 0])

    def by_column(iteration: Size, state: list[Value]) -> tuple[list[Value], list[Value]]:
        return [state[0].take(argsort(item(columns, iteration).take(state[0], 0)), 0)], []

    return loop(width, [iota([rows], 0, position_type(rows))], by_column)[0][0]


def first_occurrences(x: Value) -> Value:
    """For each row of a matrix, the position of the first that equals it. NaN equals nothing."""
    rows, order = x.shape[0], _sorted_rows(x)
    ordered, place = x.take(order, 0), iota([rows], 0, order.dtype)
    before = ordered.view(x.shape, lambda i, j: [greatest(i - 1, 0), j])
    starts = running(where(ordered.not_equal(before).max(1), place, 0), "maximum", 0)
    return placed(order.take(starts, 0), order, rows)


def _unique(x: Value, axis: int, dtype: DType, with_counts: bool) -> list[Value]:
    rows, others = x.shape[axis], [k for k in range(x.rank) if k != axis]
    slices = x.transpose([axis, *others]).reshape([rows, product(x.shape[k] for k in others)])
    first = first_occurrences(slices)
    total, numbers = numbered(first.equal(iota([rows], 0, first.dtype)))

    def fill(count: Size, numbers: Value, first: Value) -> list[Value]:
        labels = numbers.take(first, 0).cast(dtype)
        results = [x.take(_positions(numbers, count), axis), labels]
        if with_counts:
            tally = scatter(full([count, 1], 0, dtype), labels, full([rows, 1], 1, dtype), "add")
            results.append(tally.reshape([count]))
        return results

    return with_sizes([total], fill, numbers, first)


def _lower_unique(op: str, with_counts: bool) -> None:
    @sized_by_data(op)
    def unique(x: Value, *, out_idx: DType) -> list[Value]:
        return _unique(of_rank(x, 1), 0, out_idx, with_counts)

    @sized_by_data(f"{op}V2")
    def unique_slices(x: Value, axis: Static, *, out_idx: DType) -> list[Value]:
        require(len(axes := vector(axis)) <= 1, "Unique takes one axis, or none")
        if not axes:
            return unique(x, out_idx=out_idx)
        return _unique(x, x.axis(axes[0]), out_idx, with_counts)


_lower_unique("Unique", with_counts=False)
_lower_unique("UniqueWithCounts", with_counts=True)


@sized_by_data("ListDiff")
def list_difference(x: Value, y: Value, *, out_idx: DType) -> list[Value]:
    is_kept = full(of_rank(x, 1).shape, True, BOOL)
    if of_rank(y, 1).size != 0:
        ordered = y.take(argsort(y), 0)
        is_kept = ordered.take(search(sort_keys(ordered), sort_keys(x)), 0).not_equal(x)
    total, numbers = numbered(is_kept)

    def fill(count: Size, numbers: Value) -> list[Value]:
        positions = _positions(numbers, count)
        return [x.take(positions, 0), positions.cast(out_idx)]

    return with_sizes([total], fill, numbers)


@sized_by_data("DynamicPartition")
def partition(x: Value, labels: Value, *, num_partitions: int) -> list[Value]:
    require(x.shape[: labels.rank] == labels.shape, f"{labels} does not label the slices of {x}")
    slices, flat = x.reshape([labels.size, *x.shape[labels.rank :]]), labels.reshape([labels.size])
    order = argsort(flat)
    edges = search(flat.take(order, 0), iota([num_partitions + 1], 0, INT32))
    starts, ends = (narrow(edges, 0, k, num_partitions) for k in range(2))
    check_below(labels, num_partitions, "partitions")

    def fill(count: Size, start: Size, order: Value) -> list[Value]:
        return [slices.take(order.take(iota([count], 0) + start, 0), 0)]

    return with_sizes([ends - starts, starts], fill, order)


@sized_by_data("ParallelDynamicStitch")
def stitch(indices: list[Value], data: list[Value]) -> list[Value]:
    """The last row for a position wins, and a position without one gets zeros."""
    row = data[0].shape[indices[0].rank :]
    for index, x in zip(indices, data, strict=True):
        require(x.shape == (*index.shape, *row), f"{x} does not fit the indices {index}")
    flat = [index.reshape([index.size]) for index in indices]
    targets, width = concat(flat, 0), product(row)
    rows = concat([x.reshape([i.size, width]) for x, i in zip(data, flat, strict=True)], 0)

    check_elements(targets, targets >= 0, "indices", "must not be negative")

    def fill(count: Size) -> list[Value]:
        empty = full([count, width], 0, rows.dtype)
        return [scatter(empty, targets, rows, "replace").reshape([count, *row])]

    return with_sizes([maximum(targets.max().cast(INT64) + 1, 0)], fill)
