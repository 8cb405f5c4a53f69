"""Ops that pass tensors on, describe their shapes, or make tensors from shapes."""

from __future__ import annotations

import math

import numpy as np

from anygpu.ir.compose import concat, from_position, full, iota, literal, where
from anygpu.ir.dtypes import INT32, INT64, INTEGERS, Array, DType, computed_in
from anygpu.ir.symbolic.sizes import Size, ceil_div, product
from anygpu.ir.value import Value, broadcast_shapes
from anygpu.tensorflow.lowerings.arguments import of_rank, scalar, single, vector
from anygpu.tensorflow.lowerings.registry import Shaped, Static, lowers, require
from anygpu.tensorflow.lowerings.summed_axes import SummedAxes

_STITCHED_ROWS = 1024  # the order of the rows is written into the kernel's source


@lowers("Const")
def const(*, value: Array, dtype: DType) -> Value:
    bits = value.reshape(-1).view(f"u{dtype.itemsize}")  # as numbers, 0 and -0 would be equal
    if value.size and (bits == bits[0]).all():
        return full(value.shape, value.flat[0], dtype)
    return literal(value.astype(computed_in(dtype)), dtype)


@lowers("NoOp")
def no_op() -> None:
    return None


@lowers("Identity", "StopGradient", "PreventGradient", "Snapshot", "DeepCopy")
@lowers("GuaranteeConst")
def identity(x: Value) -> Value:
    return x


@lowers("IdentityN")
def identity_n(xs: list[Value]) -> list[Value]:
    return xs


@lowers("EnsureShape")
def ensure_shape(x: Value, *, shape: list[int] | None) -> Value:
    if shape is not None:
        pairs = zip(shape, of_rank(x, len(shape)).shape, strict=True)
        require(all(want in (-1, size) for want, size in pairs), f"{x} is not of shape {shape}")
    return x


@lowers("Reshape")
def reshape(x: Value, shape: Static) -> Value:
    require(shape.ndim <= 1, "a shape must be a vector")
    sizes = list(shape.flat)
    if -1 in sizes:
        unknown = sizes.index(-1)
        others = sizes[:unknown] + sizes[unknown + 1 :]
        require(all(size >= 0 for size in others), f"cannot reshape {x} to {sizes}")
        # Where the new shape has a 0, TensorFlow infers the size from the sizes that are not 0.
        total = product(size for size in x.shape if size != 0) if 0 in others else x.size
        sizes[unknown] = total // product(size for size in others if size != 0)
        require(total == product(size for size in sizes if size != 0) or total == 0, "no size fits")
    return x.reshape(sizes)


@lowers("Squeeze")
def squeeze(x: Value, *, squeeze_dims: list[int]) -> Value:
    dropped = [x.axis(k) for k in squeeze_dims] or [k for k in range(x.rank) if x.shape[k] == 1]
    require(all(x.shape[k] == 1 for k in dropped), f"cannot squeeze axes {dropped} of {x}")
    return x.reshape([size for k, size in enumerate(x.shape) if k not in dropped])


def with_new_axis(x: Value, axis: int) -> Value:
    require(-x.rank - 1 <= axis <= x.rank, f"cannot give {x} an axis {axis}")
    axis %= x.rank + 1
    return x.reshape([*x.shape[:axis], 1, *x.shape[axis:]])


@lowers("ExpandDims")
def expand_dims(x: Value, axis: Static) -> Value:
    return with_new_axis(x, int(single(axis)))


def sizes_as(sizes: list[Size], dtype: DType) -> Value:
    require(dtype == INT64 or all(size < 2**31 for size in sizes), f"{sizes} overflows {dtype}")
    return literal(sizes, dtype)


@lowers("Shape")
def shape_of(x: Shaped, *, out_type: DType) -> Value:
    return sizes_as(list(x.shape), out_type)


@lowers("ShapeN")
def shapes_of(xs: list[Shaped], *, out_type: DType) -> list[Value]:
    return [shape_of(x, out_type=out_type) for x in xs]


@lowers("Size")
def size_of(x: Shaped, *, out_type: DType) -> Value:
    return sizes_as([x.size], out_type).reshape([])


@lowers("Rank")
def rank_of(x: Shaped) -> Value:
    return full([], x.rank, INT32)


