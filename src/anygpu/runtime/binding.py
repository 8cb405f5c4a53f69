"""Binding a program to sizes: the commands that the shim replays. Their layout is in anygpu.h."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anygpu.compiler import memory
from anygpu.compiler.program import Program
from anygpu.ir.dtypes import DType
from anygpu.ir.sizes import Expr, Scope, Size
from anygpu.ir.valuation import Valuation
from anygpu.kernels.kernel import Kernel, Launches, Repeat
from anygpu.kernels.work import Buffer
from anygpu.messages import say
from anygpu.runtime import labels
from anygpu.runtime.counters import counters
from anygpu.runtime.device import Device
from anygpu.runtime.native import lib
from anygpu.settings import Log, settings

_BLOCK_BYTES = 256 << 20  # smaller blocks find room in fragmented memory


@dataclass(frozen=True)
class Slot:
    """Where the caller has a parameter or wants an output."""

    number: int
    on_host: bool = False


class Sizes(Valuation):
    def words(self, elements: Iterable[Any], dtype: DType) -> list[int]:
        """A byte count and the elements, as the commands that carry data want them."""
        data = np.array([self(x) for x in elements], dtype=object)
        whole = np.array([x % 2**64 for x in data], np.uint64) if dtype.kind in "iu" else data
        raw = whole.astype(dtype).tobytes()
        return [len(raw), *np.frombuffer(raw + bytes(-len(raw) % 8), np.int64).tolist()]


class Executable:
    """A program that is built for a device, with the guards under which it is right."""

    def __init__(
        self,
        program: Program,
        scope: Scope,
        device: Device,
        parameters: Sequence[Slot],
        outputs: Sequence[Slot],
    ) -> None:
        self.program, self._device = program, device
        buffers = (*program.parameters, *program.outputs)
        self._slots = dict(zip(buffers, (*parameters, *outputs), strict=True))
        direct = {buffer for buffer, slot in self._slots.items() if not slot.on_host}
        self._lifetimes = memory.lifetimes(program, direct)
        self._scratch_bytes = [span.buffer.nbytes for span in self._lifetimes]
        self._guards = tuple(scope.guards.values())
        names = [kernel.name for kernel in program.kernels]
        self._handles = dict(zip(names, device.builder.handles(program.kernels), strict=True))
        counters.programs += 1

    def sizes(self, symbols: Sequence[int]) -> Sizes | None:
        """None if the program is not right for these values."""
        sizes = Sizes(symbols)
        return sizes if sizes.satisfies(self._guards) else None

    def bind(self, sizes: Sizes, first_block: int) -> tuple[list[int], list[int]]:
        """The sizes of the scratch blocks, whose slots start at `first_block`, and the commands."""
        counters.plans += 1
        limit = min(_BLOCK_BYTES, self._device.info.largest_allocation)
        blocks, found = memory.place(self._lifetimes, list(map(sizes, self._scratch_bytes)), limit)
        places = {buffer: (slot.number, 0) for buffer, slot in self._slots.items()}
        before: list[int] = []
        after: list[int] = []
        for span, (block, offset) in zip(self._lifetimes, found, strict=True):
            buffer = span.buffer
            places[buffer] = place = (first_block + block, offset)
            if buffer in self.program.literals:
                before += [
                    lib.AG_LITERAL,
                    *place,
                    *sizes.words(self.program.literals[buffer], buffer.dtype),
                ]
            elif buffer in self._slots:
                operands = [*place, sizes(buffer.nbytes), self._slots[buffer].number]
                if buffer in self.program.outputs:
                    after += [lib.AG_DOWNLOAD, *operands]
                else:
                    before += [lib.AG_UPLOAD, *operands]
        launches = self._commands(self.program.launches, sizes, places, {})
        return blocks, [*before, *launches, *after, lib.AG_END]

    def _commands(
        self,
        launches: Launches,
        sizes: Sizes,
        places: Mapping[Buffer, tuple[int, int]],
        turns: Mapping[str, int],
    ) -> list[int]:
        def value(size: Size) -> int:
            return turns[size.key] if isinstance(size, Expr) and size.varies else int(sizes(size))

        words: list[int] = []
        for launch in launches:
            if isinstance(launch, Repeat):
                if len(turns) == lib.AG_DEEPEST_REPEAT:
                    raise ValueError(f"loops are nested more than {len(turns)} deep")
                deeper = {**turns, launch.turn.key: -(2**63) + 1 + len(turns)}
                inner = self._commands(launch.launches, sizes, places, deeper)
                words += [lib.AG_REPEAT, sizes(launch.turn.extent), len(inner), *inner]
            else:
                words += self._launch(launch, self._handles[launch.name].address, value, places)
        return words

    def _launch(
        self,
        kernel: Kernel,
        handle: int,
        sizes: Callable[[Size], int],
        places: Mapping[Buffer, tuple[int, int]],
    ) -> list[int]:
        """On a GPU, the shim cuts long work into pieces that each fill every compute unit."""
        items, group, profile = sizes(kernel.items), kernel.group, self._device.profile
        arguments = [word for buffer in kernel.buffers for word in places[buffer]]
        arguments += map(sizes, kernel.sizes)
        fewest = group * profile.compute_units if profile.is_gpu else 0
        effort = min(sizes(kernel.effort) // profile.compute_units, 2**62)
        if settings().log >= Log.LAUNCHES:
            say(f"plan: {kernel.name}, {items} work-items in groups of {group}")
        counts = [len(kernel.buffers), len(kernel.sizes)]
        head = [lib.AG_LAUNCH, handle, fewest, items, group, *counts, effort]
        return [*head, labels.number_of(kernel), *arguments] if items else []
