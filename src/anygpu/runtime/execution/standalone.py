"""Running IR graphs on arrays, without TensorFlow: for the self-test, tests and benchmarks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from anygpu.compiler.program import compile_graph
from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Graph
from anygpu.ir.symbolic.sizes import Scope
from anygpu.runtime.device import Device
from anygpu.runtime.execution.binding import Executable, Sizes, Slot
from anygpu.runtime.native import ffi, lib


@dataclass(frozen=True)
class Loaded:
    """A graph with its arguments on the device."""

    device: Device
    graph: Graph
    sizes: Sizes
    commands: Any
    slots: Any

    def launch(self) -> None:
        self.device.check(lib.ag_replay(self.device.native, self.commands, self.slots), "a launch")

    def results(self) -> list[Array]:
        """The outputs, then the updated parameters."""
        first = len(self.graph.parameters)
        numbers = [*range(first, first + len(self.graph.outputs)), *self.graph.updates]
        return [
            self.device.read(self.slots[number], list(map(self.sizes, node.shape)), node.dtype)
            for number, node in zip(numbers, self.graph.roots, strict=True)
        ]


def build(device: Device, graph: Graph, scope: Scope | None = None) -> Executable:
    slots = [Slot(number) for number in range(len(graph.parameters) + len(graph.outputs))]
    count = len(graph.parameters)
    program = compile_graph(graph, device.profile)
    return Executable(program, scope or Scope(), device, slots[:count], slots[count:])


@contextmanager
def loaded(
    device: Device,
    graph: Graph,
    executable: Executable,
    symbols: Sequence[int],
    arrays: Sequence[Array],
) -> Iterator[Loaded]:
    """Each tensor gets an OpenCL buffer of its own, so that a checker sees any overrun."""
    if (sizes := executable.sizes(symbols)) is None:
        raise ValueError(f"the program was not compiled for the sizes {list(symbols)}")
    tensors = [
        sizes(node.size) * node.dtype.itemsize for node in (*graph.parameters, *graph.outputs)
    ]
    blocks, commands = executable.bind(sizes, len(tensors))
    with ExitStack() as stack:
        slots = []
        for nbytes in (*tensors, *blocks):
            slots.append(device.allocate(nbytes))
            stack.callback(device.release, slots[-1])
        for address, array in zip(slots, arrays, strict=False):
            device.write(address, array)
        yield Loaded(
            device, graph, sizes, ffi.new("int64_t[]", commands), ffi.new("uint64_t[]", slots)
        )


def run(
    device: Device, graph: Graph, arrays: Sequence[Array], scope: Scope | None = None
) -> list[Array]:
    """Run once. Symbols take their example values."""
    symbols = [symbol.example for symbol in (scope or Scope()).symbols]
    with loaded(device, graph, build(device, graph, scope), symbols, arrays) as ready:
        ready.launch()
        return ready.results()
