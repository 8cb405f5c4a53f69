"""The Python side of the device: what the shim calls when it has no plan to replay."""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import secrets
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorflow.core.framework import graph_pb2, node_def_pb2

from anygpu import collector
from anygpu.caching import LruCache
from anygpu.kernels.profile import Profile
from anygpu.messages import say
from anygpu.runtime import interrupts
from anygpu.runtime.device import Device
from anygpu.runtime.devices.capacity import usable_memory
from anygpu.runtime.devices.info import DeviceInfo
from anygpu.runtime.forks import forks
from anygpu.runtime.native import ffi, lib
from anygpu.runtime.timeline import timeline
from anygpu.settings import settings
from anygpu.tensorflow.api import capi, references
from anygpu.tensorflow.api.nodes import INT32, VARIANT
from anygpu.tensorflow.api.status import StatusError
from anygpu.tensorflow.control.executor_lists import item_sum
from anygpu.tensorflow.diagnostics.checking import Checker
from anygpu.tensorflow.diagnostics.profiler import Profiler
from anygpu.tensorflow.execution import counting, cpu, fallback, host_moves, initializers, on_cpu
from anygpu.tensorflow.execution.arguments import Argument, arguments_of
from anygpu.tensorflow.execution.failures import PlanInUse, last_failure
from anygpu.tensorflow.execution.lowered import Refusal
from anygpu.tensorflow.execution.planner import Planner
from anygpu.tensorflow.execution.plans import Plan
from anygpu.tensorflow.execution.rebuilds import Retraces
from anygpu.tensorflow.execution.steps import Preparer
from anygpu.tensorflow.graph import extreme_positions, rewrite, stacking
from anygpu.tensorflow.graph.reference_variables import ReferencesAsResources
from anygpu.tensorflow.patches.required.configuration import tf32
from anygpu.tensorflow.subgraphs import placement, subgraph
from anygpu.tensorflow.subgraphs.naming import kernel_names
from anygpu.tensorflow.subgraphs.subgraph import Subgraph

_EXIT_SECONDS = 10  # how long the interpreter's exit waits for calls in other threads
# Planners that are kept after their kernels are gone, since TensorFlow often remakes those.
_RECENT_OPS, _RECENT_CLUSTERS = 512, 32


@dataclass
class _Kernel:
    graph: Subgraph
    planner: Planner
    adds_lists: bool  # then the graph follows the items' type, which no attribute tells
    cpu_kernels: cpu.Kernels = field(default_factory=on_cpu.Kernels)
    last_refusal: Refusal | None = None
    runner: counting.Runner | None = None  # if its results have sizes that depend on data


