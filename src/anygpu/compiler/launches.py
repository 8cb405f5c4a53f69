"""From fused groups to launches. A loop is one kernel if it can be, and otherwise a repeat."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from anygpu.compiler.chain import chains
from anygpu.compiler.fuse import Fusion, fuse_body
from anygpu.compiler.generate import rows_title, scheduled, works_of
from anygpu.compiler.inline import Inliner, Memory
from anygpu.compiler.loops.fused import recurrence_of
from anygpu.compiler.loops.gates import replayed_body
from anygpu.compiler.row_groups import RowGroup, join_rows
from anygpu.compiler.thin_products import expand_thin_products
from anygpu.ir.graph import Node, Op
from anygpu.ir.loops import Loop
from anygpu.ir.origins import origins_of
from anygpu.ir.positions import axes, ravel
from anygpu.kernels.kernel import ARGUMENT_BYTES, Launches, Repeat, argument_bytes
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules import rows
from anygpu.kernels.schedules.cpu import recurrence as recurrence_cpu
from anygpu.kernels.schedules.gpu import recurrence as recurrence_gpu
from anygpu.kernels.schedules.shared.recurrence import CrossRowDependence, TooLarge
from anygpu.kernels.section import Section
from anygpu.kernels.work import Buffer, Map, Store, loops_of


def launches_of(fusion: Fusion, memory: Memory, profile: Profile) -> Launches:
    stored = {(x.operands[0], x.detail): b for x, b in fusion.buffers.items() if x.op is Op.RESULT}
    steps: dict[int, Sequence[Section | Repeat]] = {}
    joined = join_rows(fusion, memory)
    for number, group in joined.items():
        members = [x for k in group.numbers for x in fusion.groups[k]]
        steps[number] = _marked(_rows(group, fusion, memory, profile), origins_of(members))
    for number in sorted(fusion.order.before.keys() - joined.keys()):
        members = fusion.groups[number]
        head = members[0]
        if head.op is Op.LOOP:
            loop: Loop = head.detail
            results = [
                stored.get((head, k))
                or Buffer(x.dtype, x.size * (1 if k < loop.carried else loop.steps))
                for k, x in enumerate(loop.body.outputs)
            ]
            steps[number] = _loop(head, results, memory, profile)
        else:
            works = [] if head.op is Op.RESULT else works_of(members, memory)
            steps[number] = [step for work in works for step in scheduled(work, profile)]
        steps[number] = _marked(steps[number], origins_of(members))
    return chains(steps, fusion.order, profile)


def _rows(group: RowGroup, fusion: Fusion, memory: Memory, profile: Profile) -> list[Section]:
    steps = rows.schedule(group.work, rows_title(group.work), profile)
    if argument_bytes(steps) <= ARGUMENT_BYTES:
        return steps
    works = (work for k in group.numbers for work in works_of(fusion.groups[k], memory))
    return [step for work in works for step in scheduled(work, profile)]


def _marked(steps: Sequence[Section | Repeat], origins: tuple[int, ...]) -> list[Section | Repeat]:
    return [replace(x, origins=origins) if isinstance(x, Section) else x for x in steps]


def _loop(
    node: Node, results: Sequence[Buffer], memory: Memory, profile: Profile
) -> Sequence[Section | Repeat]:
    loop: Loop = node.detail
    with contextlib.suppress(CrossRowDependence, TooLarge):
        schedule = recurrence_gpu.schedule if profile.is_gpu else recurrence_cpu.schedule
        return schedule(recurrence_of(node, results, memory), profile)
    steps: list[Section | Repeat] = []
    for first, result in zip(node.operands[: loop.carried], results, strict=False):
        position = axes(first.shape, "i")
        offset = ravel(position, first.shape)
        store = Store(result, offset, Inliner(memory).read(first, offset))
        steps += scheduled(Map(loops_of(position), (store,)), profile)
    fusion, inner = fuse_body(node, expand_thin_products(replayed_body(loop)), results, memory)
    return [*steps, Repeat(loop.turn, launches_of(fusion, inner, profile))]
