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
from anygpu.tensorflow.api import capi
from anygpu.tensorflow.api.nodes import IR_TYPES
from anygpu.tensorflow.api.status import StatusError
from anygpu.tensorflow.diagnostics.reference import Reference
from anygpu.tensorflow.execution import cpu, fallback
from anygpu.tensorflow.execution.arguments import Argument
from anygpu.tensorflow.subgraphs import naming
from anygpu.tensorflow.subgraphs.subgraph import Subgraph

# Of a tensor's largest value, by the bits of the fraction in the coarsest type that went into it.
_TOLERANCES = {7: 1e-1, 10: 2e-2, 23: 1e-3, 52: 1e-8}
Written = Sequence[tuple[int, tuple[int, ...]]]  # the address and shape of each result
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
            if not outputs:  # the launches will change the variables
                self._pending.inputs = fallback.inputs_on_cpu(arguments, device)
                return
            inputs = vars(self._pending).pop("inputs")
            reference = Reference(kernels, device, _states(graph, outputs[-1]))
            written = list(_written(len(graph.results), outputs, shapes))
            self._judge(graph, reference, device, arguments, inputs, written)

    def around(
        self,
        run: Callable[[], Written],
        graph: Subgraph,
        kernels: cpu.Kernels,
        device: Device,
        arguments: Sequence[Argument],
    ) -> None:
        """For an op that takes several plans."""
        inputs = fallback.inputs_on_cpu(arguments, device)
        self._judge(graph, Reference(kernels, device, {}), device, arguments, inputs, run())

    def _judge(
        self,
        graph: Subgraph,
        reference: Reference,
        device: Device,
        arguments: Sequence[Argument],
        inputs: Sequence[Any],
        written: Written,
    ) -> None:
        try:
            results = graph.run(inputs, reference.run)
            pairs = zip(arguments, inputs, strict=True)
            variables = [(x.tf_type, h) for x, h in pairs if x.kind == lib.AG_VARIABLE]
            results += itertools.starmap(cpu.read_variable, variables)
        except StatusError as error:
            next(self._outcomes["skipped"])
            title = naming.title(graph)
            self._once(graph, f"{title} is not compared, since the CPU refuses it: {error}")
            return
        targets = [*_results(graph, written), *_variables(arguments)]
        self._compare(graph, device, arguments, targets, list(map(cpu.array_of, results)))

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

    def _once(self, graph: Subgraph, line: str) -> None:
        if (key := (hash(graph.structure), line[:3])) not in self._said:
            self._said.add(key)
            say(f"check: {line}")

    def _summarize(self) -> None:
        counts = (f"{next(counter):,} {name}" for name, counter in self._outcomes.items())
        say(f"check against the CPU: {', '.join(counts)}")


def _states(graph: Subgraph, address: int) -> dict[str, Array]:
    words = ffi.cast("uint64_t(*)[3]", address)
    return {x.name: np.array(list(words[k]), np.uint64) for k, x in enumerate(graph.drawing)}


def _written(count: int, outputs: Any, shapes: Any) -> Iterator[tuple[int, tuple[int, ...]]]:
    for k in range(count):
        dims = ffi.cast("int64_t *", shapes + 1)
        yield outputs[k], tuple(dims[0 : shapes.rank])
        shapes = ffi.cast("ag_output *", dims + shapes.rank)


def _results(graph: Subgraph, written: Written) -> Iterator[tuple[str, int, tuple[int, ...], bool]]:
    positions = {x.name: k for k, x in enumerate(graph.operations)}
    for k, ((name, port), place) in enumerate(zip(graph.results, written, strict=True)):
        source = naming.op_name(graph, positions[name])
        yield f"the result {source}:{port}", *place, k < graph.host_results


def _variables(arguments: Sequence[Argument]) -> Iterator[tuple[str, int, tuple[int, ...], bool]]:
    for x in arguments:
        if x.kind == lib.AG_VARIABLE:
            yield f"a variable {x}", x.address, x.shape, False