class Plugin:
    def __init__(self, infos: Sequence[DeviceInfo], profiles: Sequence[Profile]) -> None:
        self.infos, self.profiles = list(infos), list(profiles)  # by ordinal
        self.devices: dict[int, Device] = {}
        self._kernels: dict[int, _Kernel] = {}
        self._replayed: dict[int, PlanInUse | None] = {}  # by plan, while the shim has that
        self._op_planners = LruCache[object, Planner](_RECENT_OPS)
        self._cluster_planners = LruCache[object, Planner](_RECENT_CLUSTERS)
        self._retraces, self.preparer = Retraces(), Preparer()
        self._numbers = itertools.count()
        self._callbacks = {
            name: ffi.callback(member.type, getattr(self, f"_{name}"), onerror=interrupts.escaped)
            for name, member in ffi.typeof("ag_callbacks").fields
        }

    def connect(self) -> None:
        lib.ag_set_callbacks(ffi.new("ag_callbacks *", self._callbacks))
        self._offer(0)
        atexit.register(self._exit)
        self._profiler = Profiler()
        self._checker = Checker(self._to_check) if settings().check else None

    def _offer(self, first: int) -> None:
        lib.ag_withdraw_devices(first)
        for info in self.infos[first:]:
            name, vendor = info.title.encode(), info.vendor.encode()
            sizes = info.memory, usable_memory(info), info.largest_allocation
            lib.ag_offer_device(name, vendor, *sizes)

    def repeat_device(self, ordinals: range, times: int) -> None:
        """Offers a card so many times in place of these ordinals. Later cards get new ones."""
        if times == len(ordinals):
            return
        first, stop = ordinals.start, ordinals.stop
        if any(k >= first + min(times, len(ordinals)) for k in self.devices):
            raise RuntimeError("Virtual devices cannot be modified after being initialized")
        if len(self.infos) - len(ordinals) + times > lib.AG_MOST_DEVICES:
            raise ValueError(f"anygpu can have at most {lib.AG_MOST_DEVICES} logical devices")
        self.infos[first:stop] = [self.infos[first]] * times
        self.profiles[first:stop] = [self.profiles[first]] * times
        self._offer(first + min(times, len(ordinals)))

    def _exit(self) -> None:
        for ordinal in list(self.devices):
            try:
                capi.call(lib.ag_raise_failed_check, ordinal)
            except StatusError:  # it has been printed
                lib.ag_fail_at_exit()
        deadline = time.monotonic() + _EXIT_SECONDS
        while lib.ag_leave_python() and time.monotonic() < deadline:
            time.sleep(0.005)
        for device in self.devices.values():
            lib.ag_finish(device.native)  # drivers crash if they are unloaded under a kernel
        if not forks.is_child():
            fallback.summarize()

    def _open_device(self, ordinal: int) -> Any:
        interrupts.watch()
        libraries = list(dict.fromkeys(info.library for info in self.infos))
        try:
            self.devices[ordinal] = Device(self.infos[ordinal], self.profiles[ordinal], libraries)
        except Exception as error:
            say(f"cannot use GPU:{ordinal}: {error}")
            lib.ag_note_unopened(ordinal, str(error).encode(errors="replace"))
            return ffi.NULL
        timeline.attach(self.devices[ordinal])
        return self.devices[ordinal].native

    @collector.paused()
    def _create(self, encoded: Any, size: int, status: Any) -> Any:
        with capi.reporting_to(status):
            self._forget_retired()
            node = node_def_pb2.NodeDef.FromString(ffi.buffer(encoded, size)[:])
            adds_lists = node.op == "AddN" and node.attr["T"].type == VARIANT
            graph = item_sum(INT32) if adds_lists else subgraph.of_node(references.as_twin(node))
            number, kinds = next(self._numbers), graph.input_kinds
            self._kernels[number] = _Kernel(graph, self._planner(graph), adds_lists)
            if counting.serves(graph):
                runner = counting.Runner(graph, number, self._planner, self._hand_over)
                self._kernels[number].runner = runner
            kernel_names.remember(number, graph)
            states = [word for x in graph.drawing for word in _seeded(x.attributes)]
            return lib.ag_op_new(number, len(kinds), kinds, len(states) // 3, states)
        return ffi.NULL

    def _forget_retired(self) -> None:
        while (retired := lib.ag_take_retired()) >= 0:
            if retired in self._replayed:
                del self._replayed[retired]
            else:
                self._kernels.pop(retired).cpu_kernels.close()

    def _planner(self, graph: Subgraph) -> Planner:
        recent = self._cluster_planners if graph.is_cluster else self._op_planners
        return recent.get(graph.structure, lambda: Planner(graph, self._retraces, self.preparer))

    def _arguments(self, number: int, tensors: Any) -> tuple[_Kernel, list[Argument]]:
        kernel = self._kernels[number]
        if kernel.adds_lists:
            kernel.graph = item_sum(tensors[0].dtype)
            kernel.planner = self._planner(kernel.graph)
        return kernel, arguments_of(tensors, len(kernel.graph.input_kinds))

    def _to_check(
        self, number: int, ordinal: int, tensors: Any
    ) -> tuple[Subgraph, cpu.Kernels, Device, list[Argument]]:
        kernel, arguments = self._arguments(number, tensors)
        return kernel.graph, kernel.cpu_kernels, self.devices[ordinal], arguments

    def _plan(self, number: int, ordinal: int, tensors: Any, status: Any) -> Any:
        with capi.reporting_to(status):
            self._forget_retired()
            kernel, arguments = self._arguments(number, tensors)
            if not kernel.graph.is_cluster and placement.runs_on_host(kernel.graph.operations[0]):
                moves = host_moves.plan(kernel.graph.operations[0], kernel.cpu_kernels, arguments)
                return self._hand_over(kernel.graph, moves) if moves else ffi.NULL
            if kernel.runner:
                return ffi.NULL
            device = self.devices[ordinal]
            device.allow_tf32(tf32.is_on)
            try:
                with collector.paused(), interrupts.allowed():
                    if initializers.are_coming(kernel.graph, arguments):
                        initializers.begin_building(device)
                    plan = kernel.planner.plan(device, arguments, kernel.graph, number)
            except Refusal as refusal:
                kernel.last_refusal = Refusal(refusal.op, refusal.reason)  # without the traceback
                return ffi.NULL
            return self._hand_over(kernel.graph, plan)
        return ffi.NULL

    def _hand_over(self, graph: Subgraph, plan: Plan) -> Any:
        number, words = next(self._numbers), plan.words()
        if not (native := lib.ag_plan_new(number, words, len(words))):
            raise MemoryError("the host has no room for a plan")
        self._replayed[number] = PlanInUse(plan.binding, graph) if plan.binding else None
        return native

    def _fall_back(
        self, number: int, ordinal: int, tensors: Any, context: Any, has_begun: Any, status: Any
    ) -> None:
        must_finish = (
            lib.ag_is_committed() or lib.AG_VARIABLE in self._kernels[number].graph.input_kinds
        )
        with interrupts.deferred() if must_finish else contextlib.nullcontext():
            has_begun[0] = must_finish
            with capi.reporting_to(status):
                self._run_without_a_plan(number, ordinal, tensors, context)

    def _run_without_a_plan(self, number: int, ordinal: int, tensors: Any, context: Any) -> None:
        kernel, arguments = self._arguments(number, tensors)
        graph, device, refusal = kernel.graph, self.devices[ordinal], kernel.last_refusal
        if kernel.runner:  # it has no single plan, but runs on the device
            self._forget_retired()
            run = functools.partial(kernel.runner.run, device, ordinal, arguments, context)
            try:
                if self._checker:
                    self._checker.around(run, graph, kernel.cpu_kernels, device, arguments)
                else:
                    run()
                return
            except Refusal as refused:
                refusal = Refusal(refused.op, refused.reason)
        fallback.run(graph, kernel.cpu_kernels, refusal, device, ordinal, arguments, context)

    def _explain(self, failure: Any, status: Any) -> None:
        with capi.reporting_to(status):
            failed = self._replayed[failure.plan]
            assert failed, "only a plan with launches has checks"
            error = failed.error(failure)
            last_failure.note(StatusError(error.code, str(error)), sys._getframe().f_back)
            raise error

    @collector.paused()
    def _optimize(self, encoded: Any, size: int, item: Any, result: Any) -> None:
        try:
            graph = graph_pb2.GraphDef.FromString(ffi.buffer(encoded, size)[:])
            preserved, fetched = (
                capi.node_names(item, x) for x in ("NodesToPreserve", "FetchNodes")
            )
            rejoined, has_float64 = stacking.rejoin(graph), all(x.fp64 for x in self.profiles)
            as_resources = ReferencesAsResources(graph, preserved, fetched)
            shapes = capi.InferredShapes(item)
            extreme_positions.fix_sizes(graph, preserved, shapes)
            if rewrite.form_clusters(graph, preserved, fetched, has_float64, shapes) or rejoined:
                as_resources.restore()
                rewritten = graph.SerializeToString()
                lib.ag_set_graph(result, rewritten, len(rewritten))
        except Exception as error:
            say(f"a graph runs op by op, because clustering it failed: {error!r}")


def _seeded(attributes: dict[str, Any]) -> list[int]:
    seed, second = attributes.get("seed", 0), attributes.get("seed2", 0)
    if not seed and not second:
        seed, second = secrets.randbits(64), secrets.randbits(64)
    return [0, second % 2**64, seed % 2**64]
