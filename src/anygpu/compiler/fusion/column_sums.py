"""Take column sums in the kernel that computes their terms, so that no pass reads those again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from anygpu.compiler.fusion.fuse import Fusion
from anygpu.compiler.fusion.generate import column_sums_of, joined_sums_of, works_of
from anygpu.compiler.fusion.inline import Memory
from anygpu.compiler.fusion.row_groups import RowGroup
from anygpu.compiler.fusion.stages import FAMILIES, LARGE
from anygpu.compiler.passes.statistics import is_column_sum
from anygpu.compiler.scheduler import Scheduler
from anygpu.ir.graph import DEVIATIONS, MixNode, Node, Op, ReduceNode, ViewNode, in_order
from anygpu.ir.origins import origins_of
from anygpu.ir.symbolic.expected import is_general
from anygpu.ir.symbolic.positions import axes, ravel
from anygpu.ir.symbolic.sizes import hint, same
from anygpu.kernels.section import Section
from anygpu.kernels.work import loops_of, stride

_MOST_BUFFERS = 32


def column_sum_sections(
    fusion: Fusion, joined: Mapping[int, RowGroup], memory: Memory, scheduler: Scheduler
) -> dict[int, list[Section]]:
    """For the groups that take partial sums, and for those that join them."""
    left = sorted(fusion.order.before.keys() - joined.keys())
    groups = {
        k: sums for k in left if (sums := _sums_in(fusion.groups[k])) and is_column_sum(sums[0])
    }
    hosts = {} if scheduler.profile.is_plain else _choose_hosts(groups, fusion, joined)
    found: dict[int, list[Section]] = {}
    for number, sums in groups.items():
        members, own = fusion.groups[number], []
        if number in hosts:
            host = fusion.groups[hosts[number]]
            (work,) = works_of(host, memory, sums=sums)
            first = found[hosts[number]] = _marked(scheduler.sections(work), [*host, *sums])
        elif any(x.function in DEVIATIONS for x in sums):
            first = own = scheduler.sections(column_sums_of(sums, memory))
        else:
            continue
        assert first[-1].partials
        rest = scheduler.sections(joined_sums_of(members, memory, first[-1].partials))
        found[number] = _marked([*own, *rest], members)
    return found


def _marked(sections: Sequence[Section], nodes: Sequence[Node]) -> list[Section]:
    return [replace(section, origins=origins_of(nodes)) for section in sections]


def _sums_in(members: Sequence[Node]) -> list[ReduceNode]:
    return [x for x in members if isinstance(x, ReduceNode)]


def _choose_hosts(
    groups: Mapping[int, Sequence[ReduceNode]], fusion: Fusion, joined: Mapping[int, RowGroup]
) -> dict[int, int]:
    """The group that takes each one's partial sums. The fusion's order is updated, and what only
    the sums read loses its buffer."""
    homes = {x: number for number, members in fusion.groups.items() for x in members}
    for number, group in joined.items():
        homes.update({x: number for k in group.numbers for x in fusion.groups[k]})
    order, found, taken = fusion.order, dict[int, int](), {*joined}
    for number, sums in groups.items():
        sources = _sources(sums, fusion)
        earlier = {homes[x] for x in sources if x in homes}
        for host in sorted(earlier - taken):
            members = fusion.groups[host]
            if (
                all(sources[x] for x in members if x in sources)
                and not any(order.precedes(host, other) for other in earlier - {host})
                and _can_host(members, sums[0].operands[0], fusion)
                and len({*sources, *members, *_sources(members, fusion)}) <= _MOST_BUFFERS
            ):
                for other in earlier - {host}:
                    order.connect(other, host, tight=False)
                for node in members:
                    if node in fusion.scratch and {*fusion.scratch[node]} <= {*members, *sums}:
                        del fusion.buffers[node], fusion.scratch[node]
                found[number] = host
                taken.add(host)
                break
    return found


def _sources(nodes: Sequence[Node], fusion: Fusion) -> dict[Node, bool]:
    """The stored tensors that the nodes' operands need, and whether only at their position."""
    found: dict[Node, bool] = {}
    pending = [(x, True) for node in nodes for x in node.operands]
    seen = set(pending)
    while pending:
        node, is_aligned = pending.pop()
        if node in fusion.buffers or node in fusion.stages:
            found[node] = found.get(node, True) and is_aligned
            continue
        stays = is_aligned and node.op not in (Op.VIEW, Op.TAKE)
        pending += (new := [(x, stays) for x in node.operands if (x, stays) not in seen])
        seen.update(new)
    return found


def _transposes(members: Sequence[Node], fusion: Fusion) -> bool:
    """Whether a map reads a large tensor across its rows, which has a schedule of its own."""
    inlined = in_order([x for node in members for x in node.operands], fusion.stages.__contains__)
    views = (x for x in inlined if isinstance(x, ViewNode) and x not in fusion.stages)
    return any(map(_is_across, [*views, *(x for x in members if isinstance(x, ViewNode))]))


def _is_across(view: ViewNode) -> bool:
    last, source = loops_of(axes(view.shape)[-1:]), view.operands[0]
    steps = (stride(ravel(view.coordinates, source.shape), axis) for axis in last)
    return hint(source.size) >= LARGE and any(str(step) not in ("0", "1") for step in steps)


def _can_host(members: Sequence[Node], terms: Node, fusion: Fusion) -> bool:
    head, columns = members[0], terms.shape[-1]
    if head.op not in FAMILIES:
        return same(head.size, terms.size) and not _transposes(members, fusion)
    if head.op is Op.CONTRACT:  # the order of its sums would follow the tile, which may be changed
        return same(head.shape[0], 1) and same(head.shape[2], columns) and not is_general(head.size)
    return isinstance(head, MixNode) and head.is_assembled and same(head.shape[3], columns)
