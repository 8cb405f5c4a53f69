from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import tensorflow as tf

from op_table.data import bools, floats, ints
from op_table.row import Var, exact_row, row

COMPLEX = np.complex64


def numbers(*shape):
    return (floats(*shape) + 1j * floats(*shape)).astype(COMPLEX)


def signal(*shape, rank=1, make=numbers):
    """Scaled so that its spectrum is of magnitude 1."""
    return make(*shape) / np.float32(2 * math.sqrt(max(math.prod(shape[-rank:]), 1)))


Z, W = numbers(3, 5), numbers(3, 5)
EDGES = np.concatenate([COMPLEX([0, -4, 4, 3j, -3j, -4 - 1e-6j]), numbers(9)]).reshape(3, 5)
HUGE = COMPLEX([3e30 + 4e30j, 3e-30 - 4e-30j, complex(np.inf, 1), 0])
ONE = COMPLEX(1 - 2j)
STRIDES = ([0, 4], [3, 0], [2, -1])

_ARITHMETIC = [
    exact_row("Complex", floats(3, 1), floats(5)),
    *(row(op, EDGES) for op in "Real Imag Conj Angle Neg Exp Sqrt Square Sign".split()),
    *(row(op, Z) for op in "Log Reciprocal Inv ComplexAbs OnesLike".split()),
    row("ComplexAbs", HUGE),
    row("Conj", numbers(0, 3)),
    *(row(op, Z, W[0]) for op in "Add AddV2 Sub Mul Div RealDiv".split()),
    *(row(op, Z, EDGES) for op in "DivNoNan MulNoNan ReciprocalGrad InvGrad SqrtGrad".split()),
    *(row(op, Z, np.where(bools(3, 5), Z, Z.conj())) for op in ("Equal", "NotEqual")),
    row("AddN", (Z, W, Z)),
    *(row(op, Z, 1) for op in ("Sum", "Mean", "Cumsum")),
    row("UnsortedSegmentSum", Z, [1, 0, 1], 3),
    row("ScatterNd", [[1], [0], [1]], Z, [2, 5]),
    row("SparseToDense", [0, 2, 3, 6, 7], [9], Z[0], Z[1, 0]),
    row("MatMul", Z, W, transpose_b=True),
    row("BatchMatMul", numbers(2, 3, 4), numbers(2, 3, 2), adj_x=True),
    row("BatchMatMulV2", numbers(2, 4, 5), W, adj_y=True),
    row("BatchMatMulV3", numbers(2, 4, 3), W, Tout=COMPLEX),
    row("Einsum", (Z, W), equation="ij,kj->ki"),
    row("Einsum", (Z,), equation="ij->j"),
    exact_row("ConjugateTranspose", Z, [1, 0]),
    *(exact_row("Cast", x, DstT=COMPLEX) for x in (floats(5), ints(5), bools(5))),
    *(exact_row("Cast", EDGES, DstT=dtype) for dtype in (np.float32, np.int64, bool)),
    row("AssignAddVariableOp", Var(Z), W),
    row("AssignSubVariableOp", Var(Z), W),
]

_MOVES = [
    *(
        exact_row(op, Z)
        for op in """DeepCopy Identity PreventGradient Rank Shape Size Snapshot Squeeze
        StopGradient ZerosLike""".split()
    ),
    *(exact_row(op, (Z, W)) for op in ("IdentityN", "Pack", "ShapeN")),
    exact_row("AssignVariableOp", Var(Z), W),
    exact_row("ReadVariableOp", Var(Z), dtype=COMPLEX),
    exact_row("ResourceGather", Var(Z), [2, 0], dtype=COMPLEX),
    exact_row("Bitcast", Z, type=np.float32),
    exact_row("BroadcastTo", Z, [2, 3, 5]),
    exact_row("Const", value=tf.make_tensor_proto(Z), dtype=COMPLEX),
    exact_row("Concat", 0, (Z, W)),
    exact_row("ConcatV2", (Z, W), 1),
    exact_row("EnsureShape", Z, shape=[3, 5]),
    exact_row("ExpandDims", Z, 1),
    exact_row("Fill", [2, 3], ONE),
    exact_row("Gather", Z, [2, 0]),
    exact_row("GatherNd", Z, [[2, 0], [1, 4]]),
    exact_row("GatherV2", Z, [4, 0], 1),
    exact_row("MirrorPad", Z, [[1, 0], [2, 2]], mode="REFLECT"),
    exact_row("OneHot", [2, 0], 3, ONE, -ONE),
    exact_row("Pad", Z, [[1, 0], [0, 2]]),
    exact_row("PadV2", Z, [[1, 0], [0, 2]], ONE),
    exact_row("Reshape", Z, [5, 3]),
    exact_row("ReverseV2", Z, [1]),
    *(exact_row(op, bools(3, 5), Z, W) for op in ("Select", "SelectV2")),
    exact_row("Slice", Z, [1, 1], [2, 3]),
    exact_row("Split", 0, Z, num_split=3),
    exact_row("SplitV", Z, [2, 3], 1, num_split=2),
    exact_row("StridedSlice", Z, *STRIDES),
    exact_row("StridedSliceGrad", [3, 5], *STRIDES, numbers(2, 4)),
    exact_row("Tile", Z, [2, 1]),
    exact_row("Transpose", Z, [1, 0]),
    exact_row("Unpack", Z, num=3),
]

