"""TensorFlow's CPU kernels, in an eager context of our own.

It is apart from the user's, so tapes, device scopes, async mode and the thread pool that is
waiting for the result do not touch it.
"""

from __future__ import annotations

import contextlib
import functools
import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tensorflow.core.framework import attr_value_pb2, function_pb2
from tensorflow.core.protobuf import config_pb2

from anygpu.ir.dtypes import Array
from anygpu.runtime.native import ffi
from anygpu.tensorflow.api import internals
from anygpu.tensorflow.api.capi import api, call
from anygpu.tensorflow.api.nodes import Operation
from anygpu.tensorflow.api.status import StatusError
from anygpu.tensorflow.lowerings.lower import obstacle

# Their CPU kernels lack forms (groups, NCHW, dilation) that scripts use on a GPU or under XLA.
_XLA_DOES_MORE = re.compile(r".*(Conv|Pool|BatchNorm|SpaceToDepth|DepthToSpace).*")


@functools.cache
def _context() -> Any:
    config = config_pb2.ConfigProto(device_count={"CPU": 1, "GPU": 0})
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    options, encoded = api.TFE_NewContextOptions(), config.SerializeToString()
    try:
        call(api.TFE_ContextOptionsSetConfig, options, encoded, len(encoded))
        return call(api.TFE_NewContext, options)
    finally:
        api.TFE_DeleteContextOptions(options)


def new_tensor(tf_type: int, shape: Sequence[int], nbytes: int) -> Any:
    tensor = api.TF_AllocateTensor(tf_type, shape, len(shape), nbytes)
    if not tensor:
        raise MemoryError(f"the host has no room for {nbytes} bytes")
    return ffi.gc(tensor, api.TF_DeleteTensor)


def handle_of(tensor: Any) -> Any:
    return ffi.gc(call(api.TFE_NewTensorHandle, tensor), api.TFE_DeleteTensorHandle)


def tensor_of(handle: Any) -> Any:
    return ffi.gc(call(api.TFE_TensorHandleResolve, handle), api.TF_DeleteTensor)


def array_of(handle: Any) -> Array:
    tensor = tensor_of(handle)
    shape = [api.TF_Dim(tensor, axis) for axis in range(api.TF_NumDims(tensor))]
    raw = ffi.buffer(api.TF_TensorData(tensor), api.TF_TensorByteSize(tensor))[:]
    return np.frombuffer(raw, internals.numpy_type(api.TF_TensorType(tensor))).reshape(shape)


def _execute(
    op: str, attributes: Mapping[str, Any], inputs: Sequence[Any], outputs: int
) -> list[Any]:
    request = call(api.TFE_NewOp, _context(), op.encode())
    try:
        for name, value in attributes.items():
            encoded = value.SerializeToString()
            call(api.TFE_OpSetAttrValueProto, request, name.encode(), encoded, len(encoded))
        for handle in inputs:
            call(api.TFE_OpAddInput, request, handle)
        results = ffi.new("void *[]", outputs + 1)
        call(api.TFE_Execute, request, results, ffi.new("int *", outputs))
    finally:
        api.TFE_DeleteOp(request)
    return [ffi.gc(results[k], api.TFE_DeleteTensorHandle) for k in range(outputs)]


def new_variable(tf_type: int, value: Any) -> Any:
    dtype = {"dtype": attr_value_pb2.AttrValue(type=tf_type)}
    anonymous = attr_value_pb2.AttrValue(s=b"cd2c89b7-88b7-44c8-ad83-06c2a9158347")  # TensorFlow's
    any_shape = attr_value_pb2.AttrValue(shape={"unknown_rank": True})
    (variable,) = _execute(
        "VarHandleOp", {**dtype, "shape": any_shape, "shared_name": anonymous}, [], 1
    )
    _execute("AssignVariableOp", dtype, [variable, value], 0)
    return variable


def read_variable(tf_type: int, variable: Any) -> Any:
    return _execute(
        "ReadVariableOp", {"dtype": attr_value_pb2.AttrValue(type=tf_type)}, [variable], 1
    )[0]


class Kernels:
    """The CPU kernels behind one of ours. A random op's state lives as long as this does."""

    def __init__(self, sharing: Kernels | None = None) -> None:
        self._functions: dict[tuple[Operation, bool], str] = sharing._functions if sharing else {}

    def close(self) -> None:
        for name in self._functions.values():
            call(api.TFE_ContextRemoveFunction, _context(), name.encode())

    def run(self, operation: Operation, inputs: Sequence[Any]) -> list[Any]:
        count = len(operation.output_types)
        if operation.op == "Const" or (
            operation.definition.is_stateful and "seed" in operation.raw_attributes
        ):
            return _execute(self._function(operation, xla=False), {}, inputs, count)
        try:
            return _execute(operation.op, operation.raw_attributes, inputs, count)
        except StatusError:
            # What a lowering rejects is bad input, which XLA may accept or abort on.
            if _XLA_DOES_MORE.fullmatch(operation.op) and obstacle(operation, has_float64=False):
                with contextlib.suppress(StatusError):
                    return _execute(self._function(operation, xla=True), {}, inputs, count)
            raise

    def _function(self, operation: Operation, xla: bool) -> str:
        if (operation, xla) not in self._functions:
            function = _wrap(operation, f"anygpu_fallback_{uuid.uuid4().hex}")
            if xla:
                function.attr["_XlaMustCompile"].b = True
            encoded = function.SerializeToString()
            call(api.TFE_ContextAddFunctionDef, _context(), encoded, len(encoded))
            self._functions[operation, xla] = function.signature.name
        return self._functions[operation, xla]


def _wrap(operation: Operation, name: str) -> Any:
    function = function_pb2.FunctionDef(signature={"name": name, "is_stateful": True})
    node = function.node_def.add(name="op", op=operation.op, attr=operation.raw_attributes)
    for k, tf_type in enumerate(operation.input_types):
        node.input.append(function.signature.input_arg.add(name=f"input{k}", type=tf_type).name)
    for argument in operation.outputs:
        for k, tf_type in enumerate(argument.types):
            output = function.signature.output_arg.add(
                name=f"output{len(function.ret)}", type=tf_type
            )
            function.ret[output.name] = f"op:{argument.name}:{k}"
    return function
