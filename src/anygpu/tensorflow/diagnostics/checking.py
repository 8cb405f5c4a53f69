"""ANYGPU_CHECK: each plan's results beside those of TensorFlow's CPU kernels, on the same inputs.

The device's results are kept whatever the check finds, so the script runs as it would without it.
"""

from __future__ import annotations

import atexit
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from anygpu.ir.dtypes import Array
from anygpu.messages import counted, say
from anygpu.runtime.device import Device, pointer_to
from anygpu.runtime.native import ffi, lib
from anygpu.settings import Log
from anygpu.tensorflow.api import capi
from anygpu.tensorflow.api.nodes import IR_TYPES
from anygpu.tensorflow.api.status import StatusError
from anygpu.tensorflow.execution import cpu, fallback
from anygpu.tensorflow.execution.arguments import Argument
from anygpu.tensorflow.lowerings.registry import DEVICE_ONLY
from anygpu.tensorflow.subgraphs import naming
from anygpu.tensorflow.subgraphs.subgraph import Subgraph

# Of a tensor's largest value, by the bits of the fraction in the coarsest type that went into it.
_TOLERANCES = {7: 1e-1, 10: 2e-2, 23: 1e-3, 52: 1e-8}
Lookup = Callable[[int, int, Any], tuple[Subgraph, cpu.Kernels, Device, Sequence[Argument]]]


def _fraction_bits(dtype: Any) -> int | None:
    try:
        return int(ml_dtypes.finfo(dtype).nmant)
    except ValueError:
        return None


def difference(actual: Array, expected: Array, coarsest: int = 52) -> str:
    """Empty if they agree."""
    if actual.shape != expected.shape:
        return f"has the shape {list(actual.shape)}, and {list(expected.shape)} on the CPU"
    if (bits := _fraction_bits(expected.dtype)) is None:
        wrong = actual != expected
    else:
        ours, theirs = (x.astype(np.complex128) for x in (actual, expected))
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        allowed = _TOLERANCES.get(min(bits, coarsest), 0.25) * max(scale, 1e-3)
        wrong = ~np.isclose(ours, theirs, rtol=0, atol=allowed, equal_nan=True)
    if not wrong.any():
        return ""
    at = tuple(np.argwhere(wrong)[0].tolist())
    return (
        f"differs in {int(wrong.sum()):,} of {counted(wrong.size, 'element')}; at {list(at)} it is "
        f"{actual[at]}, and {expected[at]} on the CPU"
    )


class Checker:
    def __init__(self, look_up: Lookup) -> None:
        self._look_up, self._pending = look_up, threading.local()
        self._said: set[object] = set()
        self._outcomes = {name: itertools.count() for name in ("agreed", "differed", "skipped")}
        self._callback = ffi.callback("ag_checker", self._check)
        lib.ag_set_checker(self._callback)
        atexit.register(self._summarize)

    def _check(
        self, number: int, ordinal: int, tensors: Any, outputs: Any, shapes: Any, status: Any
    ) -> None:
        with capi.reporting_to(status):
            graph, kernels, device, arguments = self._look_up(number, ordinal, tensors)
            if not outputs:
                self._pending.expected = self._on_cpu(graph, kernels, device, arguments)
            elif (expected := vars(self._pending).pop("expected")) is not None:
                targets = [*_results(graph, outputs, shapes), *_variables(arguments)]
                self._compare(graph, device, arguments, targets, expected)

    def _on_cpu(
        self, graph: Subgraph, kernels: cpu.Kernels, device: Device, arguments: Sequence[Argument]
    ) -> list[Array] | None:
        if graph.drawing:
            why = "it draws random numbers"
        elif any(DEVICE_ONLY.fullmatch(x.op) for x in graph.operations):
            why = "it has no CPU kernel"
        else:
            inputs = fallback.inputs_on_cpu(arguments, device)
            try:
                results = graph.run(inputs, kernels.run)
                pairs = zip(arguments, inputs, strict=True)
                variables = [(x.tf_type, h) for x, h in pairs if x.kind == lib.AG_VARIABLE]
                results += itertools.starmap(cpu.read_variable, variables)
                return list(map(cpu.array_of, results))
            except StatusError as error:
                why = f"the CPU refuses it: {error}"
        next(self._outcomes["skipped"])
        level = Log.NORMAL if graph.is_cluster or "refuses" in why else Log.BUILDS
        self._once(graph, f"{naming.title(graph)} is not compared, since {why}", level)
        return None

    def _compare(
        self,
        graph: Subgraph,
        device: Device,
        arguments: Sequence[Argument],
        targets: Sequence[tuple[str, int, tuple[int, ...], bool]],
        expected: Sequence[Array],
    ) -> None:
        types = {IR_TYPES[t] for x in graph.operations for t in x.output_types if t in IR_TYPES}
        coarsest = min(filter(None, map(_fraction_bits, types)), default=52)
        for (name, address, shape, on_host), wanted in zip(targets, expected, strict=True):
            actual = np.empty(shape, wanted.dtype)
            if not on_host:
                device.check(lib.ag_read(pointer_to(actual), address, actual.nbytes), "a check")
            elif actual.nbytes:
                ffi.memmove(pointer_to(actual), ffi.cast("void *", address), actual.nbytes)
            if found := difference(actual, wanted, coarsest):
                next(self._outcomes["differed"])
                step = "ANYGPU_CHECK=ops finds the op"
                if not graph.is_cluster:
                    step = f"ANYGPU_CPU_OPS={naming.title(graph)} sends it to the CPU"
                given = ", ".join(map(str, arguments[:6])) + ", ..." * (len(arguments) > 6)
                self._once(graph, f"in {naming.title(graph)} on {given}, {name} {found}. {step}")
                return
        next(self._outcomes["agreed"])

    def _once(self, graph: Subgraph, line: str, level: Log = Log.NORMAL) -> None:
        if (key := (hash(graph.structure), line[:3])) not in self._said:
            self._said.add(key)
            say(f"check: {line}", level)

    def _summarize(self) -> None:
        counts = (f"{next(counter):,} {name}" for name, counter in self._outcomes.items())
        say(f"check against the CPU: {', '.join(counts)}")


def _results(
    graph: Subgraph, outputs: Any, shapes: Any
) -> Iterator[tuple[str, int, tuple[int, ...], bool]]:
    positions = {x.name: k for k, x in enumerate(graph.operations)}
    for k, (name, port) in enumerate(graph.results):
        source = naming.op_name(graph, positions[name])
        dims = ffi.cast("int64_t *", shapes + 1)
        shape = tuple(dims[0 : shapes.rank])
        yield f"the result {source}:{port}", outputs[k], shape, k < graph.host_results
        shapes = ffi.cast("ag_output *", dims + len(shape))


def _variables(arguments: Sequence[Argument]) -> Iterator[tuple[str, int, tuple[int, ...], bool]]:
    for x in arguments:
        if x.kind == lib.AG_VARIABLE:
            yield f"a variable {x}", x.address, x.shape, False
