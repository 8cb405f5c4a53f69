"""Running and timing single steps of kernels, for tuning and for measuring a device."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from anygpu.compiler.program import Program
from anygpu.ir import build
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Graph
from anygpu.ir.symbolic.sizes import Scope
from anygpu.kernels.kernel import Kernel
from anygpu.kernels.work import Buffer
from anygpu.runtime.device import Device
from anygpu.runtime.execution import standalone
from anygpu.runtime.execution.binding import Executable, Slot


def seconds(work: Callable[[], object], finish: Callable[[], object], repeats: int = 1) -> float:
    """For one of several runs in a row."""
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    finish()
    return (time.perf_counter() - start) / repeats


def best_seconds(
    work: Callable[[], object], finish: Callable[[], object], rounds: int, each: float
) -> float:
    """The best of some rounds, which last about `each` seconds. A first run is not counted."""
    seconds(work, finish)
    repeats = max(int(each / seconds(work, finish)), 1)
    return min(seconds(work, finish, repeats) for _ in range(rounds))


@contextmanager
def loaded_kernels(
    device: Device, kernels: Sequence[Kernel], data: Mapping[Buffer, Array], scope: Scope
) -> Iterator[standalone.Loaded]:
    """Its results are those of `data` that are written. Any other buffer is scratch memory."""
    nodes = tuple(build.parameter("data", [buffer.count], buffer.dtype) for buffer in data)
    written = {buffer for kernel in kernels for buffer in kernel.written}
    graph = Graph(nodes, (), {k: nodes[k] for k, buffer in enumerate(data) if buffer in written})
    program = Program(tuple(kernels), tuple(data), (), {})
    executable = Executable(program, scope, device, [Slot(k) for k in range(len(data))], [])
    symbols = [symbol.example for symbol in scope.symbols]
    with standalone.loaded(device, graph, executable, symbols, list(data.values())) as ready:
        yield ready
