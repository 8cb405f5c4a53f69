"""The kernels with which Keras fills new variables, built together the first time.

Almost every script runs these ops first. One by one, each would wait for a build of its own, most
of which is the driver's fixed cost, and all other cores would idle.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from tensorflow.core.framework import node_def_pb2

from anygpu.compiler.program import compile_graph
from anygpu.ir.dtypes import FLOAT32, INT32, INT64, UINT32, UINT64, Array
from anygpu.kernels.kernel import Kernel
from anygpu.kernels.schedules import lists
from anygpu.runtime import cache
from anygpu.runtime.device import Device
from anygpu.runtime.execution import program_cache
from anygpu.runtime.execution.binding import Executable
from anygpu.settings import Log, settings
from anygpu.tensorflow.api.nodes import IR_TYPES, as_messages
from anygpu.tensorflow.execution.arguments import Argument
from anygpu.tensorflow.execution.lowered import Lowered, Refusal
from anygpu.tensorflow.execution.planner import Planner
from anygpu.tensorflow.execution.rebuilds import Retraces
from anygpu.tensorflow.execution.steps import Preparer
from anygpu.tensorflow.subgraphs import subgraph

_TF_TYPES = {dtype: tf_type for tf_type, dtype in IR_TYPES.items()}


class _Call(NamedTuple):
    op: str
    inputs: Sequence[Array]  # a single op's kernels serve other sizes too
    types: dict[str, Any]


def _call(op: str, *inputs: Array, **types: Any) -> _Call:
    return _Call(op, inputs, types or {"T": inputs[0].dtype})


def _builds() -> list[list[_Call]]:
    """In the order of need: for seeds, for uniform and constant values, for orthogonal ones."""
    scalar, row, matrix, square = (np.empty(x, FLOAT32) for x in ((), 32, (96, 32), (32, 32)))
    seed, long_seed, shape = np.empty(2, INT32), np.empty(2, INT64), np.array(matrix.shape, INT32)
    stream = shape, np.empty(1, UINT64), np.empty(2, UINT64), np.array(3, INT32)
    return [
        [
            _call("Cast", seed, SrcT=INT32, DstT=INT64),
            _call("FloorMod", long_seed, np.empty((), INT64)),
            _call("Cast", long_seed, SrcT=INT64, DstT=INT32),
            _call("StatelessRandomGetKeyCounter", seed, Tseed=INT32),
        ],
        [
            _call("StatelessRandomUniformV2", *stream, dtype=FLOAT32),
            _call("Sub", scalar, scalar),
            _call("Mul", matrix, scalar),
            _call("AddV2", matrix, scalar),
            _call("Fill", shape, scalar, T=FLOAT32),
            _call("Fill", np.empty(0, INT32), scalar, T=FLOAT32),
            _call("Cast", np.empty((), INT32), SrcT=INT32, DstT=INT64),
        ],
        [
            _call("StatelessRandomNormalV2", *stream, dtype=FLOAT32),
            _call("MatrixDiagPartV3", square, np.array(0, INT32), scalar),
        ],
        [
            _call("Sign", row),
            _call("Mul", matrix, row),
            _call("Transpose", matrix, np.array([1, 0], INT32)),
            _call("Mul", scalar, matrix),
        ],
    ]


class _Compiled(Exception):
    pass


class _OnlyCompiling(Preparer):
    """Ends the planning of an op as soon as its kernels are known."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels: list[Kernel] = []

    def key(self, *_: Any) -> None:
        return None

    def prepare(self, device: Device, lowered: Lowered, *_: Any) -> Executable:
        self.kernels += compile_graph(lowered.graph, device.profile).kernels
        raise _Compiled


def _kernels_of(device: Device, calls: Sequence[_Call]) -> list[Kernel]:
    preparer = _OnlyCompiling()
    for op, inputs, types in calls:
        attributes = {name: {"type": _TF_TYPES[dtype]} for name, dtype in types.items()}
        graph = subgraph.of_node(node_def_pb2.NodeDef(op=op, attr=as_messages(attributes)))
        arguments = [
            Argument(_TF_TYPES[x.dtype], kind, x.shape, k, x.ctypes.data, x.nbytes)
            for k, (x, kind) in enumerate(zip(inputs, graph.input_kinds, strict=True))
        ]
        with contextlib.suppress(_Compiled, Refusal):
            Planner(graph, Retraces(), preparer).plan(device, arguments, graph)
    return preparer.kernels


def are_coming(graph: subgraph.Subgraph, arguments: Sequence[Argument]) -> bool:
    """Whether this is one of the ops on a seed with which an initializer begins."""
    return (
        not graph.is_cluster
        and graph.operations[0].op in ("Cast", "FloorMod", "StatelessRandomGetKeyCounter")
        and arguments[0].shape == (2,)
        and IR_TYPES.get(arguments[0].tf_type, FLOAT32).kind == "i"
    )


def begin_building(device: Device) -> None:
    """Unless an earlier process has, which leaves a mark in the cache."""
    if settings().log >= Log.IR:
        return
    mark = program_cache.key(device, __name__, (), may_tune=False, may_reorder=False)
    if mark and cache.read(mark.file) is None:
        cache.write(mark.file, b"")
        for calls in _builds():
            device.builder.begin_together(_kernels_of(device, calls))
        # An LSTM's bias is a concatenation.
        device.builder.begin_together([lists.copies(UINT32, device.profile, joins=True).kernel])
