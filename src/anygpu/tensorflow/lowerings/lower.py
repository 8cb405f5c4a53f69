"""Lowering one operation: from its flat inputs, through its lowering, to its flat outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anygpu.ir import build, dtypes
from anygpu.ir.dtypes import Array
from anygpu.ir.evaluate import evaluate
from anygpu.ir.graph import Invalid, Node, Op, in_order
from anygpu.ir.library.complex import Complex, as_held, unpacked
from anygpu.ir.symbolic.sizes import Undecided, is_too_long
from anygpu.ir.value import Value
from anygpu.tensorflow.api.cluster_ops import IF, WHILE
from anygpu.tensorflow.api.nodes import (
    COMPLEX_TYPES,
    HELD_TYPES,
    IR_TYPES,
    RESOURCE,
    VARIANT,
    Operation,
    type_name,
)
from anygpu.tensorflow.lowerings import data_errors, switches
from anygpu.tensorflow.lowerings.registry import (
    COMPLEX_LOWERINGS,
    LOWERINGS,
    VARIANT_LOWERINGS,
    Generator,
    Lowering,
    Variable,
)
from anygpu.tensorflow.lowerings.summed_axes import SummedAxes

_SHAPE_TYPES = (dtypes.INT32, dtypes.INT64, dtypes.BOOL)
FOLDED_ELEMENTS = 64  # integer tensors up to this size are treated as shape arithmetic


def _lowering_of(operation: Operation) -> Lowering | None:
    types = {*operation.input_types, *operation.output_types}
    if VARIANT in types:
        return VARIANT_LOWERINGS.get(operation.op)
    if not types.isdisjoint(COMPLEX_TYPES) and operation.op in COMPLEX_LOWERINGS:
        return COMPLEX_LOWERINGS[operation.op]
    return LOWERINGS.get(operation.op)


def obstacle(operation: Operation, has_float64: bool) -> str | None:
    """Why an operation cannot be lowered, as far as its types and attributes tell."""
    if operation.op in (WHILE, IF):
        return None
    if not (lowering := _lowering_of(operation)):
        return "anygpu has no lowering for it"
    if switches.is_sent_to_cpu(operation.op):
        return switches.SENT
    inputs = zip(operation.input_types, input_kinds(operation), strict=True)
    items = [x.type for name, x in operation.raw_attributes.items() if name == "element_dtype"]
    held = HELD_TYPES if lowering is COMPLEX_LOWERINGS.get(operation.op) else IR_TYPES
    for tf_type in (
        *(t for t, kind in inputs if kind != "Ignored"),
        *operation.output_types,
        *items,
    ):
        if tf_type not in held and tf_type not in (RESOURCE, VARIANT):
            return f"anygpu has no lowering for {type_name(tf_type)}"
        if not has_float64 and type_name(tf_type) in ("float64", "complex128"):
            return "the device has no float64"
    if not lowering.applies(operation.attributes):
        return "anygpu has no lowering for these attributes"
    return None


def input_kinds(operation: Operation) -> list[str]:
    """For each input tensor, the annotation under which the lowering takes it."""
    if not (lowering := _lowering_of(operation)):
        return list(operation.attributes["kinds"])
    pairs = zip((x for x in lowering.inputs if x != "Generator"), operation.inputs, strict=True)
    return [kind for kind, argument in pairs for _ in argument.types]


def draws_random(operation: Operation) -> bool:
    found = LOWERINGS.get(operation.op)
    return found is not None and "Generator" in found.inputs and found.draws(operation.attributes)


def lower(
    operation: Operation, inputs: Sequence[Value | Variable], generator: Generator | None = None
) -> list[Value]:
    lowering = _lowering_of(operation)
    assert lowering is not None
    is_complex = lowering is COMPLEX_LOWERINGS.get(operation.op)

    def taken(x: Value | Variable, kind: str, tf_type: int) -> Any:
        if isinstance(x, Variable):
            if x.is_complex != is_complex and operation.op != "VariableShape":
                raise Invalid(f"{operation.op} is for another type than its variable's")
        elif kind == "Static" and isinstance(x, Value):
            return static(x)
        elif is_complex and tf_type in COMPLEX_TYPES:
            return unpacked(x)
        return x

    if operation.op == "Sum" and operation.attributes["keep_dims"]:
        x, axes = inputs
        if isinstance(x, Value) and isinstance(axes, SummedAxes):
            inputs = x, axes.kept_in(x)
    flat = map(taken, inputs, input_kinds(operation), operation.input_types)
    arguments: list[Any] = [
        [next(flat) for _ in argument.types] if argument.is_list else next(flat)
        for argument in operation.inputs
    ]
    if "Generator" in lowering.inputs:
        arguments.insert(lowering.inputs.index("Generator"), generator)
    named = {
        k: x
        for k, x in operation.attributes.items()
        if lowering.attributes is None or k in lowering.attributes
    }
    outer = data_errors.current_op.set(operation.op)
    try:
        returned = lowering.function(*arguments, **named)
    finally:
        data_errors.current_op.reset(outer)
    results: list[Any] = (
        [returned] if isinstance(returned, Value | Complex) else list(returned or ())
    )
    if operation.op == "BroadcastGradientArgs":  # looking at its results would list them
        return results
    outputs = []
    for result, tf_type in zip(results, operation.output_types, strict=True):
        if tf_type == VARIANT:
            outputs.append(result)
            continue
        if isinstance(result, Complex):
            result = result.packed()
        dtype = as_held((), HELD_TYPES[tf_type])[1]
        if result.dtype not in (dtype, dtypes.computed_in(dtype)):
            raise Invalid(f"{operation.op} gives {result} where {dtype} is expected")
        if any(map(is_too_long, result.shape)):
            result = result.reshape([int(x) if is_too_long(x) else x for x in result.shape])
        outputs.append(result.cast(dtype))
    known = all(
        kind == "Shaped" or (isinstance(x, Value) and is_known(x.node))
        for kind, x in zip(input_kinds(operation), inputs, strict=True)
    )
    folds = known and generator is None and VARIANT not in operation.output_types
    return [_folded(x) for x in outputs] if folds else outputs


def is_known(node: Node) -> bool:
    """Whether a node is shape arithmetic in its folded form."""
    if node.op is Op.CAST:
        node = node.operands[0]
    small = isinstance(node.size, int) and node.size <= FOLDED_ELEMENTS
    return small and node.op in (Op.CONSTANT, Op.LITERAL, Op.INDEX)


def _folded(x: Value) -> Value:
    small = isinstance(x.size, int) and x.size <= FOLDED_ELEMENTS
    if x.dtype not in _SHAPE_TYPES or not small or is_known(x.node):
        return x
    if any(node.dtype not in _SHAPE_TYPES for node in in_order([x.node])):
        return x
    try:
        return Value(build.literal(static(x), x.dtype))
    except Undecided:  # it depends on a loop's iteration in a way that only the device can follow
        return x


def static(x: Value) -> Array:
    """The elements of a value that depends on sizes and constants alone, as Python objects."""
    if any(node.op is Op.PARAMETER for node in in_order([x.node])):
        raise Invalid("a shape depends on values that are on the device")
    return evaluate([x.node])[0].astype(object)
