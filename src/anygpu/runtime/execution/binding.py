"""Binding a program to sizes: the commands that the shim replays. Their layout is in anygpu.h."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anygpu.compiler import memory
from anygpu.compiler.program import Program
from anygpu.ir.dtypes import DType
from anygpu.ir.symbolic.sizes import Expr, Scope, Size
from anygpu.ir.symbolic.valuation import Valuation
from anygpu.kernels.kernel import Kernel, Launches, Repeat, kernels_in
from anygpu.kernels.work import Buffer
from anygpu.messages import say
from anygpu.runtime import layout
from anygpu.runtime.counters import counters
from anygpu.runtime.device import Device
from anygpu.runtime.execution.labels import labels
from anygpu.runtime.native import lib
from anygpu.settings import Log, settings

_BLOCK_BYTES = 256 << 20  # smaller blocks find room in fragmented memory


@dataclass(frozen=True)
class Slot:
    """Where the caller has a parameter or wants an output."""

    number: int
    on_host: bool = False
    offset: int = 0


class Sizes(Valuation):
    def data_command(
        self, kind: int, slot: int, offset: int, elements: Iterable[Any], dtype: DType
    ) -> list[int]:
        data = np.array([self(x) for x in elements], dtype=object)
        whole = np.array([x % 2**64 for x in data], np.uint64) if dtype.kind in "iu" else data
        raw = whole.astype(dtype).tobytes()
        head = layout.DATA.words(kind=kind, slot=slot, offset=offset, bytes=len(raw))
        return [*head, *np.frombuffer(raw + bytes(-len(raw) % 8), np.int64).tolist()]


def _first_writer(launches: Launches, buffers: set[Buffer]) -> int:
    writes = (any(x.written & buffers for x in kernels_in((launch,))) for launch in launches)
    return next((k for k, does in enumerate(writes) if does), len(launches))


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
        self.parameters, self.outputs = tuple(parameters), tuple(outputs)
        buffers = (*program.parameters, *program.outputs)
        self._slots = dict(zip(buffers, (*parameters, *outputs), strict=True))
        direct = {buffer for buffer, slot in self._slots.items() if not slot.on_host}
        self._lifetimes = memory.lifetimes(program, direct)
        self._scratch_bytes = [span.buffer.nbytes for span in self._lifetimes]
        variables = {x for x in program.parameters if self._slots[x].number != lib.AG_RECORD_SLOT}
        self._first_update = _first_writer(program.launches, variables)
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
        places = {
            buffer: layout.PLACE.words(slot=x.number, offset=x.offset)
            for buffer, x in self._slots.items()
        }
        before: list[int] = []
        after: list[int] = []
        for span, (block, offset) in zip(self._lifetimes, found, strict=True):
            buffer, slot = span.buffer, first_block + block
            places[buffer] = layout.PLACE.words(slot=slot, offset=offset)
            if (elements := self.program.literals.get(buffer)) is not None:
                before += sizes.data_command(lib.AG_LITERAL, slot, offset, elements, buffer.dtype)
            elif buffer in self._slots:
                is_output = buffer in self.program.outputs
                (after if is_output else before).extend(
                    layout.TRANSFER.words(
                        kind=lib.AG_DOWNLOAD if is_output else lib.AG_UPLOAD,
                        slot=slot,
                        offset=offset,
                        bytes=sizes(buffer.nbytes),
                        host_slot=self._slots[buffer].number,
                    )
                )
        launches, first = self.program.launches, self._first_update
        commands = [*before, *self._commands(launches[:first], sizes, places, {})]
        if first < len(launches):
            commands += [lib.AG_COMMIT, *self._commands(launches[first:], sizes, places, {})]
        return blocks, [*commands, *after, lib.AG_END]

    def _commands(
        self,
        launches: Launches,
        sizes: Sizes,
        places: Mapping[Buffer, Sequence[int]],
        iterations: Mapping[str, int],
    ) -> list[int]:
        def value(size: Size) -> int:
            return (
                iterations[size.key] if isinstance(size, Expr) and size.varies else int(sizes(size))
            )

        words: list[int] = []
        for launch in launches:
            if isinstance(launch, Repeat):
                if len(iterations) == lib.AG_DEEPEST_REPEAT:
                    raise ValueError(f"loops are nested more than {len(iterations)} deep")
                deeper = {**iterations, launch.iteration.key: -(2**63) + 1 + len(iterations)}
                inner = self._commands(launch.launches, sizes, places, deeper)
                count = sizes(launch.iteration.extent)
                words += layout.REPEAT.words(kind=lib.AG_REPEAT, iterations=count, words=len(inner))
                words += inner
            else:
                words += self._launch(launch, self._handles[launch.name].address, value, places)
        return words

    def _launch(
        self,
        kernel: Kernel,
        handle: int,
        sizes: Callable[[Size], int],
        places: Mapping[Buffer, Sequence[int]],
    ) -> list[int]:
        """On a GPU, the shim cuts long work into pieces that each fill every compute unit."""
        items, group, profile = sizes(kernel.items), kernel.group, self._device.profile
        arguments = [word for buffer in kernel.buffers for word in places[buffer]]
        span, units = kernel.span, profile.compute_units
        arguments += [*map(sizes, kernel.sizes[:-2]), 0, 0] if span else map(sizes, kernel.sizes)
        if span:  # a few rows take as long as a row for every compute unit
            units = min(units, max(items // group, 1))
        fewest = group * profile.compute_units if profile.is_gpu else 0
        effort = min(sizes(kernel.effort) // units, 2**62)
        if settings().log >= Log.LAUNCHES:
            say(f"plan: {kernel.name}, {items} work-items in groups of {group}")
        head = layout.LAUNCH.words(
            kind=lib.AG_LAUNCH,
            kernel=handle,
            fewest=fewest,
            items=items,
            group=group,
            buffers=len(kernel.buffers),
            sizes=len(kernel.sizes),
            effort=effort,
            label=labels.number_of(kernel),
            iterations=sizes(span.iterations) if span else 0,
            longest=span.longest if span else 0,
        )
        return [*head, *arguments] if items else []
