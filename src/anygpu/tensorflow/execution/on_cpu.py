"""The ops that exist only inside clusters, for a cluster that falls back to the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from tensorflow.core.framework import node_def_pb2

from anygpu.ir.dtypes import Array
from anygpu.runtime.native import ffi
from anygpu.tensorflow.api.capi import api
from anygpu.tensorflow.api.cluster_ops import FROM_PARTS, IF, PARTS, WHILE
from anygpu.tensorflow.api.nodes import INT32, IR_TYPES, Operation, as_messages
from anygpu.tensorflow.api.status import Code, StatusError
from anygpu.tensorflow.execution import cpu
from anygpu.tensorflow.lowerings.lists import list_ops
from anygpu.tensorflow.subgraphs.subgraph import nested


def handle_of_values(values: Any, tf_type: int) -> Any:
    array = np.array(values, IR_TYPES[tf_type])
    tensor = cpu.new_tensor(tf_type, array.shape, array.nbytes)
    ffi.memmove(api.TF_TensorData(tensor), array.tobytes(), array.nbytes)
    return cpu.handle_of(tensor)


def _holds(condition: Any) -> bool:
    if (array := cpu.array_of(condition)).ndim:
        problem = f"a condition must be a scalar, but it has shape {list(array.shape)}"
        raise StatusError(Code.INVALID_ARGUMENT, problem)
    return bool(array)


class Kernels(cpu.Kernels):
    def run(self, operation: Operation, inputs: Sequence[Any]) -> list[Any]:
        if operation.op == WHILE:
            values = list(inputs)
            while _holds(nested(operation, "condition").run(values, self.run)[0]):
                values[: len(operation.output_types)] = nested(operation, "body").run(
                    values, self.run
                )
            return values[: len(operation.output_types)]
        if operation.op == IF:
            part = "then" if _holds(inputs[0]) else "otherwise"
            return nested(operation, part).run(inputs, self.run)
        if operation.op == PARTS:
            return self._parts(inputs[0], operation.raw_attributes["T"].type)
        if operation.op == FROM_PARTS:
            return [
                self._from_parts(
                    cpu.array_of(inputs[0]),
                    cpu.array_of(inputs[1]),
                    operation.raw_attributes["T"].type,
                )
            ]
        return super().run(operation, inputs)

    def _list_op(self, op: str, tf_type: int, *inputs: Any) -> Any:
        types = {"element_dtype": {"type": tf_type}, "shape_type": {"type": INT32}}
        return super().run(Operation(node_def_pb2.NodeDef(op=op, attr=as_messages(types))), inputs)[
            0
        ]

    def _parts(self, items: Any, tf_type: int) -> list[Any]:
        count = cpu.array_of(self._list_op("TensorListLength", tf_type, items))
        try:
            table, form = (
                self._list_op("TensorListStack", tf_type, items, handle_of_values(-1, INT32)),
                list_ops.DENSE,
            )
        except StatusError as error:
            if "fully" not in str(error):  # "fully defined": the list has no item to tell the shape
                raise
            table, form = handle_of_values([], tf_type), list_ops.UNSHAPED
        return [table, handle_of_values([count, form], INT32)]

    def _from_parts(self, table: Array, description: Array, tf_type: int) -> Any:
        (count, form, *lines), shape = description, table.shape[1:]
        declared = handle_of_values(-1 if form == list_ops.UNSHAPED else shape, INT32)
        if form in (list_ops.UNSET, list_ops.UNSHAPED):
            return self._list_op(
                "TensorListReserve", tf_type, declared, handle_of_values(count, INT32)
            )
        if form == list_ops.FORMULA:
            first, slopes = np.reshape(lines, (2, -1))
            table = (first + np.arange(count)[:, None] * slopes).reshape(count, *shape)
        whole = handle_of_values(np.broadcast_to(table, (count, *shape)), tf_type)
        return self._list_op("TensorListFromTensor", tf_type, whole, declared)
