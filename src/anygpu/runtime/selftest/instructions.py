"""The special instructions: which cards may have each, and the probe that it must pass there."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from anygpu.ir import compose, evaluate
from anygpu.ir.dtypes import FLOAT32, INT32, Array
from anygpu.ir.graph import Graph
from anygpu.ir.symbolic.sizes import Scope
from anygpu.kernels.kernel import assemble
from anygpu.kernels.language import INT, Builder
from anygpu.kernels.language.subgroups import Wave
from anygpu.kernels.work import Buffer
from anygpu.runtime.device import Device, DeviceError
from anygpu.runtime.devices.info import DeviceInfo
from anygpu.runtime.execution.standalone import run
from anygpu.runtime.measuring.timing import loaded_kernels
from anygpu.runtime.selftest.comparison import difference


@dataclass(frozen=True)
class Instruction:
    name: str  # builds define HAS_NAME once it has passed
    kind: str  # of each kind, the first that passes is used
    suits: Callable[[DeviceInfo], bool]
    probe: Callable[[Device], None]  # on a device that is told it has the instruction; may raise


def require_same(actual: Array, expected: Array, tolerance: float = 0) -> None:
    if fault := difference(actual, expected, tolerance):
        raise DeviceError(fault)


def require_agreement(
    device: Device, graph: Graph, arrays: list[Array], tolerance: float = 0
) -> None:
    """With NumPy's results."""
    for pair in zip(run(device, graph, arrays), evaluate.run(graph, arrays), strict=True):
        require_same(*pair, tolerance)


def _probe_shuffles(device: Device) -> None:
    """Each lane reads each lane of its wave, and then the schedules sum rows that way."""
    profile, random = device.profile, np.random.default_rng(0)
    lanes, items = profile.wave, 2 * profile.group_size
    words = random.integers(-(2**31), 2**31, items, np.int32)
    source, target = Buffer(INT32, items), Buffer(INT32, lanes * items)
    kernel = Builder()
    wave, item = Wave(kernel, lanes), kernel.item(items)
    own, results = kernel.let(kernel.buffer(source)[item]), kernel.buffer(target, written=True)
    with kernel.count("mask", INT, 0, lanes) as mask:
        results[mask * items + item] = wave.shuffle(own, wave.lane ^ mask)
    shuffles = assemble([kernel.finish("shuffles", items, items, profile.group_size)], profile)
    data = {source: words, target: np.zeros(lanes * items, INT32)}
    with loaded_kernels(device, [shuffles], data, Scope()) as ready:
        ready.launch()
        (actual,) = ready.results()
    require_same(actual, words[np.arange(lanes)[:, None] ^ np.arange(items)].ravel())

    x = compose.parameter("x", (5, 1500), FLOAT32)
    graph = Graph((x.node,), (x.sum(axis=1).node,))
    require_agreement(device, graph, [random.integers(-9, 9, (5, 1500)).astype(np.float32)])


def _shuffle(name: str, suits: Callable[[DeviceInfo], bool]) -> Instruction:
    return Instruction(f"shuffle_{name}", "shuffle", suits, _probe_shuffles)


def _has(extension: str) -> Callable[[DeviceInfo], bool]:
    return lambda info: extension in info.extensions.split()


INSTRUCTIONS = (
    _shuffle("ptx", lambda info: info.maker == "NVIDIA" and not info.is_mesa),
    _shuffle("amd", lambda info: info.maker == "AMD" and not info.is_mesa),
    _shuffle("intel", _has("cl_intel_required_subgroup_size")),
    _shuffle("cl3", _has("cl_khr_subgroup_shuffle")),
    _shuffle("cl2", _has("cl_khr_subgroup_shuffle")),
)