# 70 is split in two, and 67 is a prime that is not.
_TRANSFORMS = [
    *(row("FFT", signal(2, length)) for length in (1, 12, 67, 70)),
    row("FFT", numbers(0, 4)),
    row("IFFT", numbers(15)),
    row("FFT2D", signal(2, 3, 4, rank=2)),
    row("IFFT2D", numbers(5, 4)),
    row("FFT3D", signal(2, 3, 4, rank=3)),
    row("IFFT3D", numbers(2, 3, 1, 4)),
    row("RFFT", signal(3, 16, make=floats), [16]),
    row("RFFT", signal(12, make=floats), [9]),
    row("RFFT", floats(0, 8), [8]),
    row("RFFT2D", signal(2, 5, 6, rank=2, make=floats), [4, 6]),
    row("RFFT3D", signal(2, 3, 5, rank=3, make=floats), [2, 3, 5]),
    row("IRFFT", numbers(3, 9), [16]),
    row("IRFFT", numbers(7), [9]),
    row("IRFFT2D", numbers(2, 5, 4), [4, 6]),
    row("IRFFT3D", numbers(2, 3, 3), [2, 3, 5]),
]

# On and beside the branch cuts, near 0, and where exponentials are large.
HARD = COMPLEX([3, -3, 2.5j, -2.5j, 0.5, -0.5j, 0, 1e-5 - 2e-5j, 25 - 1j, -30 + 2j, -1.5 - 1e-6j])
_ELEMENTARY = "Expm1 Log1p Sigmoid Sin Cos Tan Sinh Cosh Tanh Asin Acos Atan Asinh Acosh Atanh"
_FUNCTIONS = [
    *(row(op, np.append(Z, HARD)) for op in _ELEMENTARY.split()),
    row("Rsqrt", Z),
    exact_row("ClipByValue", Z, COMPLEX(-1 - 0.5j), COMPLEX(0.5 + 1j)),
    row("Pow", EDGES, W / 2 + 1.5),
    *(row(op, EDGES, W[0]) for op in "SquaredDifference Xdivy Xlogy Xlog1py".split()),
    *(row(op, Z / 2, EDGES) for op in "RsqrtGrad TanhGrad SigmoidGrad".split()),
    *(row(op, Z, W[:, :2], incompatible_shape_error=False) for op in ("Equal", "NotEqual")),
    row("Prod", Z / 2, 1),
    row("Prod", Z.reshape(3, 1, 5) / 2, [0, 2], keep_dims=True),
    row("Prod", Z[:0], 0),
    row("Cumprod", Z / 2, 1),
    row("Cumprod", Z / 2, 0, exclusive=True, reverse=True),
    row("EuclideanNorm", Z, 0),
]

