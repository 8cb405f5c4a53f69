"""What a device can do at best, measured with kernels that do nothing else."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass

import numpy as np

from anygpu.ir.dtypes import FLOAT32
from anygpu.ir.symbolic.sizes import Scope
from anygpu.kernels.kernel import assemble
from anygpu.kernels.language import FLOAT, INDEX, INT, Builder, call
from anygpu.kernels.profile import Profile
from anygpu.kernels.section import Section
from anygpu.kernels.work import Buffer
from anygpu.runtime.device import Device
from anygpu.runtime.devices.info import profile_for
from anygpu.runtime.measuring.timing import best_seconds, loaded_kernels

_CHAINS = 12  # independent sums: more than a multiply-add's latency times its rate
_ITERATIONS = 1024
_STREAM_BYTES = 128 << 20  # for each of two buffers; more than caches hold
_CPU_PIECE = 1 << 14  # vectors for one work-item


@dataclass(frozen=True)
class Peaks:
    flops: float  # float32 operations in a second, counting a multiply-add as two
    bandwidth: float  # bytes in a second, read and written
    launch: float  # seconds for an empty kernel in a long row of them


def measure(device: Device, rounds: int) -> Peaks:
    """These belong to the device, so a forced profile plays no part."""
    profile = profile_for(device.info)

    def seconds(step: Section, copies: int = 1) -> float:
        data = {buffer: np.ones(int(buffer.count), np.float32) for buffer in step.buffers}
        with loaded_kernels(device, [assemble([step], profile)] * copies, data, Scope()) as ready:
            return best_seconds(ready.launch, device.finish, rounds, 0.05) / copies

    # Which of the two is the faster differs between devices, even of one vendor.
    sums = [_arithmetic(profile, name) for name in ("fma", "mad")]
    count = min(_STREAM_BYTES, device.info.largest_allocation // 2) >> 20 << 18
    return Peaks(
        max(2 * int(step.effort) / seconds(step) for step in sums),
        max(8 * count / seconds(_stream(profile, count, x)) for x in (False, True)),
        seconds(_empty(), 200),
    )


def _arithmetic(profile: Profile, function: str) -> Section:
    kernel, width = Builder(), 1 if profile.is_gpu else profile.simd_width
    items = profile.compute_units * (4096 if profile.is_gpu else 256)
    data = kernel.buffer(Buffer(FLOAT32, items * width), written=True).as_vectors(width)
    x = kernel.let(data[kernel.item(items)], "x")
    sums = [kernel.variable(f"sum{k}", FLOAT.wide(width), x + k) for k in range(_CHAINS)]
    with kernel.count("iteration", INT, 0, _ITERATIONS // 16):
        for total in sums * 16:
            total.set(call(function, x, x, total))
    data[kernel.item(items)] = call("sign", functools.reduce(operator.add, sums))
    return kernel.finish("arithmetic", items, items * width * _CHAINS * _ITERATIONS)


def _stream(profile: Profile, count: int, in_place: bool) -> Section:
    """A CPU reads what it is about to overwrite, so it moves most by updating in place."""
    kernel, width = Builder(), 4 if profile.is_gpu else profile.simd_width
    target = kernel.buffer(Buffer(FLOAT32, count), written=True).as_vectors(width)
    source = target if in_place else kernel.buffer(Buffer(FLOAT32, count)).as_vectors(width)
    piece = 1 if profile.is_gpu else _CPU_PIECE
    items = count // (width * piece)
    first = kernel.item(items) * piece
    with kernel.count("at", INDEX, first, first + piece) as at:
        target[at] = -source[at]
    return kernel.finish("stream", items, count)


def _empty() -> Section:
    kernel = Builder()
    kernel.buffer(Buffer(FLOAT32, 1), written=True)[0] = 0
    return kernel.finish("empty", 1, 1)