@lowers("ZerosLike")
def zeros_like(x: Shaped) -> Value:
    return full(x.shape, 0, x.dtype)


@lowers("OnesLike")
def ones_like(x: Shaped) -> Value:
    return full(x.shape, 1, x.dtype)


@lowers("Fill")
def fill(shape: Static, value: Value) -> Value:
    require(shape.ndim <= 1 and value.rank <= 1, "Fill takes a vector of sizes and a scalar")
    return value.reshape([]).broadcast(list(shape.flat))


@lowers("Empty")
def empty(shape: Static, *, dtype: DType) -> Value:
    return full(vector(shape), 0, dtype)


@lowers("Range")
def number_range(start: Static, limit: Static, delta: Static, *, Tidx: DType) -> Value:
    first, end, step = single(start), single(limit), single(delta)
    require(step != 0 and (first <= end if step > 0 else first >= end), "the range never ends")
    if Tidx in INTEGERS:
        length = ceil_div(end - first, step) if step > 0 else ceil_div(first - end, -step)
        return from_position([length], lambda i: first + i * step, Tidx)
    with np.errstate(all="ignore"):
        steps = abs((Tidx.type(end) - Tidx.type(first)) / Tidx.type(step))
    require(float(steps) < 2**63, "the range never ends")
    return iota([math.ceil(float(steps))], 0, Tidx) * step + first


@lowers("LinSpace")
def evenly_spaced(start: Value, stop: Value, num: Static) -> Value:
    start, stop, count = of_rank(start, 0), of_rank(stop, 0), scalar(num)
    require(count > 0, "there must be at least one point")
    if count == 1:
        return start.reshape([1])
    position = iota([count], 0)
    inner = start + (stop - start) / (count - 1) * position.cast(start.dtype)
    return where(position.equal(count - 1), stop, inner)


def _broadcast_of(a: list[Size], b: list[Size]) -> tuple[Size, ...]:
    require(all(size >= 0 for size in a + b), f"{a} or {b} has a negative size")
    return broadcast_shapes(tuple(a), tuple(b))


@lowers("BroadcastArgs")
def broadcast_args(a: Static, b: Static, *, T: DType) -> Value:
    return literal(_broadcast_of(vector(a), vector(b)), T)


@lowers("BroadcastGradientArgs")
def broadcast_gradient_args(a: Static, b: Static, *, T: DType) -> list[Value]:
    shapes = vector(a), vector(b)
    whole = _broadcast_of(*shapes)
    return [SummedAxes(tuple(x), whole, T, lambda: shapes[0] != shapes[1]) for x in shapes]


@lowers("ConcatOffset")
def concat_offset(axis: Static, shapes: list[Static], *, shape_type: DType) -> list[Value]:
    first, along = vector(shapes[0]), int(scalar(axis))
    require(-len(first) <= along < len(first), f"shape {first} has no axis {along}")
    along %= len(first)
    offset: list[Size] = [0] * len(first)
    offsets = []
    for shape in shapes:
        sizes = vector(shape, len(first))
        fits = all(k == along or size == first[k] for k, size in enumerate(sizes))
        require(fits, f"cannot join shapes {first} and {sizes} along axis {along}")
        offsets.append(literal(offset, shape_type))
        offset[along] += sizes[along]
    return offsets


@lowers("InvertPermutation")
def invert_permutation(order: Static, *, T: DType) -> Value:
    listed = [int(k) for k in vector(order)]
    require(sorted(listed) == list(range(len(listed))), f"{listed} is not a permutation")
    return literal(np.argsort(listed), T)


@lowers("DynamicStitch")
def dynamic_stitch(indices: list[Static], data: list[Value]) -> Value:
    require(sum(index.size for index in indices) <= _STITCHED_ROWS, "too many rows to stitch")
    row, pieces = data[0].shape[indices[0].ndim :], []
    for index, x in zip(indices, data, strict=True):
        require(x.shape == (*index.shape, *row), f"{x} does not fit indices of shape {index.shape}")
        pieces.append(x.reshape([index.size, *row]))
    targets = [int(target) for index in indices for target in index.flat]
    source = {target: k for k, target in enumerate(targets)}  # the last row for a target wins
    require(sorted(source) == list(range(len(source))), "the indices must cover the result")
    return concat(pieces, 0).take(literal([source[k] for k in sorted(source)], INT64), 0)
