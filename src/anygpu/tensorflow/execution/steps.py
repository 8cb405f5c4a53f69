"""What happens to a lowered graph besides compiling: it may be saved to a file, tuned and kept."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from anygpu.compiler.program import Program
from anygpu.ir.graph import Graph, Invalid, Node
from anygpu.ir.library.complex import bits_of
from anygpu.ir.symbolic.sizes import Scope
from anygpu.messages import say
from anygpu.runtime.device import Device
from anygpu.runtime.execution import preparing, program_cache, step_file
from anygpu.runtime.execution.binding import Executable, Slot
from anygpu.runtime.execution.program_cache import Key
from anygpu.runtime.execution.step_file import SavedStep, Spread
from anygpu.settings import Log, settings
from anygpu.tensorflow.api.nodes import HELD_TYPES
from anygpu.tensorflow.execution.arguments import Argument
from anygpu.tensorflow.execution.hot import Background
from anygpu.tensorflow.execution.lists import ListPlanner
from anygpu.tensorflow.execution.lowered import Interface, Lowered, Request, Result
from anygpu.tensorflow.execution.plans import RECORD_SLOTS


class Preparer:
    def __init__(self) -> None:
        self.lists, self.background = ListPlanner(), Background()
        self._file_numbers = itertools.count(1)
        self._traced: list[SavedStep] | None = None

    @contextmanager
    def only_tracing(self) -> Iterator[list[SavedStep]]:
        """Collects the training steps instead of compiling and running them, so their results mean
        nothing. All else runs, which gives their inputs the statistics of a first step."""
        self._traced = []
        try:
            yield self._traced
        finally:
            self._traced = None

    def key(self, device: Device, request: Request, kind: object) -> Key | None:
        """For the program cache. None where something needs the lowered graph itself."""
        chosen, graph = settings(), request.subgraph
        if self._traced is not None or chosen.save_steps or chosen.log >= Log.IR:
            return None
        call = graph.structure, graph.input_kinds, graph.host_results, kind
        sizes = request.integers, sorted(request.varying), sorted(request.steady), request.favoured
        switches = chosen.cpu_ops, chosen.ignores_out_of_range, _tensorflow_build()
        return program_cache.key(
            device,
            (call, sizes, switches),
            (Interface, Result),
            may_tune=graph.is_cluster,
            may_reorder=not _is_deterministic(),
        )

    def prepare(
        self, device: Device, lowered: Lowered, cluster_arguments: Sequence[Argument] | None
    ) -> Executable:
        """`cluster_arguments` is None for a single op."""
        graph, scope, slots = lowered.graph, lowered.scope, lowered.slots
        if cluster_arguments is not None:
            if self._traced is not None and _updates_a_matrix(graph):
                self._traced.append(_described(device, graph, scope, slots, cluster_arguments))
                return Executable(Program((), (), (), {}), scope, device, [], [])
            if folder := settings().save_steps:
                step = _described(device, graph, scope, slots, cluster_arguments)
                _save(folder, next(self._file_numbers), step)
        return preparing.prepare(
            device,
            graph,
            scope,
            list(slots.values()),
            lowered.outputs,
            may_tune=cluster_arguments is not None,
            may_reorder=not _is_deterministic(),
        )


def _tensorflow_build() -> tuple[str, str]:
    """It has the ops' definitions, with the defaults of their attributes."""
    from tensorflow.python.framework import versions

    return versions.VERSION, versions.GIT_VERSION


def _is_deterministic() -> bool:
    """TensorFlow has a public switch for op determinism, but no public way to read it."""
    from tensorflow.python.framework import config

    return bool(getattr(config, "is_op_determinism_enabled", lambda: True)())


def _described(
    device: Device,
    graph: Graph,
    scope: Scope,
    slots: Mapping[Node, Slot],
    arguments: Sequence[Argument],
) -> SavedStep:
    return SavedStep(graph, scope, tuple(_spread(device, arguments, x) for x in slots.values()))


def _spread(device: Device, arguments: Sequence[Argument], slot: Slot) -> Spread:
    if slot in RECORD_SLOTS:  # a clean record, whose flag lets the step update its variables
        return Spread(1, 1) if slot == RECORD_SLOTS[0] else Spread()
    if slot.number == len(arguments):  # the states of the random generators
        return Spread(0, 2**32)
    x = arguments[slot.number]
    if x.on_host or not x.nbytes:
        return Spread.of(bits_of(x.host_values()))
    return Spread.of(bits_of(device.read(x.address, x.shape, HELD_TYPES[x.tf_type])))


def _save(folder: Path, number: int, step: SavedStep) -> None:
    """Training goes on whatever becomes of the file."""
    kind = "training" if _updates_a_matrix(step.graph) else "function"
    path = folder / f"{os.getpid()}-{number:03}-{kind}{step_file.SUFFIX}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        step_file.write(path, step)
    except (OSError, Invalid) as error:
        say(f"cannot save {path}: {error}")


def _updates_a_matrix(graph: Graph) -> bool:
    return any(x.rank > 1 for x in graph.changes.values())
