"""Timing a case on the device, in turns with other libraries, on data that is already in place."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from anygpu.analysis.cases.case import Case
from anygpu.analysis.errors import AnalysisError
from anygpu.ir.dtypes import Array
from anygpu.runtime.device import Device
from anygpu.runtime.execution import standalone
from anygpu.runtime.measuring import timing
from anygpu.runtime.measuring.peaks import Peaks
from anygpu.runtime.selftest.comparison import difference

OURS = "anygpu"
_ROUND_SECONDS = 0.05
_REST_SECONDS = 0.02  # lets the other side's threads stop spinning


@dataclass(frozen=True)
class Side:
    """One library's form of a case."""

    launch: Callable[[], object]
    finish: Callable[[], object]  # waits for all that was launched
    results: Callable[[], Sequence[Array]]  # of the last launch


# Gives None for a case that the library lacks.
Peer = Callable[[Case, Sequence[Array]], Side | None]


@dataclass(frozen=True)
class Result:
    name: str
    seconds: dict[str, float]  # the best of each side
    flops: float
    share_of_peak: float
    bandwidth: float  # of the least that must move: each input and each output once
    share_of_bandwidth: float


def measure(
    case: Case, device: Device, peers: Mapping[str, Peer], peaks: Peaks, rounds: int
) -> Result:
    """Each peer must first agree with our results."""
    graph, arrays = case.graph(), case.arrays()
    with standalone.loaded(device, graph, standalone.build(device, graph), [], arrays) as ours:
        ours.launch()
        sides = {OURS: Side(ours.launch, device.finish, ours.results)}
        for name, peer in peers.items():
            if (side := peer(case, arrays)) is None:
                continue
            for actual, expected in zip(ours.results(), side.results(), strict=True):
                if fault := difference(actual, expected, 1e-3):
                    raise AnalysisError(f"{case.name} differs from {name}'s: {fault}")
            sides[name] = side
        seconds = _best_in_turns(sides, rounds)
    moved = sum(int(x.size) * x.dtype.itemsize for x in (*graph.parameters, *graph.outputs))
    flops, bandwidth = case.flop / seconds[OURS], moved / seconds[OURS]
    return Result(
        case.name, seconds, flops, flops / peaks.flops, bandwidth, bandwidth / peaks.bandwidth
    )


def _best_in_turns(sides: Mapping[str, Side], rounds: int) -> dict[str, float]:
    def seconds(side: Side, repeats: int) -> float:
        time.sleep(_REST_SECONDS)
        return timing.seconds(side.launch, side.finish, repeats)

    repeats = {name: max(int(_ROUND_SECONDS / seconds(x, 1)), 1) for name, x in sides.items()}
    times = [{name: seconds(x, repeats[name]) for name, x in sides.items()} for _ in range(rounds)]
    return {name: min(x[name] for x in times) for name in sides}
