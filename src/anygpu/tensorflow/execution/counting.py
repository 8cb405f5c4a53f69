"""Running an op whose results have sizes that depend on data.

The first plan counts, and only the counts come to the host. The second takes them as symbols, so
no kernel is built for a size, and fills the results. Both come from the op's one lowering.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from tensorflow.core.framework import types_pb2

from anygpu.ir import checks
from anygpu.ir.compose import full
from anygpu.ir.dtypes import BOOL, INT64, UINT8
from anygpu.ir.value import Value
from anygpu.runtime.device import Device
from anygpu.runtime.native import ffi, lib
from anygpu.tensorflow.api.capi import api, call
from anygpu.tensorflow.execution.arguments import Argument
from anygpu.tensorflow.execution.planner import Planner
from anygpu.tensorflow.execution.plans import Output, Plan
from anygpu.tensorflow.lowerings import data_sizes, lower
from anygpu.tensorflow.lowerings.data_sizes import MOST_KEPT, Request
from anygpu.tensorflow.subgraphs.subgraph import Subgraph

ffi.cdef("""
typedef struct { size_t struct_size; unsigned char on_host; } TF_AllocatorAttributes;
void *TF_AllocateTemp(void *, int, const int64_t *, int, TF_AllocatorAttributes *, void *);
""")
_ON_DEVICE = ffi.new("TF_AllocatorAttributes *", [ffi.sizeof("size_t") + 1, 0])
_BITS = {size: getattr(types_pb2, f"DT_UINT{8 * size}") for size in (1, 2, 4, 8)}


def serves(graph: Subgraph) -> bool:
    return not graph.is_cluster and graph.operations[0].op in data_sizes.OPS


class _Asked(Exception):
    pass


class _Counting(Subgraph):
    """Its results are the counts, on the host, and the kept tensors."""

    def run(self, inputs: Sequence[Any], execute: Callable[..., Any]) -> list[Any]:
        def stop(request: Request) -> list[Value]:
            raise _Asked(request.sizes, *request.kept)

        try:
            with data_sizes.answering(stop):
                super().run(inputs, execute)
            results = [full([1, 1], 0, INT64)]  # these shapes alone decide the sizes
        except _Asked as asked:
            results = list(asked.args)
        return results + [full([0], 0, UINT8)] * (1 + MOST_KEPT - len(results))


class _Filling(Subgraph):
    """After the op's inputs it takes one row of the counts, and the bits of the kept tensors."""

    def run(self, inputs: Sequence[Any], execute: Callable[..., Any]) -> list[Any]:
        own, (sizes, *stored) = inputs[: -1 - MOST_KEPT], inputs[-1 - MOST_KEPT :]
        calls = 1

        def answer(request: Request) -> list[Value]:
            nonlocal calls
            checks.forget()
            calls = int(request.sizes.shape[0])
            kept = map(_restored, request.kept, stored)
            return list(request.fill(*lower.static(sizes), *kept)) * calls

        with data_sizes.answering(answer):
            results = super().run(own, execute)
        return results[: len(results) // calls]


def _restored(x: Value, bits: Value) -> Value:
    if x.size == 0:
        return x
    return (bits.cast(BOOL) if x.dtype == BOOL else bits.bitcast(x.dtype)).reshape(x.shape)


def _as(kind: type[Subgraph], graph: Subgraph, **changes: Any) -> Subgraph:
    own = {field.name: getattr(graph, field.name) for field in fields(graph)}
    return kind(**{**own, "structure": (kind, graph.structure), **changes})


@dataclass
class _Call:
    _ordinal: int
    _context: Any
    _tensors: ExitStack
    _hand_over: Callable[[Plan], Any]

    def _address(self, tensor: Any) -> int:
        self._tensors.callback(api.TF_DeleteTensor, tensor)
        return int(ffi.cast("uintptr_t", api.TF_TensorData(tensor)))

    def scratch(self, nbytes: int) -> int:
        if not nbytes:
            return 0
        arguments = (types_pb2.DT_UINT8, [nbytes], 1, _ON_DEVICE)
        return self._address(call(api.TF_AllocateTemp, self._context, *arguments))

    def output(self, number: int, tf_type: int, wanted: Output) -> int:
        arguments = (number, tf_type, list(wanted.shape), len(wanted.shape), wanted.nbytes)
        return self._address(call(api.TF_AllocateOutput, self._context, *arguments))

    def replay(self, plan: Plan, arguments: Sequence[Argument], results: Sequence[int]) -> None:
        """The inputs are known to be good: the shim has read the error record before this call."""
        slots = [0, *(x.address for x in arguments), 0, *results, *map(self.scratch, plan.blocks)]
        spans = [(x, output.nbytes) for x, output in zip(results, plan.outputs, strict=True)]
        memory = ffi.new("uint64_t[]", slots), ffi.new("ag_span[]", spans[plan.host_outputs :])
        operands = {
            "slots": memory[0] - lib.AG_RECORD_SLOT,
            "outputs": memory[1],
            "output_count": len(memory[1]),
        }
        native = self._hand_over(plan)
        try:
            call(lib.ag_run_plan, self._ordinal, native, ffi.new("ag_operands *", operands))
        finally:
            lib.ag_plan_release(native)


def _flat(address: int, output: Output, number: int) -> Argument:
    count, nbytes = math.prod(output.shape), output.nbytes
    tf_type = _BITS[nbytes // count if count else 1]
    return Argument(tf_type, lib.AG_ON_DEVICE, (count,), number, address, nbytes)


def run(
    graph: Subgraph,
    planner_of: Callable[[Subgraph], Planner],
    hand_over: Callable[[Plan], Any],
    device: Device,
    ordinal: int,
    arguments: Sequence[Argument],
    context: Any,
) -> None:
    """Raises `Refusal` before any output exists."""
    first, types = len(arguments), graph.operations[0].output_types
    counter = planner_of(_as(_Counting, graph, host_results=1, waits=True))
    kinds = (*graph.input_kinds, lib.AG_KEYED, *[lib.AG_ON_DEVICE] * MOST_KEPT)
    filler = planner_of(_as(_Filling, graph, input_kinds=kinds))
    counting = counter.plan(device, arguments, {})
    with ExitStack() as tensors:
        own = _Call(ordinal, context, tensors, hand_over)
        counts = np.empty(counting.outputs[0].shape, np.int64)
        kept = [
            _flat(own.scratch(x.nbytes), x, number)
            for number, x in enumerate(counting.outputs[1:], first + 1)
        ]
        own.replay(counting, arguments, [counts.ctypes.data, *(x.address for x in kept)])
        fills = []
        for row in counts:
            address = row.ctypes.data
            sizes = Argument(
                types_pb2.DT_INT64, lib.AG_KEYED, row.shape, first, address, row.nbytes
            )
            given = [*arguments, sizes, *kept]
            fills.append((filler.plan(device, given, {}), given))
        outputs = enumerate(types)
        for plan, given in fills:
            own.replay(plan, given, [own.output(*next(outputs), x) for x in plan.outputs])
