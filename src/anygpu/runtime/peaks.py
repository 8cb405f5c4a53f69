"""What a device can do at best, measured with kernels that do nothing else."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from anygpu.ir.dtypes import FLOAT32
from anygpu.ir.sizes import Scope
from anygpu.kernels.kernel import assemble
from anygpu.kernels.language.code import Code
from anygpu.kernels.profile import Profile
from anygpu.kernels.section import Section
from anygpu.kernels.work import Buffer
from anygpu.runtime.device import Device
from anygpu.runtime.devices.info import profile_for
from anygpu.runtime.timing import best_seconds, loaded_kernels

_CHAINS = 12  # independent sums: more than a multiply-add's latency times its rate
_TURNS = 1024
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
    code, width = Code(), 1 if profile.is_gpu else profile.simd_width
    items, vector = profile.compute_units * (4096 if profile.is_gpu else 256), _vector(width)
    data = code.buffer(Buffer(FLOAT32, items * width), written=True)
    code.line(f"const {vector} x = ((__global {vector} *){data})[item];")
    names = [f"sum{k}" for k in range(_CHAINS)]
    code.line(f"{vector} {', '.join(f'{name} = x + {k}' for k, name in enumerate(names))};")
    with code.block(f"for (int turn = 0; turn < {_TURNS // 16}; turn++)"):
        for name in names * 16:
            code.line(f"{name} = {function}(x, x, {name});")
    code.line(f"((__global {vector} *){data})[item] = sign({' + '.join(names)});")
    return code.finish("arithmetic", items, items * width * _CHAINS * _TURNS)


def _stream(profile: Profile, count: int, in_place: bool) -> Section:
    """A CPU reads what it is about to overwrite, so it moves most by updating in place."""
    code, width = Code(), 4 if profile.is_gpu else profile.simd_width
    target = code.buffer(Buffer(FLOAT32, count), written=True)
    source = target if in_place else code.buffer(Buffer(FLOAT32, count))
    piece, cast = 1 if profile.is_gpu else _CPU_PIECE, f"(__global {_vector(width)} *)"
    with code.block(f"for (index at = item * {piece}; at < (item + 1) * {piece}; at++)"):
        code.line(f"({cast}{target})[at] = -({cast}{source})[at];")
    return code.finish("stream", count // (width * piece), count)


def _empty() -> Section:
    code = Code()
    code.line(f"{code.buffer(Buffer(FLOAT32, 1), written=True)}[0] = 0;")
    return code.finish("empty", 1, 1)


def _vector(width: int) -> str:
    return f"float{width}" if width > 1 else "float"
