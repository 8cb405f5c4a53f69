"""Ops on complex numbers that a real lowering serves: moves, sums and products of tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from anygpu.ir.compose import iota, narrow, pad, sqrt
from anygpu.ir.dtypes import COMPLEX64, COMPLEX128, FLOAT64, UINT64, DType
from anygpu.ir.library.complex import PART_TYPES, Complex, bits_of, unpacked
from anygpu.ir.symbolic.sizes import greatest, product
from anygpu.ir.value import Value
from anygpu.tensorflow.lowerings.arguments import distinct_axes, scalar
from anygpu.tensorflow.lowerings.arrays import (  # noqa: F401  (reused by name)
    diagonals,
    gathers,
    rearranging,
    scatters,
    segments,
    selecting,
    shapes,
    slices,
    variables,
)
from anygpu.tensorflow.lowerings.images import blocks, patches  # noqa: F401
from anygpu.tensorflow.lowerings.math import (  # noqa: F401
    elementwise,
    products,
    reductions,
    samplers,
    scans,
)
from anygpu.tensorflow.lowerings.networks import activations  # noqa: F401
from anygpu.tensorflow.lowerings.registry import (
    COMPLEX_LOWERINGS,
    LOWERINGS,
    Generator,
    Shaped,
    Static,
    Variable,
    lowers,
    lowers_complex,
    require,
)

# These move elements or write zeros, whatever the bits mean.
_MOVING = """AssignVariableOp BroadcastTo Concat ConcatV2 Const DeepCopy DepthToSpace Diag DiagPart
    Empty EnsureShape ExpandDims ExtractImagePatches Fill Gather GatherNd GatherV2 GuaranteeConst
    Identity InplaceUpdate MatrixBandPart MatrixDiag MatrixDiagPart MatrixDiagPartV2
    MatrixDiagPartV3 MatrixDiagV2 MatrixDiagV3 MatrixSetDiag MatrixSetDiagV2 MatrixSetDiagV3
    MirrorPad OneHot Pack Pad PadV2 PreventGradient ReadVariableOp Reshape ResourceGather
    ResourceGatherNd ResourceScatterNdUpdate ResourceScatterUpdate ResourceStridedSliceAssign
    Reverse ReverseSequence ReverseV2 Roll Select SelectV2 Slice Snapshot SpaceToDepth
    SparseToDense Split SplitV Squeeze StopGradient StridedSlice StridedSliceGrad
    TensorScatterUpdate TensorStridedSliceUpdate Tile Transpose Unpack ZerosLike"""

# These act on each part alone.
_LINEAR = """Add AddN AddV2 AssignAddVariableOp AssignSubVariableOp BiasAdd BiasAddGrad BiasAddV1
    ClipByValue Cumsum InplaceAdd InplaceSub Mean MirrorPadGrad Neg ResourceScatterAdd
    ResourceScatterNdAdd ResourceScatterNdSub ResourceScatterSub ScatterNd ScatterNdNonAliasingAdd
    Sub Sum TensorScatterAdd TensorScatterSub UnsortedSegmentSum"""


def _mapped(x: Any, function: Callable[[Complex], Value]) -> Any:
    if isinstance(x, list):
        return [_mapped(y, function) for y in x]
    return function(x) if isinstance(x, Complex) else x


def _on_bits(real: Callable[..., Any], *inputs: Any, **attributes: Any) -> Any:
    def held(attribute: Any) -> Any:
        if isinstance(attribute, np.ndarray):
            return bits_of(attribute)
        return UINT64 if attribute is COMPLEX64 else attribute

    given = (_mapped(x, Complex.packed) for x in inputs)
    return real(*given, **{name: held(x) for name, x in attributes.items()})


def _by_parts(real: Callable[..., Any], *inputs: Any, **attributes: Any) -> Any:
    updated = [x for x in inputs if isinstance(x, Variable)]

    def of(part: Callable[[Any], Any]) -> tuple[Any, list[Value]]:
        def own(attribute: Any) -> Any:
            if isinstance(attribute, np.dtype):
                return PART_TYPES.get(attribute, attribute)
            return np.array(part(attribute)) if isinstance(attribute, np.ndarray) else attribute

        halves = {x: Variable(part(unpacked(x.value))) for x in updated}
        given = (halves[x] if isinstance(x, Variable) else _mapped(x, part) for x in inputs)
        results = real(*given, **{name: own(x) for name, x in attributes.items()})
        return results, [x.value for x in halves.values()]

    (first, real_parts), (second, imag_parts) = of(lambda z: z.real), of(lambda z: z.imag)
    if first is None:  # an op either updates its variable or has results
        for variable, z in zip(updated, map(Complex, real_parts, imag_parts), strict=True):
            variable.assign(z.packed())
        return None
    return Complex(first, second) if isinstance(first, Value) else list(map(Complex, first, second))


def _moved(real: Callable[..., Any], *inputs: Any, **attributes: Any) -> Any:
    is_wide = any(x is COMPLEX128 for x in attributes.values())
    return (_by_parts if is_wide else _on_bits)(real, *inputs, **attributes)


def _measured(real: Callable[..., Any], *inputs: Any, **attributes: Any) -> Any:
    return real(*(_mapped(x, lambda z: z.real) for x in inputs), **attributes)


def _lower_through(ops: str, way: Callable[..., Any]) -> None:
    """The way sees all attributes, and the real lowering only its own."""
    for op in ops.split():
        real = LOWERINGS[op]

        def own(*inputs: Any, real: Any = real, **attributes: Any) -> Any:
            names = attributes if real.attributes is None else real.attributes
            return real.function(*inputs, **{k: x for k, x in attributes.items() if k in names})

        COMPLEX_LOWERINGS[op] = replace(real, function=functools.partial(way, own), attributes=None)


def _multiplied(real: Callable[..., Any], a: Complex, b: Complex, **attributes: Any) -> Complex:
    require(isinstance(a, Complex) and isinstance(b, Complex), "both factors must be complex")
    left, right = a.conjugate(attributes.get("adj_x", False)), b
    right = right.conjugate(attributes.get("adj_y", False))
    return left.times(right, functools.partial(real, **attributes))


_lower_through(_MOVING, _moved)
_lower_through(_LINEAR, _by_parts)
_lower_through("Rank Shape ShapeN Size", _measured)
_lower_through("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3", _multiplied)
lowers_complex("IdentityN")(shapes.identity_n)


@lowers_complex("OnesLike")
def ones_like(z: Shaped) -> Complex:
    return Complex.of_real(shapes.ones_like(_mapped(z, lambda z: z.real)))


@lowers_complex("Bitcast")
def bitcast(x: Value | Complex, *, T: DType, type: DType) -> Value:
    held, wanted = _mapped(x, Complex.packed), UINT64 if type == COMPLEX64 else type
    if type == T:
        return elementwise.bitcast(held, type=held.dtype)
    if T == COMPLEX128:
        count = T.itemsize // type.itemsize
        return elementwise.bitcast(held, type=wanted).reshape([*x.shape, count])
    if type != COMPLEX128:
        return elementwise.bitcast(held, type=wanted)
    count = type.itemsize // T.itemsize
    require(x.shape[-1:] == (count,), f"cannot read the last axis of {held} as one {type}")
    halves = held.reshape([*x.shape[:-1], 2, count // 2]) if count > 2 else held
    return elementwise.bitcast(halves, type=FLOAT64)


@lowers("ConjugateTranspose")
def transpose_real(x: Value, order: Static) -> Value:
    return rearranging.transpose(x, order)


@lowers_complex("ConjugateTranspose")
def conjugate_transpose(z: Complex, order: Static) -> Complex:
    return z.conjugate().each(lambda x: rearranging.transpose(x, order))


@lowers_complex("Einsum")
def einsum(inputs: list[Complex], *, equation: str) -> Complex:
    require(len(inputs) <= 2, "Einsum takes one or two inputs")

    def real(*operands: Value) -> Value:
        return products.einsum(list(operands), equation=equation)

    first, *others = inputs
    return first.times(others[0], real) if others else first.each(real)


@lowers_complex("EuclideanNorm")
def euclidean_norm(z: Complex, axes: Static, *, keep_dims: bool) -> Complex:
    return Complex.of_real(sqrt(z.squared_length().sum(distinct_axes(z.real, axes), keep_dims)))


@lowers_complex("Prod")
def total_product(z: Complex, axes: Static, *, keep_dims: bool) -> Complex:
    """No kernel family multiplies pairs, so the two halves of each row are multiplied in turn."""
    over = distinct_axes(z.real, axes)
    others = [k for k in range(z.real.rank) if k not in over]
    rows, count = (product(z.shape[k] for k in group) for group in (others, over))
    width = 1
    while width < count:
        width *= 2
    table = z.each(lambda x: x.transpose([*others, *over]).reshape([rows, count]))
    widths = [(0, 0), (0, width - count)]
    table = Complex(pad(table.real, widths, 1), pad(table.imag, widths))
    while width := width // 2:
        table = _columns(table, 0, width) * _columns(table, width, width)
    kept = [1 if k in over else size for k, size in enumerate(z.shape) if keep_dims or k in others]
    return table.each(lambda x: x.reshape(kept))


def _columns(table: Complex, start: int, count: int) -> Complex:
    return table.each(lambda x: narrow(x, 1, start, count))


@lowers_complex("Cumprod")
def running_product(z: Complex, axis: Static, *, exclusive: bool, reverse: bool) -> Complex:
    """Each pass doubles the stretch of factors that an element holds."""
    along = z.real.axis(scalar(axis))

    def turned(z: Complex) -> Complex:
        return z.each(lambda x: rearranging.flipped(x, [along] if reverse else []))

    def earlier(z: Complex, by: int) -> Complex:
        def source(*at: Any) -> list[Any]:
            return [greatest(i - by, 0) if k == along else i for k, i in enumerate(at)]

        return z.each(lambda x: x.view(x.shape, source)).one_where(iota(z.shape, along) < by)

    totals, reach = earlier(turned(z), 1) if exclusive else turned(z), 1
    while reach < z.shape[along]:
        totals, reach = totals * earlier(totals, reach), 2 * reach
    return turned(totals)


# The ops below are lowered once, on rows that hold both parts: they count or draw only once.


def _rows(z: Complex, labels: Value) -> Value:
    require(labels.rank <= z.real.rank, f"{labels} does not label the slices of {z.real}")
    return z.pairs()


@lowers_complex("DynamicPartition")
def partition(z: Complex, labels: Value, *, num_partitions: int) -> list[Complex]:
    parts = selecting.partition(_rows(z, labels), labels, num_partitions=num_partitions)
    return list(map(Complex.of_pairs, parts))


@lowers_complex("ParallelDynamicStitch")
def stitch(indices: list[Value], data: list[Complex]) -> list[Complex]:
    return list(map(Complex.of_pairs, selecting.stitch(indices, list(map(_rows, data, indices)))))


def _lower_segments(op: str) -> None:
    @lowers_complex(op)
    def reduced(z: Complex, ids: Value) -> list[Complex]:
        return list(map(Complex.of_pairs, LOWERINGS[op].function(_rows(z, ids), ids)))


_lower_segments("SegmentSum")
_lower_segments("SegmentMean")


@lowers_complex("RandomShuffle")
def shuffle(generator: Generator, z: Complex) -> Complex:
    return Complex.of_pairs(samplers.shuffle(generator, z.pairs())) if z.real.size > 1 else z


@lowers_complex("StatelessShuffle")
def keyed_shuffle(z: Complex, key: Value, counter: Value, alg: Static) -> Complex:
    return z.each(lambda x: samplers.keyed_shuffle(x, key, counter, alg))


@lowers_complex("Where")
def nonzero(z: Complex) -> list[Value]:
    return selecting.nonzero(~z.is_zero())
