"""Give results their buffers, update variables in place, and merge stages into groups."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from anygpu.compiler.fusion.inline import Memory
from anygpu.compiler.fusion.order import Order
from anygpu.compiler.fusion.stages import ALONE, FAMILIES, LARGE, Reads, find_stages, is_given
from anygpu.ir.graph import (
    DEVIATIONS,
    WITH_RESULTS,
    CastNode,
    Graph,
    Node,
    Op,
    ReduceNode,
    in_order,
)
from anygpu.ir.loops import LoopNode
from anygpu.ir.symbolic.sizes import Size, hint
from anygpu.kernels.work import Buffer

_MOST_BUFFERS = 32
_MOST_MEMBERS = 48
_MOST_TOTALS = 4
_MOST_WITH_A_MIX = 16  # members; each is written out for every element of the tile


@dataclass(frozen=True)
class Fusion:
    groups: dict[int, list[Node]]  # the members that are not maps come first; the rest are in order
    order: Order
    buffers: dict[Node, Buffer]  # for all that is given, or is read or kept outside its group
    outputs: tuple[Buffer, ...]
    scratch: dict[Node, list[Node]]  # the readers of each node that is stored only for them
    stages: Collection[Node]  # the members of all groups


def _copy(node: Node) -> Node:
    return CastNode((node,), node.shape, node.dtype)


def fuse_body(
    node: LoopNode, body: Graph, results: Sequence[Buffer], memory: Memory
) -> tuple[Fusion, Memory]:
    """A body updates the loop's last state in place, and emits into a slice of each stack."""
    count, iteration = node.loop.carried, node.loop.iteration.expr()
    emitted = tuple(map(_copy, body.outputs[count:]))  # no phase reads back what is emitted
    fusion = fuse(
        Graph(body.parameters, emitted, dict(enumerate(body.outputs[:count]))),
        joins_reductions=False,
    )
    own = [*(fusion.buffers[x] for x in body.parameters[:count]), *fusion.outputs]
    windows: dict[Buffer, tuple[Buffer, Size]] = {
        buffer: (result, 0 if k < count else iteration * buffer.count)
        for k, (buffer, result) in enumerate(zip(own, results, strict=True))
    }
    return fusion, memory.within(node, fusion.buffers, windows)


def fuse(graph: Graph, joins_reductions: bool = True) -> Fusion:
    claimed: dict[Node, None] = {}

    def claim(node: Node, is_update: bool = False) -> Node:
        """A node whose memory can be this result's own. A loop writes its results as it goes."""
        source = node.operands[0] if node.op is Op.RESHAPE else node
        is_taken = source in claimed or is_given(source) or (is_update and source.op is Op.RESULT)
        own = _copy(node) if is_taken else source
        claimed[own] = None
        return own

    filled = {k: node for k, node in graph.changes.items() if node.size != 0}
    updates = {graph.parameters[k]: claim(node, is_update=True) for k, node in filled.items()}
    outputs = [claim(node) if node.size != 0 else node for node in graph.outputs]
    nodes = in_order(claimed)
    stages = find_stages(nodes, claimed)
    given = [*graph.parameters, *filter(is_given, nodes)]
    buffers = {node: Buffer(node.dtype, node.size) for node in (*given, *outputs)}

    order, numbers = Order(), {node: number for number, node in enumerate(stages)}
    readers: dict[Node, list[Node]] = {node: [] for node in (*given, *stages)}
    for node, reads in stages.items():
        order.add(numbers[node])
        for source, aligned in reads.items():
            readers[source].append(node)
            if source in stages:
                order.connect(numbers[source], numbers[node], aligned)

    for variable, writer in updates.items():
        others = [x for x in readers[variable] if x is not writer]
        overtakes = any(order.precedes(numbers[writer], numbers[x]) for x in others)
        if overtakes or not stages[writer].get(variable, True):
            # The old value is still needed when the new one is computed: copy it in afterwards.
            computed, writer, others = writer, _copy(writer), readers[variable]
            numbers[writer], stages[writer] = len(numbers), {computed: True}
            readers[computed].append(writer)
            readers[writer] = []
            order.add(numbers[writer])
            order.connect(numbers[computed], numbers[writer], True)
        buffers[writer] = buffers[variable]
        for reader in others:
            order.connect(numbers[reader], numbers[writer], stages[reader][variable])

    groups = _merge(stages, numbers, order, joins_reductions)
    scratch = {}
    for members in groups.values():
        for node in members:
            if (
                node not in buffers
                and node.op not in WITH_RESULTS
                and any(x not in members for x in readers[node])
            ):
                buffers[node], scratch[node] = Buffer(node.dtype, node.size), readers[node]
    return Fusion(groups, order, buffers, tuple(buffers[node] for node in outputs), scratch, stages)


def _merge(
    stages: dict[Node, Reads], numbers: dict[Node, int], order: Order, joins_reductions: bool
) -> dict[int, list[Node]]:
    """Maps join what they read position by position: other maps, a reduction or a contraction.
    Reductions of one form join if they read the same large tensor."""
    groups = {number: [node] for node, number in numbers.items()}
    home = dict(numbers)

    def join(first: int, second: int) -> None:
        members = groups[first] + groups[second]
        families = [node for node in members if node.op in FAMILIES]
        touched = {*members, *(source for node in members for source in stages[node])}
        most = _MOST_WITH_A_MIX if any(x.op is Op.MIX for x in families) else _MOST_MEMBERS
        is_small = len(touched) <= _MOST_BUFFERS and len(members) <= most
        has_one = sum(any(x.op in FAMILIES for x in groups[k]) for k in (first, second)) <= 1
        is_open = all(node.op not in ALONE for node in families)
        if is_small and is_open and (has_one or order.are_unrelated(first, second)):
            order.merge(first, second)
            home.update(dict.fromkeys(groups[second], first))
            groups[first] += groups.pop(second)

    siblings: dict[object, list[Node]] = {}
    for node, reads in stages.items():
        if joins_reductions and isinstance(node, ReduceNode):
            function = "add" if node.function in DEVIATIONS else node.function
            form = (function, node.axes, node.dtype, str(node.operands[0].shape))
            for source in (x for x in reads if hint(x.size) >= LARGE):
                for earlier in siblings.setdefault((form, source), []):
                    is_free = home[earlier] != home[node] and order.are_unrelated(
                        home[earlier], home[node]
                    )
                    if is_free and len(groups[home[earlier]]) < _MOST_TOTALS:
                        join(home[earlier], home[node])
                siblings[form, source].append(node)
    for node, reads in stages.items():
        for source in reads:
            if order.can_merge(home.get(source, home[node]), home[node]):
                join(home[source], home[node])
    for members in groups.values():
        members.sort(key=lambda node: (node.op not in FAMILIES, numbers[node]))
    return groups
