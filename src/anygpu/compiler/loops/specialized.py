"""Choose between a loop's two fast forms: one recurrence kernel, or a launch for each product."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from anygpu.compiler.fusion.inline import Memory
from anygpu.compiler.loops.cells import Cells, NotACell, cells_of
from anygpu.compiler.loops.recurrence import recurrence_of
from anygpu.compiler.loops.twins import as_twins
from anygpu.compiler.scheduler import Scheduler
from anygpu.ir.loops import LoopNode
from anygpu.ir.origins import origins_of
from anygpu.kernels.kernel import Repeat, assemble
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules import families
from anygpu.kernels.schedules.cpu import cell as cell_cpu
from anygpu.kernels.schedules.cpu import recurrence as recurrence_cpu
from anygpu.kernels.schedules.gpu import cell as cell_gpu
from anygpu.kernels.schedules.gpu import recurrence as recurrence_gpu
from anygpu.kernels.schedules.shared.recurrence import (
    CrossRowDependence,
    Recurrence,
    TooLarge,
    checked,
)
from anygpu.kernels.section import Section
from anygpu.kernels.work import Buffer


def recurrences_of(
    loops: Mapping[int, tuple[LoopNode, Sequence[Buffer]]], memory: Memory, profile: Profile
) -> dict[int, Recurrence]:
    """Of the loops that have that form. On a GPU, two directions share a launch instead."""
    found = {}
    for number, (node, results) in () if profile.is_plain else loops.items():
        with contextlib.suppress(CrossRowDependence, TooLarge):
            found[number] = recurrence_of(node, results, memory)
    return found if profile.is_gpu else as_twins(found)


def specialized(
    node: LoopNode,
    whole: Recurrence | None,
    results: Sequence[Buffer],
    wanted: Collection[int],
    memory: Memory,
    scheduler: Scheduler,
) -> Sequence[Section | Repeat] | None:
    """None if the loop has neither form."""
    if (profile := scheduler.profile).is_plain:
        return None
    cells = None
    with contextlib.suppress(NotACell):
        cells = cells_of(node, results, wanted, memory)
    with contextlib.suppress(CrossRowDependence, TooLarge):
        if whole and cells and _are_faster(cells, whole, profile):
            with contextlib.suppress(TooLarge):
                return _launches(cells, node, profile)
        if whole:
            return scheduler.sections(whole)
    with contextlib.suppress(TooLarge):
        return _launches(cells, node, profile) if cells else None
    return None


def _are_faster(cells: Cells, whole: Recurrence, profile: Profile) -> bool:
    if profile.is_gpu:
        each = sum(cell_gpu.cost(cell, profile) for cell in cells.repeated)
        return each < recurrence_gpu.cost(whole, profile)
    nbytes = sum(x.weights * x.product.b.dtype.itemsize for x in cells.repeated)
    return not recurrence_cpu.keeps(nbytes, profile)


def _launches(cells: Cells, node: LoopNode, profile: Profile) -> list[Section | Repeat]:
    before = families.schedule(cells.start, "cell_start", profile)
    sections = []
    for cell in (*cells.repeated, *cells.finish):
        if profile.is_gpu:
            sections.append(cell_gpu.schedule(cell, profile))
        else:
            schedule = cell_cpu.Schedule(cell, profile)
            before += families.schedule(schedule.packing(), "pack_weights", profile)
            sections.append(schedule.section("cell"))
    count = len(cells.repeated)
    marked = (replace(checked(x), origins=origins_of([node])) for x in sections[:count])
    repeated = tuple(assemble([x], profile) for x in marked)
    return [
        *map(checked, before),
        Repeat(cells.iteration, repeated),
        *map(checked, sections[count:]),
    ]
