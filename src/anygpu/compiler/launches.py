"""From fused groups to launches. A loop with no faster form repeats those of its body."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from anygpu.compiler.attention.work import attention_work
from anygpu.compiler.chains import chains
from anygpu.compiler.fusion.column_sums import column_sum_sections
from anygpu.compiler.fusion.fuse import Fusion, fuse_body
from anygpu.compiler.fusion.generate import works_of
from anygpu.compiler.fusion.inline import Inliner, Memory
from anygpu.compiler.fusion.row_groups import RowGroup, join_rows
from anygpu.compiler.loops.gates import replayed_body
from anygpu.compiler.loops.pairs import is_loop, pair_loops
from anygpu.compiler.loops.specialized import recurrences_of, specialized
from anygpu.compiler.passes.thin_products import expand_thin_products
from anygpu.compiler.scheduler import Scheduler
from anygpu.ir.attention import AttentionNode
from anygpu.ir.graph import Node, Op, ResultNode
from anygpu.ir.loops import LoopNode
from anygpu.ir.origins import origins_of
from anygpu.ir.symbolic.positions import axes, ravel
from anygpu.kernels.kernel import ARGUMENT_BYTES, Launches, Repeat, argument_bytes
from anygpu.kernels.schedules.shared.recurrence import Recurrence
from anygpu.kernels.section import Section
from anygpu.kernels.work import Buffer, Map, Store, loops_of
from anygpu.messages import tracked


def launches_of(fusion: Fusion, memory: Memory, scheduler: Scheduler) -> Launches:
    stored = {
        (x.operands[0], x.index): b for x, b in fusion.buffers.items() if isinstance(x, ResultNode)
    }
    sections: dict[int, Sequence[Section | Repeat]] = {}
    joined = join_rows(fusion, memory)
    for number, group in joined.items():
        members = [x for k in group.numbers for x in fusion.groups[k]]
        sections[number] = _marked(_rows(group, fusion, memory, scheduler), origins_of(members))
    summing = column_sum_sections(fusion, joined, memory, scheduler)
    sections |= summing
    left = sorted(fusion.order.before.keys() - joined.keys() - summing.keys())
    loops = {
        k: (x, _results(x, stored)) for k in left if isinstance(x := fusion.groups[k][0], LoopNode)
    }
    recurrences = recurrences_of(loops, memory, scheduler.profile)
    for number in tracked("scheduling", left):
        members = fusion.groups[number]
        head = members[0]
        if isinstance(head, LoopNode):
            whole, (_, results) = recurrences.get(number), loops[number]
            wanted = [k for k in range(len(results)) if (head, k) in stored]
            sections[number] = _loop(head, whole, results, wanted, memory, scheduler)
        elif isinstance(head, AttentionNode):
            sections[number] = scheduler.sections(attention_work(head, stored, memory))
        else:
            works = [] if head.op is Op.RESULT else works_of(members, memory)
            sections[number] = [section for work in works for section in scheduler.sections(work)]
        sections[number] = _marked(sections[number], origins_of(members))
    pair_loops(sections, fusion.order, scheduler.profile)
    _update_after_loops(sections, fusion)
    return chains(sections, fusion.order, scheduler.profile)


def _results(node: LoopNode, stored: Mapping[tuple[Node, int], Buffer]) -> list[Buffer]:
    loop = node.loop
    return [
        stored.get((node, k))
        or Buffer(x.dtype, x.size * (1 if k < loop.carried else loop.trip_count))
        for k, x in enumerate(loop.body.outputs)
    ]


def _update_after_loops(sections: Mapping[int, Sequence[Section | Repeat]], fusion: Fusion) -> None:
    """A step that has begun to update variables cannot be stopped, and a loop may take hours."""
    repeats = [k for k, listed in sections.items() if any(map(is_loop, listed))]
    variables = {buffer for x, buffer in fusion.buffers.items() if x.op is Op.PARAMETER}
    for number, listed in sections.items() if repeats else ():
        if any(isinstance(x, Section) and not variables.isdisjoint(x.written) for x in listed):
            for repeat in repeats:
                if not fusion.order.precedes(number, repeat):
                    fusion.order.connect(repeat, number, tight=False)


def _rows(group: RowGroup, fusion: Fusion, memory: Memory, scheduler: Scheduler) -> list[Section]:
    sections = scheduler.sections(group.work)
    if argument_bytes(sections) <= ARGUMENT_BYTES:
        return sections
    works = (work for k in group.numbers for work in works_of(fusion.groups[k], memory))
    return [section for work in works for section in scheduler.sections(work)]


def _marked(
    sections: Sequence[Section | Repeat], origins: tuple[int, ...]
) -> list[Section | Repeat]:
    return [replace(x, origins=origins) if isinstance(x, Section) else x for x in sections]


def _loop(
    node: LoopNode,
    whole: Recurrence | None,
    results: Sequence[Buffer],
    wanted: Collection[int],
    memory: Memory,
    scheduler: Scheduler,
) -> Sequence[Section | Repeat]:
    if found := specialized(node, whole, results, wanted, memory, scheduler):
        return found
    loop = node.loop
    sections: list[Section | Repeat] = []
    for first, result in zip(node.operands[: loop.carried], results, strict=False):
        position = axes(first.shape, "i")
        offset = ravel(position, first.shape)
        store = Store(result, offset, Inliner(memory).read(first, offset))
        sections += scheduler.sections(Map(loops_of(position), (store,)))
    fusion, inner = fuse_body(node, expand_thin_products(replayed_body(loop)), results, memory)
    return [*sections, Repeat(loop.iteration, launches_of(fusion, inner, scheduler))]
