"""A report's figures. The fields are its JSON keys; times are in seconds and sizes in bytes."""

from __future__ import annotations

import typing
from dataclasses import dataclass, field, is_dataclass
from typing import Any

FUNCTION = "the function with "  # starts a cluster's name; a single op's is its type


@dataclass
class DeviceUse:
    device: str  # as TensorFlow names it
    name: str
    kind: str
    driver: str
    memory: int
    launches: int = 0
    kernel_seconds: float = 0
    copy_seconds: float = 0
    narrow_seconds: float = 0  # in launches with fewer work-groups than a GPU has compute units
    peak_bytes: int = 0  # in tensors and scratch memory
    reserved_bytes: int = 0  # the most that was held from the driver


@dataclass
class KernelUse:
    source: str  # the name in the script's graph of the op that costs most in it
    ops: list[str]
    kernels: list[str]
    launches: int = 0
    seconds: float = 0


@dataclass
class Copies:
    direction: str
    count: int = 0
    bytes: int = 0
    seconds: float = 0


@dataclass
class Fallback:
    op: str
    reason: str
    count: int = 0
    seconds: float = 0


@dataclass
class Rebuild:
    name: str
    cause: str
    count: int = 0
    seconds: float = 0


@dataclass
class Lane:
    name: str
    spans: list[Any]  # start, end, the share of that which was busy, commands, the longest's name


@dataclass
class MemoryPlot:
    device: str
    points: list[Any]  # time, bytes in use, bytes reserved


@dataclass(repr=False)
class Figures:
    not_in_use: str = ""  # why TensorFlow was stock, if it was
    is_complete: bool = False
    seconds: float = 0
    devices: list[DeviceUse] = field(default_factory=list)
    kernels: list[KernelUse] = field(default_factory=list)  # the slowest first, as are the others
    copies: list[Copies] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    rebuilds: list[Rebuild] = field(default_factory=list)
    build_seconds: float = 0
    kernels_built: int = 0
    kernels_loaded: int = 0
    compiled_steps: int = 0  # runs of a cluster
    single_ops: int = 0
    steady_seconds: float = 0  # from step to step, where no build came between
    dropped_records: int = 0
    skipped_patches: list[str] = field(default_factory=list)  # speed patches, with the reason
    timeline: list[Lane] = field(default_factory=list)
    memory: list[MemoryPlot] = field(default_factory=list)

    @property
    def launches(self) -> int:
        return sum(x.launches for x in self.devices)

    @property
    def times(self) -> dict[str, float]:
        """Devices work side by side, so the busiest counts. Python has what is left."""
        busiest = sorted(self.devices, key=lambda x: x.kernel_seconds + x.copy_seconds)[-1:]
        known = {
            "kernels": sum(x.kernel_seconds for x in busiest),
            "copies": sum(x.copy_seconds for x in busiest),
            "builds": self.build_seconds,
            "fallbacks": sum(x.seconds for x in self.fallbacks),
        }
        return {**known, "python": max(self.seconds - sum(known.values()), 0)}


def restored(kind: Any, stored: Any) -> Any:
    """The inverse of `asdict`."""
    if isinstance(kind, type) and is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        return kind(**{name: restored(hints[name], x) for name, x in stored.items()})
    if typing.get_origin(kind) is list:
        return [restored(typing.get_args(kind)[0], x) for x in stored]
    return stored
