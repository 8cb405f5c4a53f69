"""Running a saved training step: its time, and its results against NumPy's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from anygpu.analysis.errors import AnalysisError
from anygpu.ir import evaluate
from anygpu.ir.dtypes import FLOAT64, FLOATS, HALVES, Array
from anygpu.ir.graph import Graph
from anygpu.ir.symbolic.sizes import hint
from anygpu.runtime.device import Device
from anygpu.runtime.execution import preparing, standalone
from anygpu.runtime.execution.binding import Slot
from anygpu.runtime.execution.step_file import SavedStep
from anygpu.runtime.measuring import timing
from anygpu.runtime.selftest.comparison import difference, differing

_NUDGE = 2**-18  # of each input: as much as some dozens of roundings
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 2**-5  # of a result's largest element


@dataclass(frozen=True)
class Result:
    updated_elements: int
    launches: int
    seconds: float
    faults: list[str] | None  # None if it was not checked


@contextmanager
def loaded(
    device: Device, step: SavedStep, arrays: Sequence[Array], may_tune: bool = False
) -> Iterator[standalone.Loaded]:
    """Compiled as in training, with the tuned schedules and with plainer ones if need be."""
    graph, count = step.graph, len(step.graph.parameters)
    if not device.profile.fp64 and any(x.dtype == FLOAT64 for x in graph.nodes()):
        raise AnalysisError("it computes in float64, which the device lacks")
    slots = [Slot(number) for number in range(count + len(graph.outputs))]
    executable = preparing.prepare(
        device, graph, step.scope, slots[:count], slots[count:], may_tune=may_tune
    )
    with standalone.loaded(device, graph, executable, step.symbols, arrays) as ready:
        yield ready


def measure(device: Device, step: SavedStep, rounds: int, check: bool) -> Result:
    graph, arrays = step.graph, step.arrays()
    with loaded(device, step, arrays) as ready:
        before = device.launches
        ready.launch()
        launches, results, times = device.launches - before, ready.results(), []
        for _ in range(rounds):
            for position in graph.updates:  # training on noise could reach NaNs, and other speeds
                device.write(ready.slots[position], arrays[position])
            device.finish()
            times.append(timing.seconds(ready.launch, device.finish))
    weights = sum(hint(graph.parameters[position].size) for position in graph.updates)
    faults = _faults(step.example(), arrays, results) if check else None
    return Result(weights, launches, min(times), faults)


def _faults(graph: Graph, arrays: Sequence[Array], results: Sequence[Array]) -> list[str]:
    """Some results are rounding noise, as Adam's update for a gradient that is 0 in theory.
    So twice as many elements may differ as do when NumPy's own inputs change slightly."""
    expected = evaluate.run(graph, arrays)
    base = _HALF_TOLERANCE if any(x.dtype in HALVES for x in graph.nodes()) else _TOLERANCE
    if not any(difference(*pair, base) for pair in zip(results, expected, strict=True)):
        return []
    random, faults = np.random.default_rng(1), []
    nudged = [
        np.asarray(x * (1 + _NUDGE * random.standard_normal(x.shape))).astype(x.dtype)
        if x.dtype in FLOATS
        else x
        for x in arrays
    ]
    triples = zip(results, expected, evaluate.run(graph, nudged), strict=True)
    for number, (actual, wanted, moved) in enumerate(triples):
        if differing(actual, wanted, base).sum() > 2 * differing(moved, wanted, base).sum():
            faults.append(f"result {number}: {difference(actual, wanted, base)}")
    return faults
