"""Running an op whose results have sizes that depend on data.

The first plan counts, and only the counts come to the host. The second takes them as symbols, so
no kernel is built for a size, and fills the results. An op that works in rounds repeats a third
plan between the two, until that reports no more work. All come from the op's one lowering.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from tensorflow.core.framework import types_pb2

from anygpu.caching import LruCache
from anygpu.ir import checks
from anygpu.ir.compose import full
from anygpu.ir.dtypes import BOOL, INT64, UINT8, Array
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
_MOST_PLANS = 256
_BITS = {size: getattr(types_pb2, f"DT_UINT{8 * size}") for size in (1, 2, 4, 8)}


def serves(graph: Subgraph) -> bool:
    return not graph.is_cluster and graph.operations[0].op in data_sizes.OPS


class _Asked(Exception):
    pass


class _Counting(Subgraph):
    """Its results are the counts, on the host, and the kept tensors."""

    def run(self, inputs: Sequence[Any], execute: Callable[..., Any]) -> list[Any]:
        return self._until_asked(inputs, execute, lambda request: request)

    def paired_results(self) -> set[int]:
        return set()

    def _until_asked(
        self, inputs: Sequence[Any], execute: Callable[..., Any], then: Callable[[Request], Request]
    ) -> list[Any]:
        def stop(request: Request) -> list[Value]:
            request = then(request)
            raise _Asked(request.sizes, *request.kept)

        try:
            with data_sizes.answering(stop):
                super().run(inputs, execute)
            results = [full([1, 1], 0, INT64)]  # these shapes alone decide the sizes
        except _Asked as asked:
            results = list(asked.args)
        return results + [full([0], 0, UINT8)] * (1 + MOST_KEPT - len(results))


class _Advancing(_Counting):
    """One round. It takes what `_Filling` takes."""

    def run(self, inputs: Sequence[Any], execute: Callable[..., Any]) -> list[Any]:
        def advanced(request: Request) -> Request:
            return request.advanced(*_resumed(request, inputs[-1 - MOST_KEPT :]))

        return self._until_asked(inputs[: -1 - MOST_KEPT], execute, advanced)


class _Filling(Subgraph):
    """After the op's inputs it takes one row of the counts, and the bits of the kept tensors."""

    def run(self, inputs: Sequence[Any], execute: Callable[..., Any]) -> list[Any]:
        calls = 1

        def answer(request: Request) -> list[Value]:
            nonlocal calls
            calls = int(request.sizes.shape[0])
            return list(request.fill(*_resumed(request, inputs[-1 - MOST_KEPT :]))) * calls

        with data_sizes.answering(answer):
            results = super().run(inputs[: -1 - MOST_KEPT], execute)
        return results[: len(results) // calls]


def _resumed(request: Request, given: Sequence[Value]) -> list[Any]:
    """The counts and the kept tensors of the last plan, which has made the checks so far."""

    def restored(x: Value, bits: Value) -> Value:
        if x.size == 0:
            return x
        elements = bits.cast(BOOL) if x.dtype == BOOL else bits.bitcast(x.dtype)
        return elements if request.advance else elements.reshape(x.shape)

    checks.forget()
    return [*lower.static(given[0]), *map(restored, request.kept, given[1:])]


def _as(kind: type[Subgraph], graph: Subgraph, **changes: Any) -> Subgraph:
    own = {field.name: getattr(graph, field.name) for field in fields(graph)}
    return kind(**{**own, "structure": (kind, graph.structure), **changes})


@dataclass
class _Ready:
    """A plan that the shim has."""

    plan: Plan
    native: Any
    runs: int = 0


@dataclass
class _Call:
    _ordinal: int
    _context: Any
    _tensors: ExitStack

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

    def replay(self, ready: _Ready, arguments: Sequence[Argument], results: Sequence[int]) -> None:
        """The inputs are known to be good: the shim has read the error record before this call."""
        plan = ready.plan
        slots = [0, *(x.address for x in arguments), 0, *results, *map(self.scratch, plan.blocks)]
        spans = [(x, output.nbytes) for x, output in zip(results, plan.outputs, strict=True)]
        memory = ffi.new("uint64_t[]", slots), ffi.new("ag_span[]", spans[plan.host_outputs :])
        operands = {
            "slots": memory[0] - lib.AG_RECORD_SLOT,
            "outputs": memory[1],
            "output_count": len(memory[1]),
        }
        call(lib.ag_run_plan, self._ordinal, ready.native, ffi.new("ag_operands *", operands))


def _kept(address: int, output: Output, number: int) -> Argument:
    count, nbytes = math.prod(output.shape), output.nbytes
    tf_type = _BITS[nbytes // count if count else 1]
    return Argument(tf_type, lib.AG_ON_DEVICE, tuple(output.shape), number, address, nbytes)


def _keyed(row: Array, number: int) -> Argument:
    address = row.ctypes.data
    return Argument(types_pb2.DT_INT64, lib.AG_KEYED, row.shape, number, address, row.nbytes)


class Runner:
    """Serves one kernel, and keeps its recent plans, as the shim does for other ops."""

    def __init__(
        self,
        graph: Subgraph,
        number: int,
        planner_of: Callable[[Subgraph], Planner],
        hand_over: Callable[[Subgraph, Plan], Any],
    ) -> None:
        self._graph, self._number = graph, number
        self._planner_of, self._hand_over = planner_of, hand_over
        kinds = (*graph.input_kinds, lib.AG_KEYED, *[lib.AG_ON_DEVICE] * MOST_KEPT)
        self._counting = _as(_Counting, graph, host_results=1, waits=True)
        self._advancing = _as(_Advancing, graph, host_results=1, input_kinds=kinds)
        self._filling = _as(_Filling, graph, input_kinds=kinds)
        self._recent = LruCache[object, list[_Ready]](_MOST_PLANS)

    def _ready(self, stage: Subgraph, device: Device, given: Sequence[Argument]) -> _Ready:
        key = type(stage), device, device.profile.tf32, *(x.signature for x in given)
        held = self._recent.get(key, list)
        if not held or 0 < held[0].plan.lease <= held[0].runs:
            plan = self._planner_of(stage).plan(device, given, self._graph, self._number)
            held[:] = [
                _Ready(plan, ffi.gc(self._hand_over(self._graph, plan), lib.ag_plan_release))
            ]
        held[0].runs += 1
        return held[0]

    def run(
        self, device: Device, ordinal: int, arguments: Sequence[Argument], context: Any
    ) -> list[tuple[int, tuple[int, ...]]]:
        """Each output's address and shape. Raises `Refusal` before any output exists."""
        first, operation = len(arguments), self._graph.operations[0]
        with ExitStack() as tensors:
            own = _Call(ordinal, context, tensors)

            def count(stage: Subgraph, given: Sequence[Argument]) -> tuple[Array, list[Argument]]:
                ready = self._ready(stage, device, given)
                counts = np.empty(ready.plan.outputs[0].shape, np.int64)
                with tensors.pop_all():  # what the last round kept goes after this one
                    numbered = enumerate(ready.plan.outputs[1:], first + 1)
                    kept = [_kept(own.scratch(x.nbytes), x, number) for number, x in numbered]
                    own.replay(ready, given, [counts.ctypes.data, *(x.address for x in kept)])
                return counts, kept

            counts, kept = count(self._counting, arguments)
            while operation.op in data_sizes.OPS_IN_ROUNDS and counts[0, 0] > 0:
                counts, kept = count(self._advancing, [*arguments, _keyed(counts[0], first), *kept])
            calls = [[*arguments, _keyed(row, first), *kept] for row in counts]
            plans = [self._ready(self._filling, device, given) for given in calls]
            outputs, written = enumerate(operation.output_types), []
            for ready, given in zip(plans, calls, strict=True):
                wanted = ready.plan.outputs
                results = [(own.output(*next(outputs), x), tuple(x.shape)) for x in wanted]
                own.replay(ready, given, [address for address, _ in results])
                written += results
            return written
