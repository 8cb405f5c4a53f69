"""Writing by index. An index out of range is ignored, wherever it is no error."""

from __future__ import annotations

from anygpu.ir.build import neutral
from anygpu.ir.compose import full, iota, literal, scatter, where
from anygpu.ir.dtypes import BOOL, FLOATS, INT64, LARGEST, DType
from anygpu.ir.symbolic.sizes import product
from anygpu.ir.value import Value, apply
from anygpu.tensorflow.lowerings.arguments import of_rank, single, vector
from anygpu.tensorflow.lowerings.arrays.gathers import check_coordinates, flat_positions
from anygpu.tensorflow.lowerings.arrays.repeats import shifted
from anygpu.tensorflow.lowerings.arrays.variables import read
from anygpu.tensorflow.lowerings.data_errors import (
    check_below,
    check_elements,
    check_indices,
    check_segment_ids,
)
from anygpu.tensorflow.lowerings.registry import Static, Variable, lowers, require

_FUNCTIONS = {
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Div": "divide",
    "Min": "minimum",
    "Max": "maximum",
    "Update": "replace",
}


def combined(x: Value, depth: int, indices: Value, updates: Value, function: str) -> Value:
    """Each index counts through the first `depth` axes of `x`, and has one slice of `updates`."""
    width = product(x.shape[depth:])
    table = x.reshape([product(x.shape[:depth]), width])
    indices, rows = indices.reshape([indices.size]), updates.reshape([indices.size, width])
    if function == "subtract":
        function, rows = "add", -rows
    if x.dtype == BOOL and function == "add":
        function = "maximum"
    if function == "divide":
        rows = rows.widened()
        divisors = scatter(full(table.shape, 1, rows.dtype), indices, rows, "multiply")
        return (table.widened() / divisors).cast(x.dtype).reshape(x.shape)
    return scatter(table, indices, rows, function).reshape(x.shape)


def _of_no_elements(function: str, dtype: DType) -> object:
    """An empty segment's minimum and maximum are finite."""
    if dtype in FLOATS and function in ("minimum", "maximum"):
        return LARGEST[dtype] * (1 if function == "minimum" else -1)
    return neutral(function, dtype)


def _lower_segments(name: str, function: str) -> None:
    @lowers(f"UnsortedSegment{name}")
    def segments(data: Value, ids: Value, count: Static) -> Value:
        require(data.shape[: ids.rank] == ids.shape, f"{ids} does not label the slices of {data}")
        shape = [single(count), *data.shape[ids.rank :]]
        empty = full(shape, _of_no_elements(function, data.dtype), data.dtype)
        if data.size != 0:
            check_segment_ids(ids, shape[0])
        return combined(empty, 1, ids, data, function)


def _lower_rows(name: str) -> None:
    @lowers(f"ResourceScatter{name}")
    def update_rows(variable: Variable, indices: Value, updates: Value) -> None:
        x = read(variable, dtype=updates.dtype)
        require(x.rank, "a scalar has no rows to update")
        shape = (*indices.shape, *x.shape[1:])
        require(updates.shape in ((), shape), f"{updates} does not update {x} at {indices}")
        check_indices(indices, x.shape[0])
        if name == "Div" and indices.size != 0:
            check_elements(updates, updates.not_equal(0), "updates", "must not be 0")
        variable.assign(combined(x, 1, indices, updates.broadcast(shape), _FUNCTIONS[name]))


def _at_coordinates(x: Value, indices: Value, updates: Value, function: str, policy: str) -> Value:
    require(x.rank and indices.rank and updates.rank, "scalars cannot be scattered")
    if indices.size == 0 and updates.size == 0:
        return x
    require(x.size > 0, f"{x} has nothing to update")
    require(indices.rank >= 2, f"{indices} is not a list of coordinates")
    depth = int(indices.shape[-1])
    fits = 1 <= depth <= x.rank and updates.shape == (*indices.shape[:-1], *x.shape[depth:])
    require(fits, f"{updates} does not update {x} at {indices}")
    check_coordinates(indices, x.shape[:depth], policy)
    position, valid = flat_positions(indices, x.shape[:depth])
    return combined(x, depth, where(valid, position, -1), updates, function)


@lowers("ScatterNd")
def scatter_nd(
    indices: Value, updates: Value, shape: Static, *, bad_indices_policy: str = ""
) -> Value:
    zeros = full(vector(shape), 0, updates.dtype)
    return _at_coordinates(zeros, indices, updates, "add", bad_indices_policy)


@lowers("SparseToDense")
def sparse_to_dense(
    indices: Value, shape: Static, values: Value, default: Value, *, validate_indices: bool
) -> Value:
    """Unless the indices are validated, they may have any order, and the last repeat wins."""
    require(indices.rank <= 2, f"{indices} is not a list of coordinates")
    count, depth = (*indices.shape, 1, 1)[:2]
    extents = tuple(vector(shape, int(depth)))
    require(values.shape in ((), (count,)), f"{values} does not fit {indices}")
    dense = of_rank(default, 0).broadcast(extents)
    coordinates = indices.reshape([count, len(extents)])
    check_below(coordinates, literal(extents, INT64), "sparse_indices")
    offsets, _ = flat_positions(coordinates, extents)
    if validate_indices:
        rises = (offsets > shifted(offsets)) | iota([count], 0).equal(0)
        rule = "the indices must be sorted and distinct; `tf.sparse.reorder` sorts them"
        check_elements(offsets, rises, "the flat position of sparse_indices", rule)
    function = "place" if validate_indices else "replace"
    return combined(dense, dense.rank, offsets, values.broadcast([count]), function)


@lowers("ScatterNdNonAliasingAdd")
def add_at_coordinates(
    x: Value, indices: Value, updates: Value, *, bad_indices_policy: str = ""
) -> Value:
    return _at_coordinates(x, indices, updates, "add", bad_indices_policy)


def _lower_in_place(name: str) -> None:
    @lowers(f"Inplace{name}")
    def updated(x: Value, rows: Value, updates: Value) -> Value:
        fits = x.rank and rows.rank == 1 and updates.shape == (rows.size, *x.shape[1:])
        require(fits, f"{updates} does not update {x} at {rows}")
        wrapped = apply("remainder", rows.cast(INT64), x.shape[0])
        wrapped = where(wrapped < 0, wrapped + x.shape[0], wrapped)
        return combined(x, 1, wrapped, updates, _FUNCTIONS[name])


def _lower_coordinates(name: str) -> None:
    @lowers(f"TensorScatter{name}")
    def updated(x: Value, indices: Value, updates: Value, *, bad_indices_policy: str = "") -> Value:
        return _at_coordinates(x, indices, updates, _FUNCTIONS[name], bad_indices_policy)

    @lowers(f"ResourceScatterNd{name}")
    def update(
        variable: Variable, indices: Value, updates: Value, *, bad_indices_policy: str = ""
    ) -> None:
        x = read(variable, dtype=updates.dtype)
        variable.assign(updated(x, indices, updates, bad_indices_policy=bad_indices_policy))


for _name in ("Add", "Sub", "Update"):
    _lower_in_place(_name)
_lower_segments("Sum", "add")
_lower_segments("Prod", "multiply")
_lower_segments("Min", "minimum")
_lower_segments("Max", "maximum")
for _name in _FUNCTIONS:
    _lower_rows(_name)
for _name in ("Add", "Sub", "Min", "Max", "Update"):
    _lower_coordinates(_name)
