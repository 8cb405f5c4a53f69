"""Reading by index. An index out of range gives zeros, wherever it is no error."""

from __future__ import annotations

from anygpu.ir.compose import concat, full, iota, item, literal, narrow, where, within
from anygpu.ir.dtypes import BOOL, INT64
from anygpu.ir.symbolic.sizes import Shape, Size, product
from anygpu.ir.value import Value, apply
from anygpu.tensorflow.lowerings.arguments import of_rank, scalar
from anygpu.tensorflow.lowerings.arrays.sequences import checked_lengths
from anygpu.tensorflow.lowerings.arrays.shapes import with_new_axis
from anygpu.tensorflow.lowerings.data_errors import (
    check_below,
    check_elements,
    check_indices,
)
from anygpu.tensorflow.lowerings.registry import Static, lowers, require


def gather_along(x: Value, indices: Value, axis: Size, batch_dims: int) -> Value:
    axis = x.axis(axis)
    batch_dims += indices.rank if batch_dims < 0 else 0
    require(0 <= batch_dims <= min(axis, indices.rank), f"cannot have {batch_dims} batch axes")
    batch, picks = indices.shape[:batch_dims], indices.shape[batch_dims:]
    require(x.shape[:batch_dims] == batch, f"{x} and {indices} must have one batch shape")
    outer, extent, inner = x.shape[batch_dims:axis], x.shape[axis], x.shape[axis + 1 :]
    if batch_dims:  # the batch joins the indexed axis, and each example's indices move along it
        examples, rows, count = product(batch), product(outer), product(picks)
        table = x.reshape([examples, rows, extent, product(inner)]).transpose([1, 0, 2, 3])
        moved = indices.cast(INT64).reshape([examples, count]) + iota([examples, 1], 0) * extent
        taken = table.reshape([rows, examples * extent, product(inner)]).take(moved, 1)
        taken = taken.transpose([1, 0, 2, 3]).reshape([*batch, *outer, *picks, *inner])
    else:
        taken = x.take(indices, axis)
    valid = within(indices, extent).reshape([*batch, *[1] * len(outer), *picks, *[1] * len(inner)])
    return where(valid, taken, 0)


def checked_gather(x: Value, indices: Value, axis: Size, batch_dims: int) -> Value:
    taken = gather_along(x, indices, axis, batch_dims)
    if taken.size != 0:
        check_indices(indices, x.shape[x.axis(axis)])
    return taken


@lowers("GatherV2")
def gather_v2(x: Value, indices: Value, axis: Static, *, batch_dims: int) -> Value:
    return checked_gather(x, indices, scalar(axis), batch_dims)


@lowers("Gather")
def gather(x: Value, indices: Value) -> Value:
    return checked_gather(x, indices, 0, 0)


def check_coordinates(indices: Value, extents: Shape, bad_indices_policy: str) -> None:
    """The policy is an attribute of the ops that take coordinates."""
    if bad_indices_policy == "ERROR":
        check_below(indices, literal(extents, INT64), "indices")
    elif bad_indices_policy != "IGNORE":
        check_indices(indices, literal(extents, INT64))


def flat_positions(indices: Value, extents: Shape) -> tuple[Value, Value]:
    """The row-major offsets of the coordinates along the last axis, and which are in range."""
    picks = indices.shape[:-1]
    offset, valid = full(picks, 0, INT64), full(picks, True, BOOL)
    for k, extent in enumerate(extents):
        coordinate = narrow(indices, len(picks), k, 1).reshape(picks).cast(INT64)
        offset, valid = offset * extent + coordinate, valid & within(coordinate, extent)
    return offset, valid


@lowers("GatherNd")
def gather_nd(x: Value, indices: Value, *, bad_indices_policy: str = "") -> Value:
    require(x.rank and indices.rank and indices.shape[-1] <= x.rank, f"{indices} cannot index {x}")
    picks, depth = indices.shape[:-1], int(indices.shape[-1])
    require(x.size > 0 or product(picks) == 0, f"{x} has nothing to gather")
    check_coordinates(indices, x.shape[:depth], bad_indices_policy)
    offset, valid = flat_positions(indices, x.shape[:depth])
    taken = x.reshape([product(x.shape[:depth]), *x.shape[depth:]]).take(offset, 0)
    return where(valid.reshape([*picks, *[1] * (x.rank - depth)]), taken, 0)


@lowers("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, seq_dim: int, batch_dim: int) -> Value:
    pair = sorted({seq_dim, batch_dim})
    require(len(pair) == 2 and pair[0] >= 0 and pair[1] < x.rank, f"{x} lacks two axes {pair}")
    require(lengths.shape == (x.shape[batch_dim],), f"{lengths} does not fit the batch of {x}")
    # The two axes become neighbours, so that one index can count through both.
    start, others = pair[0], [k for k in range(x.rank) if k not in pair]
    order = [*others[:start], *pair, *others[start:]]
    moved, grid = x.transpose(order), [x.shape[k] for k in pair]
    length = checked_lengths(lengths, x.shape[seq_dim], "seq_lengths")
    length = length.reshape([lengths.size if k == batch_dim else 1 for k in pair])
    time = iota(grid, pair.index(seq_dim))
    at = [iota(grid, 0), iota(grid, 1)]
    at[pair.index(seq_dim)] = where(time < length, length - 1 - time, time)
    joined = moved.reshape([*moved.shape[:start], product(grid), *moved.shape[start + 2 :]])
    taken = joined.take(at[0] * grid[1] + at[1], start)
    return taken.transpose([order.index(k) for k in range(x.rank)])


@lowers("UnravelIndex")
def unravel_index(offsets: Value, shape: Value) -> Value:
    require(offsets.rank <= 1 and offsets.size > 0, f"{offsets} is not a list of offsets")
    sizes = [item(shape, k).cast(INT64) for k in range(int(of_rank(shape, 1).size))]
    require(sizes, "the shape has no axes")
    check_elements(shape, shape > 0, "dims", "must be positive")
    check_below(offsets, shape.cast(INT64).prod(), "indices")
    rest, coordinates = offsets.cast(INT64).reshape([1, *offsets.shape]), []
    for size in reversed(sizes):
        coordinates.append(apply("remainder", rest, size))
        rest = rest / size
    return concat(coordinates[::-1], 0).cast(offsets.dtype)


@lowers("OneHot")
def one_hot(indices: Value, depth: Static, on: Value, off: Value, *, axis: int) -> Value:
    require(axis >= -1, f"OneHot has no axis {axis}")
    spaced = with_new_axis(indices, axis).cast(INT64)
    along = spaced.axis(axis)
    shape = [scalar(depth) if k == along else size for k, size in enumerate(spaced.shape)]
    return where(iota(shape, along).equal(spaced), of_rank(on, 0), of_rank(off, 0))
