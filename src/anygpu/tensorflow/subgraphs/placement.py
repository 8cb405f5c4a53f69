"""Which ops get an anygpu kernel, and where their tensors live."""

from __future__ import annotations

import re
from typing import Any

from anygpu.tensorflow.api import references
from anygpu.tensorflow.api.nodes import INT32, NUMERIC_TYPES, RESOURCE, Operation
from anygpu.tensorflow.lowerings.registry import LOWERINGS

CLUSTER_OP = "_AnygpuCluster"
READ_OP = "_AnygpuRead"  # gives the host the bytes of a tensor

# Ops whose "GPU" kernels in TensorFlow use no CUDA: those that `tensorflow-cpu` has too.
PORTABLE_GPU_KERNELS = re.compile(
    r"""AnonymousIterator(V\d)? | BatchFunction | CheckPinned | Collective(AllToAllV3|Gather
    |InitializeCommunicator|Reduce|ReduceV3) | (DataService|ExperimentalMap|ExperimentalSleep
    |Finalize|Generator|Options|Prefetch|Sleep)Dataset(V4)? | DebugGradientIdentity
    | DeleteIterator | DeserializeSparse | DummyIterationCounter | Fact | GetOptions
    | (Ref)?(Enter|Exit|Identity|Merge|NextIteration|Switch) | IsTensorFloat32Enabled
    | Iterator(FromStringHandleV2|GetNext(AsOptional|Sync)?|ToStringHandle|V2) | MakeIterator
    | Optional(FromValue|GetValue|HasValue|None) | PlaceholderWithDefault | PreventGradient
    | RaggedTensorFromVariant | Reshape | StopGradient | TensorArray(Close|Grad|Size)(V\d)?
    | TensorArrayGradWithShape | (Unwrap|Wrap)DatasetVariant | _EagerConst | _ScopedAllocator.*
    | _SwitchN | _Xla(Compile|Merge|Run)""",
    re.VERBOSE,
)

# TensorFlow has kernels for these on any device, but they crash, or compute on the host unseen.
REPLACED = frozenset(
    {"AssignAddVariableOp", "AssignSubVariableOp", "LinSpace", "ParallelDynamicStitch", "Unique"}
    | {"OnesLike", "Unpack", "ZerosLike"}
)

# On int32 these are shape arithmetic, which TensorFlow keeps on the host. It has no kernel of its
# own for that on a plugin's device, so ours calls the CPU's.
HOST_INT32 = frozenset(
    {"DynamicStitch", "OnesLike", "Pack", "Prod", "StridedSlice", "Unpack", "ZerosLike"}
)

# For these it has one.
NATIVE_INT32 = frozenset(
    """Abs Add AddN AddV2 Concat ConcatV2 Div Equal Fill FloorDiv FloorMod Greater GreaterEqual Less
    LessEqual Max Maximum Min Minimum Mod Mul Neg NotEqual Range Sign Slice Square
    SquaredDifference Sub TruncateMod""".split()
)

_ON_VARIABLES = re.compile(
    r"Resource(Apply|SparseApply|Scatter|Gather|StridedSliceAssign|CountUpTo).*"
    r"|Stateful(Random|Standard|Truncated|Uniform).*|Rng(ReadAnd)?Skip|Assign(Add|Sub)VariableOp"
)

# What ANYGPU_STRICT counts but allows. docs/fallback.md lists them.
ALLOWED_FALLBACKS = re.compile(
    r"""Cholesky(Grad)? | Eig | Lu | Qr | SelfAdjointEigV2 | Svd | (Log)?MatrixDeterminant
    | Matrix(Inverse|Logarithm|Solve|SolveLs|SquareRoot|TriangularSolve)
    | Sparse(?!Apply|Segment|SoftmaxCrossEntropy|ToDense).* | .*ToSparse.*
    | DenseToDenseSetOperation | Ragged.* | SetSize | CTCBeamSearchDecoder""",
    re.VERBOSE,
)


def can_take(definition: Any) -> bool:
    """Whether an op computes on numeric tensors and variables alone, with no other state."""
    if references.UPDATES.fullmatch(definition.name):
        return True
    attributes = {attr.name: attr.type for attr in definition.attr}
    if definition.name[0] == "_" or {"shared_name", "token"} & attributes.keys():
        return False
    if any("func" in kind for kind in attributes.values()):
        return False
    on_variables = bool(_ON_VARIABLES.fullmatch(definition.name))
    allowed = {0, *NUMERIC_TYPES, *([RESOURCE] if on_variables else [])}  # 0: an attribute says
    arguments = [*definition.input_arg, *definition.output_arg]
    if any(arg.is_ref or arg.type not in allowed for arg in arguments):
        return False
    return (
        on_variables
        or definition.name in LOWERINGS
        or bool(definition.input_arg and definition.output_arg)
    )


def _is_int32(operation: Operation) -> bool:
    attribute = operation.raw_attributes.get("Tidx" if operation.op == "Range" else "T")
    return attribute is not None and attribute.type == INT32


def runs_on_host(operation: Operation) -> bool:
    """Whether this is int32 work that our kernel hands to the CPU's."""
    return operation.op in HOST_INT32 and _is_int32(operation)


def has_native_host_kernel(operation: Operation) -> bool:
    return operation.op in NATIVE_INT32 and _is_int32(operation)


def host_inputs(definition: Any) -> list[str]:
    """The inputs that an op's device kernel wants in host memory."""
    if definition.name == "DynamicStitch":  # see `Operation`
        return []
    lowering = LOWERINGS.get(references.twin_of(definition.name))
    kinds = [kind for kind in lowering.inputs if kind != "Generator"] if lowering else []
    static = {
        arg.name for arg, kind in zip(definition.input_arg, kinds, strict=False) if kind == "Static"
    }
    return [arg.name for arg in definition.input_arg if arg.type == RESOURCE or arg.name in static]
