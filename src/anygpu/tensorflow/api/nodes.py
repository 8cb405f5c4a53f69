"""What a TensorFlow NodeDef means: its attributes, and the types of its inputs and outputs."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from tensorflow.core.framework import attr_value_pb2, types_pb2

from anygpu.ir import dtypes
from anygpu.ir.dtypes import DType
from anygpu.tensorflow.api import internals
from anygpu.tensorflow.api.cluster_ops import DEFINITIONS

# TensorFlow's DataType numbers for the types that the IR has.
IR_TYPES: dict[int, DType] = {
    getattr(types_pb2, f"DT_{name}"): dtype
    for name, dtype in {
        "HALF": dtypes.FLOAT16,
        "FLOAT": dtypes.FLOAT32,
        "DOUBLE": dtypes.FLOAT64,
        **{t.name.upper(): t for t in (*dtypes.INTEGERS, dtypes.BOOL, dtypes.BFLOAT16)},
    }.items()
}
COMPLEX64: int = types_pb2.DT_COMPLEX64
COMPLEX128: int = types_pb2.DT_COMPLEX128
COMPLEX_TYPES = {COMPLEX64: dtypes.COMPLEX64, COMPLEX128: dtypes.COMPLEX128}
# The types that a graph can hold, each with the type of an element in memory. No node has the last
# one: see `ir.library.complex.as_held`.
HELD_TYPES: dict[int, DType] = {**IR_TYPES, COMPLEX64: dtypes.UINT64, COMPLEX128: dtypes.COMPLEX128}
NUMERIC_TYPES = frozenset(HELD_TYPES)
BOOL: int = types_pb2.DT_BOOL
INT32: int = types_pb2.DT_INT32
INT64: int = types_pb2.DT_INT64
RESOURCE: int = types_pb2.DT_RESOURCE
VARIANT: int = types_pb2.DT_VARIANT
SHAPE_TYPES = (INT32, INT64, BOOL)
_REFERENCE = 100  # what TensorFlow adds to the number of a type for a reference to it


def as_messages(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """For a node's `attr`. The protobuf of TensorFlow 2.18 takes no dictionaries there."""
    return {
        name: attr_value_pb2.AttrValue(**x) if isinstance(x, dict) else x
        for name, x in attributes.items()
    }


@dataclass(frozen=True)
class Argument:
    """One input or output of an op's definition, which may stand for a list of tensors."""

    name: str
    types: tuple[int, ...]
    is_list: bool


class Operation:
    """A NodeDef with its op's definition and default attributes."""

    def __init__(self, node: Any) -> None:
        self.node, self.name, self.op = node, node.name, node.op
        if node.op == "DynamicStitch" and "T" in node.attr and node.attr["T"].type != INT32:
            self.op = "ParallelDynamicStitch"  # only in shape arithmetic are its indices static
        # None for a function call
        self.definition = DEFINITIONS.get(node.op) or internals.op_definition(node.op)

    @functools.cached_property
    def raw_attributes(self) -> dict[str, Any]:
        given = self.node.attr
        return {
            attr.name: given.get(attr.name, attr.default_value) for attr in self.definition.attr
        }

    @functools.cached_property
    def attributes(self) -> dict[str, Any]:
        raw = self.raw_attributes
        return {attr.name: _decode(raw[attr.name], attr.type) for attr in self.definition.attr}

    @functools.cached_property
    def inputs(self) -> list[Argument]:
        return self._arguments(self.definition.input_arg)

    @functools.cached_property
    def input_types(self) -> list[int]:
        return [t for argument in self.inputs for t in argument.types]

    @functools.cached_property
    def outputs(self) -> list[Argument]:
        return self._arguments(self.definition.output_arg)

    @functools.cached_property
    def output_types(self) -> list[int]:
        return [t for argument in self.outputs for t in argument.types]

    def _arguments(self, definitions: Iterable[Any]) -> list[Argument]:
        raw, arguments = self.raw_attributes, []
        for arg in definitions:
            if arg.type_list_attr:
                types = tuple(raw[arg.type_list_attr].list.type)
            else:
                count = raw[arg.number_attr].i if arg.number_attr else 1
                types = (raw[arg.type_attr].type if arg.type_attr else arg.type,) * count
            types = tuple(t + _REFERENCE * arg.is_ref for t in types)
            arguments.append(Argument(arg.name, types, bool(arg.type_list_attr or arg.number_attr)))
        return arguments


def is_reference(tf_type: int) -> bool:
    return tf_type > _REFERENCE


def type_name(tf_type: int) -> str:
    if tf_type in IR_TYPES:
        return IR_TYPES[tf_type].name
    return str(types_pb2.DataType.Name(tf_type)).removeprefix("DT_").lower()


def source_of(name: str) -> tuple[str, int]:
    """The node and output that an input names. A control input has output -1."""
    if name.startswith("^"):
        return name[1:], -1
    node, _, port = name.partition(":")
    return node, int(port or 0)


def input_name(tensor: tuple[str, int]) -> str:
    name, port = tensor
    return f"^{name}" if port < 0 else f"{name}:{port}" if port else name


_FIELDS = {"string": "s", "int": "i", "float": "f", "bool": "b"}


def _decode(value: Any, kind: str) -> Any:
    if kind.startswith("list("):
        kind = kind[5:-1]
        return [_plain(x, kind) for x in getattr(value.list, _FIELDS.get(kind, kind))]
    return _plain(getattr(value, _FIELDS.get(kind, kind)), kind)


def _plain(value: Any, kind: str) -> Any:
    match kind:
        case "string":
            return value.decode(errors="replace")
        case "type":
            return COMPLEX_TYPES.get(value, IR_TYPES.get(value, np.dtype(object)))
        case "shape":
            return None if value.unknown_rank else [dim.size for dim in value.dim]
        case "tensor":
            return internals.tensor_to_array(value)
    return value
