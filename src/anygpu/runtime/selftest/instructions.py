"""The special instructions: which cards may have each, and the probe that it must pass there."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from anygpu.compiler.program import compile_graph
from anygpu.ir import compose, evaluate
from anygpu.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, Array, DType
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

_DPAS = "cl_intel_subgroup_matrix_multiply_accumulate"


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


def _probe_halves(device: Device) -> None:
    for dtype in (FLOAT16, *[BFLOAT16] * device.profile.has_matrix_unit(BFLOAT16)):
        _probe_products(device, dtype)


def _probe_tf32(device: Device) -> None:
    device.allow_tf32(True)
    _probe_products(device, FLOAT32)


def _probe_products(device: Device, dtype: DType) -> None:
    """Each layout, in whole tiles and at an edge. Sums in 16 bits would miss the
    tolerance. Small gradients need float16's denormals, and loss scaling needs its infinities."""
    profile, random = device.profile, np.random.default_rng(0)
    for is_turned in (False, True):
        m, k, n = (72, 40, 152) if is_turned else (256, 64, 128)
        a, b = random.standard_normal((m, k)), random.standard_normal((k, n))
        if is_turned:
            a *= 2.0**-17
            a[1, 2], b[3, 4] = np.inf, np.nan
        if dtype == FLOAT32:  # to what TF32 holds
            a, b = a.astype(FLOAT16), b.astype(FLOAT16)
        arrays = [np.ascontiguousarray(x.T if is_turned else x).astype(dtype) for x in (a, b)]
        x, y = (compose.parameter(f"x{i}", z.shape, dtype) for i, z in enumerate(arrays))
        left, right = (z.transpose([1, 0] if is_turned else [0, 1]).widened() for z in (x, y))
        graph = Graph((x.node, y.node), (compose.matmul(left, right).node,))
        if compile_graph(graph, profile).kernels[0].sections[0].per_instruction == 1:
            raise DeviceError("no schedule can use it there")
        with np.errstate(invalid="ignore"):
            require_agreement(device, graph, arrays, 2**-17)


def _product(name: str, architectures: str, also: Callable[[DeviceInfo], bool]) -> Instruction:
    def suits(info: DeviceInfo) -> bool:
        is_known = re.fullmatch(architectures, info.architecture.name)
        return bool(is_known) and not info.is_mesa and also(info)

    return Instruction(name, "product", suits, _probe_halves)


def _has_tensor_cores(info: DeviceInfo) -> bool:
    """Turing's small chips have none, and run the instruction slowly."""
    return not re.search(r"GTX|MX\d|\bT([456]\d0|[12]\d00)\b", info.name)


def _has(extension: str) -> Callable[[DeviceInfo], bool]:
    return lambda info: extension in info.extensions.split()


INSTRUCTIONS = (
    _shuffle("ptx", lambda info: info.maker == "NVIDIA" and not info.is_mesa),
    _shuffle("amd", lambda info: info.maker == "AMD" and not info.is_mesa),
    _shuffle("intel", _has("cl_intel_required_subgroup_size")),
    _shuffle("cl3", _has("cl_khr_subgroup_shuffle")),
    _shuffle("cl2", _has("cl_khr_subgroup_shuffle")),
    _AMPERE := _product("mma80", r"sm([89]\d|\d{3})", bool),
    Instruction("tf32", "tf32", _AMPERE.suits, _probe_tf32),
    _product("mma75", r"sm(7[5-9]|[89]\d|\d{3})", _has_tensor_cores),
    _product("wmma12", r"gfx12..", bool),
    _product("wmma11", r"gfx11..", bool),
    _product("dot2", r"gfx(90[68a]|9[45].|101[12]|103.|1[12]..)", bool),
    _product("dpas8", r"dg2|Xe-LPG", _has(_DPAS)),
    _product("dpas16", r"Xe-HPC|Xe[23].*", _has(_DPAS)),
)
