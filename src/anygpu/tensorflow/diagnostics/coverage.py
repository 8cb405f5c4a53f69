"""Which ops run on the device, and on which types. It needs TensorFlow, but no device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from tensorflow.core.framework import kernel_def_pb2, node_def_pb2, types_pb2

from anygpu.tensorflow.api import internals, references
from anygpu.tensorflow.api.nodes import HELD_TYPES, Operation, type_name
from anygpu.tensorflow.graph import stacking
from anygpu.tensorflow.lowerings import lower
from anygpu.tensorflow.lowerings.registry import COMPLEX_LOWERINGS, DEVICE_ONLY, LOWERINGS

_MAIN_TYPES = ("dtype", "T", "Tparams", "SrcT", "Ta", "Tidx", "Treal", "Tcomplex")


def main_attribute(definition: Any) -> str | None:
    """The attribute that gives the type of an op's data."""
    names = {attr.name for attr in definition.attr if attr.type in ("type", "list(type)")}
    if definition.input_arg and definition.input_arg[0].type == types_pb2.DT_BOOL:
        names.discard("Tidx")  # it is the type of the axes
    return next((name for name in _MAIN_TYPES if name in names), None)


def supported() -> dict[str, list[str]]:
    """Each op, with the types of its data. These are those that TensorFlow's CPU kernel takes."""
    kernels = defaultdict(list)
    for kernel in internals.registered_kernels():
        if kernel.device_type == "CPU" and not kernel.label:
            kernels[kernel.op].append(kernel)
    lowered = {*LOWERINGS, *COMPLEX_LOWERINGS}
    kernels.update({x: [kernel_def_pb2.KernelDef()] for x in lowered if _is_device_only(x)})
    found = {}
    for op in sorted(kernels):
        if references.twin_of(op) in lowered or op == stacking.OP:
            definition = internals.op_definition(op)
            types = {t for kernel in kernels[op] for t in _types(definition, kernel)}
            found[op] = [type_name(t) for t in HELD_TYPES if t in types]
    return found


def _is_device_only(op: str) -> bool:
    return bool(DEVICE_ONLY.fullmatch(op))


def _choices(attr: Any, kernel: Any) -> list[int]:
    limits = [x.allowed_values for x in (attr, *kernel.constraint) if x.name == attr.name]
    fitting = [t for t in HELD_TYPES if all(t in (x.list.type or [t]) for x in limits)]
    return sorted(fitting, key=lambda t: t != attr.default_value.type)


def _types(definition: Any, kernel: Any) -> Iterator[int]:
    if (main := main_attribute(definition)) is None:  # its types are fixed
        fixed = (x.type for x in (*definition.input_arg, *definition.output_arg))
        yield from [t for t in fixed if t in HELD_TYPES][:1]
        return
    node = node_def_pb2.NodeDef(
        op="ConcatV2" if definition.name == stacking.OP else definition.name
    )
    options = []
    for attr in definition.attr:
        if attr.name == main:
            options = _choices(attr, kernel)
        elif attr.type == "type":
            node.attr[attr.name].type = [*_choices(attr, kernel), 0][0]
        elif attr.name == "interpolation":  # it has no default, and no list of choices
            node.attr[attr.name].s = b"NEAREST"
        elif attr.type == "tensor":
            node.attr[attr.name].tensor.dtype = types_pb2.DT_FLOAT
        elif attr.type == "int" and attr.has_minimum:
            node.attr[attr.name].i = max(attr.minimum, 1)
    for tf_type in options:
        node.attr[main].type = tf_type
        if any(main == x.type_list_attr for x in definition.input_arg):
            node.attr[main].list.type[:] = [tf_type]
        if not lower.obstacle(Operation(references.as_twin(node)), has_float64=True):
            yield tf_type