_ROWS, _PLACES, _SEED = [2, 0, 1], [[2], [0], [1]], np.uint64([7, 9])
_PATCHES = {"ksizes": [1, 2, 2, 1], "strides": [1, 1, 2, 1], "rates": [1] * 4, "padding": "SAME"}
_REARRANGED = [
    *(row(op, Z, W[0]) for op in ("BiasAdd", "BiasAddV1")),
    row("BiasAddGrad", Z),
    row("MirrorPadGrad", Z, [[1, 0], [1, 1]], mode="REFLECT"),
    *(row(f"Inplace{x}", Z, _ROWS, W) for x in ("Add", "Sub", "Update")),
    *(row(f"ResourceScatter{x}", Var(Z), _ROWS, W) for x in ("Add", "Sub", "Update")),
    *(row(f"ResourceScatterNd{x}", Var(Z), _PLACES, W) for x in ("Add", "Sub", "Update")),
    *(row(f"TensorScatter{x}", Z, _PLACES, W) for x in ("Add", "Sub", "Update")),
    row("ScatterNdNonAliasingAdd", Z, _PLACES, W),
    *(row(op, Z, [0, 2, 2]) for op in ("SegmentSum", "SegmentMean")),
    exact_row("ResourceGatherNd", Var(Z), _PLACES, dtype=COMPLEX),
    exact_row("ResourceStridedSliceAssign", Var(Z), *STRIDES, W[:2, :4]),
    exact_row("TensorStridedSliceUpdate", Z, *STRIDES, W[:2, :4]),
    exact_row("DynamicPartition", Z, [1, 0, 1], num_partitions=2),
    exact_row("ParallelDynamicStitch", ([2, 0], [1]), (Z[:2], W[:1])),
    exact_row("Where", EDGES),
    exact_row("RandomShuffle", Z.ravel(), seed=1, seed2=2),
    exact_row("StatelessShuffle", Z.ravel(), _SEED[:1], _SEED, 1),
    *(exact_row(op, Z) for op in "Diag GuaranteeConst MatrixDiag MatrixDiagPart".split()),
    exact_row("DiagPart", Z[:, :3]),
    exact_row("MatrixBandPart", Z, 1, 0),
    exact_row("MatrixSetDiag", Z, W[:, 0]),
    *(exact_row(f"MatrixDiagV{k}", Z, 1, -1, -1, ONE) for k in (2, 3)),
    *(exact_row(f"MatrixDiagPartV{k}", Z, [-1, 1], ONE) for k in (2, 3)),
    *(exact_row(f"MatrixSetDiagV{k}", Z, W[:, 0], 1) for k in (2, 3)),
    exact_row("Empty", [2, 3], dtype=COMPLEX, init=True),
    exact_row("Reverse", Z, [True, False]),
    exact_row("ReverseSequence", Z, [5, 0, 3], seq_dim=1),
    exact_row("Roll", Z, [2], [1]),
    exact_row("DepthToSpace", Z[:, :4].reshape(1, 3, 1, 4), block_size=2),
    exact_row("SpaceToDepth", Z[:2, :4].reshape(1, 2, 4, 1), block_size=2),
    exact_row("ExtractImagePatches", Z.reshape(1, 3, 5, 1), **_PATCHES),
]

COMPLEX_ROWS = [*_ARITHMETIC, *_MOVES, *_TRANSFORMS, *_FUNCTIONS, *_REARRANGED]


def _widened(x):
    if isinstance(x, tuple):
        return tuple(map(_widened, x))
    if isinstance(x, Var):
        return Var(_widened(x.initial))
    if isinstance(x, np.ndarray):
        return x.astype({"complex64": np.complex128, "float32": float}.get(x.dtype.name, x.dtype))
    if hasattr(x, "tensor_shape"):
        return tf.make_tensor_proto(_widened(tf.make_ndarray(x)))
    return np.complex128 if x is COMPLEX else x


def _in_complex128(own):
    attributes = {name: _widened(x) for name, x in own.attributes.items()}
    if own.op in ("Real", "Imag", "Angle", "ComplexAbs"):
        attributes["Tout"] = np.float64
    elif own.op == "Complex" or own.op.startswith("RFFT"):
        attributes["Tout" if own.op == "Complex" else "Tcomplex"] = np.complex128
    elif own.op.startswith("IRFFT"):
        attributes["Treal"] = np.float64
    return replace(own, id=f"{own.op}-wide", inputs=_widened(own.inputs), attributes=attributes)


_WIDE = Z.astype(np.complex128) / 3
WIDE_ROWS = [
    *map(_in_complex128, COMPLEX_ROWS),
    exact_row("Cast", _WIDE, DstT=COMPLEX),
    exact_row("Cast", Z, DstT=np.complex128),
    *(exact_row("Bitcast", _WIDE, type=x) for x in (np.complex128, np.int64, np.uint8)),
    exact_row("Bitcast", _WIDE.view(np.int32).reshape(3, 5, 4), type=np.complex128),
    exact_row("Bitcast", Z[:, :2], type=np.complex128),
    exact_row("VariableShape", Var(_WIDE)),
    exact_row("IdentityN", (_WIDE, Z, Z.real)),
]
ROWS = [*COMPLEX_ROWS, exact_row("ConjugateTranspose", floats(2, 3), [1, 0])]

BAD_ROWS = [
    row("Complex", floats(3), floats(2)),
    row("Mul", Z, numbers(4)),
    row("MatMul", Z, W),
    row("FFT", ONE),
    row("IFFT2D", numbers(4)),
    row("RFFT", floats(8), [9]),
    row("RFFT", floats(8), [-1]),
    row("RFFT2D", floats(4, 4), [4]),
    row("IRFFT", numbers(4), [8]),
    row("TanhGrad", Z, W[0]),
    row("Prod", Z, 2),
    row("SegmentSum", ONE, [0, 0]),
    row("DynamicPartition", Z[0], np.zeros((5, 2), np.int32), num_partitions=1),
    row("ResourceScatterAdd", Var(_WIDE), [0, 1, 3], _WIDE),
    row("Bitcast", Z, type=np.complex128),
]
