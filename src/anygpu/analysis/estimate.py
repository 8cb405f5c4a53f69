"""A program's figures for a card that is not there, and from them an estimate of its time.

docs/gpu.md gives the method. No constant here was fitted to a measurement.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from anygpu.analysis import offline, traffic
from anygpu.analysis.offline import Report
from anygpu.analysis.traffic import Traffic
from anygpu.compiler import memory
from anygpu.compiler.program import Program
from anygpu.ir.symbolic.sizes import hint
from anygpu.kernels.kernel import Kernel, Launches, Repeat
from anygpu.kernels.profile import PROFILES, Profile


class Card(NamedTuple):
    name: str
    units: int  # that each run whole work-groups; Intel's are subslices
    lanes: int  # multiply-adds in a cycle
    hertz: float  # boosted
    bandwidth: float  # bytes in a second
    matrix_lanes: int = 0  # multiply-adds of float16 into float32 in a cycle, on matrix units
    like: str = ""  # its profile and compiler, if it has none of its own


CARDS = {
    "gfx803": Card("RX 580", 36, 2304, 1340e6, 256e9),
    "gfx900": Card("RX Vega 64", 64, 4096, 1546e6, 484e9),
    "gfx1010": Card("RX 5700", 36, 2304, 1725e6, 448e9),
    "gfx1030": Card("RX 6800 XT", 72, 4608, 2250e6, 512e9),
    # The next two can double their lanes by issuing instructions in pairs, which is left out.
    "gfx1100": Card("RX 7900 XTX", 96, 6144, 2500e6, 960e9, 24576),
    "gfx1201": Card("RX 9070 XT", 64, 4096, 2970e6, 640e9, 32768),
    "sm61": Card("GTX 1050", 5, 640, 1455e6, 112e9),
    "sm75": Card("RTX 2060", 30, 1920, 1680e6, 336e9, 7680),
    "sm86": Card("RTX 3060", 28, 3584, 1777e6, 360e9, 7168),
    "sm120": Card("RTX 5070", 48, 6144, 2512e6, 672e9, 12288),
    "gen9": Card("HD 620", 3, 192, 1050e6, 34e9),
    "gen12": Card("Iris Xe", 6, 768, 1300e6, 68e9),
    "dg2": Card("Arc A770", 32, 4096, 2100e6, 560e9, 32768),
    "rtx3090": Card("RTX 3090", 82, 10496, 1695e6, 936e9, 20992, like="sm86"),
}
LAUNCH_SECONDS = 10e-6
_LATENCY_SECONDS = 0.4e-6  # of a load that the next iteration waits for
_ATTAINED = 0.75  # of the published instruction rate and bandwidth
_INDEXING = 3  # instructions for each that `effort` counts, outside the tiles
_BLOCK_BYTES = 256 << 20

LARGE_PRODUCT = 1 << 27  # multiply-adds
LARGE_TRAFFIC = 1 << 20  # bytes
_LEAST_SHARE, _LEAST_WAVES, _LEAST_COALESCING, _LEAST_FILL = 0.7, 2, 0.75, 0.75


def profile_of(target: str) -> Profile:
    card = CARDS[target]
    return replace(PROFILES[card.like or target], compute_units=card.units)


@dataclass(frozen=True)
class Figures:
    """Of one kernel."""

    kernel: Kernel
    target: str
    launches: int
    report: Report
    traffic: Traffic

    @property
    def multiply_adds(self) -> int:
        return sum(hint(step.multiply_adds) for step in self.kernel.sections)

    @property
    def matrix_multiply_adds(self) -> int:
        return sum(hint(x.multiply_adds) for x in self.kernel.sections if x.on_matrix_unit)

    @property
    def fill(self) -> float:
        """The share of the compute units' rounds in which they have a work-group."""
        groups, units = hint(self.kernel.items) // self.kernel.group, self._units
        return groups / (-(-groups // units) * units) if groups else 1

    @property
    def _units(self) -> int:
        return CARDS[self.target].units

    @property
    def bounds(self) -> dict[str, float]:
        """The seconds that each limit demands for a launch."""
        card, instructions = CARDS[self.target], _INDEXING * float(hint(self.kernel.effort))
        if self.multiply_adds:
            issued = sum(hint(x.multiply_adds) / x.per_instruction for x in self.kernel.sections)
            instructions = issued / (self.report.multiply_add_share or _LEAST_SHARE)
        cycles = instructions / card.lanes + self.matrix_multiply_adds / max(card.matrix_lanes, 1)
        return {
            "arithmetic": cycles / (card.hertz * _ATTAINED * self.fill),
            "memory": self.traffic.moved / (card.bandwidth * _ATTAINED * self.traffic.coalescing),
            "latency": self.traffic.iterations * _LATENCY_SECONDS,
        }

    @property
    def seconds(self) -> float:
        """For all its launches."""
        return self.launches * (LAUNCH_SECONDS + max(self.bounds.values()))

    def shortfalls(self) -> Iterator[str]:
        """The aims of the schedules that it misses."""
        report, is_large = self.report, self.multiply_adds >= LARGE_PRODUCT
        if report.spills:
            yield f"spills {report.spills} words"
        if is_large and self.target.startswith("gfx"):
            share = report.multiply_add_share or 0
            if share < _LEAST_SHARE and not self.matrix_multiply_adds:
                yield f"has {share:.0%} multiply-adds"
            if report.waves < _LEAST_WAVES:
                yield f"has {report.waves} wave"
        if self.traffic.moved >= LARGE_TRAFFIC and self.traffic.coalescing < _LEAST_COALESCING:
            yield f"is {self.traffic.coalescing:.0%} coalesced"
        is_long = max(self.bounds.values()) > 10 * LAUNCH_SECONDS
        groups = hint(self.kernel.items) // self.kernel.group
        if is_long and groups < _LEAST_FILL * self._units:
            yield f"has {groups} work-groups for {self._units} compute units"


def _counted(launches: Launches, times: int = 1) -> Iterator[tuple[Kernel, int]]:
    for launch in launches:
        if isinstance(launch, Repeat):
            yield from _counted(launch.launches, times * hint(launch.iteration.extent))
        else:
            yield launch, times


def figures(program: Program, target: str) -> list[Figures]:
    """Kernels with the same code and sizes have one entry."""
    reports = offline.reports(program.kernels, CARDS[target].like or target)
    counts = Counter[object]()
    kernels: dict[object, Kernel] = {}
    for kernel, times in _counted(program.launches):
        key = (kernel.name, *map(str, kernel.sizes), *(hint(x.nbytes) for x in kernel.buffers))
        kernels[key] = kernel
        counts[key] += times
    return [
        Figures(x, target, counts[key], reports[x.name], traffic.of(x))
        for key, x in kernels.items()
    ]


def peak_memory(program: Program) -> int:
    """The parameters, the outputs and the scratch blocks."""
    tensors = {*program.parameters, *program.outputs}
    spans = memory.lifetimes(program, tensors)
    blocks, _ = memory.place(spans, [hint(x.buffer.nbytes) for x in spans], _BLOCK_BYTES)
    return sum(blocks) + sum(hint(x.nbytes) for x in tensors)


def totals(program: Program, found: list[Figures]) -> dict[str, int]:
    """The figures that do not depend on timing."""
    return {
        "launches": sum(x.launches for x in found),
        "bytes_moved": sum(x.launches * x.traffic.moved for x in found),
        "peak_memory": peak_memory(program),
        "spills": sum(x.report.spills for x in found),
        "shortfalls": sum(len(list(x.shortfalls())) for x in found),
    }


def matrix_share(found: list[Figures]) -> float:
    """Of the multiply-adds in tiles, those on matrix units."""
    every = sum(x.launches * x.multiply_adds for x in found)
    return sum(x.launches * x.matrix_multiply_adds for x in found) / max(every, 1)


def parts(found: list[Figures]) -> dict[str, float]:
    """The estimated seconds by kernel family, the largest first. Launching is a part too."""
    seconds: dict[str, float] = {"launches": sum(x.launches for x in found) * LAUNCH_SECONDS}
    for x in found:
        family = x.kernel.name.partition("_")[0]
        seconds[family] = seconds.get(family, 0) + x.launches * max(x.bounds.values())
    return dict(sorted(seconds.items(), key=lambda pair: -pair[1]))
