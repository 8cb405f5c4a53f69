"""Drop the state and the emitted values that nothing reads."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from anygpu.ir.graph import Graph, Node, ResultNode, in_order
from anygpu.ir.loops import Loop, LoopNode, OpenLoop, has_loops


def replace_loops(graph: Graph, rule: Callable[[LoopNode], Mapping[int, Node]]) -> Graph:
    """`rule` maps a loop's node to what stands for its results, by number."""
    results: dict[Node, Mapping[int, Node]] = {}

    def rewritten(node: Node) -> Node:
        if isinstance(node, LoopNode):
            results[node] = rule(node)
        if isinstance(node, ResultNode):
            return results[node.operands[0]].get(node.index, node)
        return node

    return graph.rewrite(rewritten)


def in_bodies(graph: Graph, transform: Callable[[Graph], Graph]) -> Graph:
    """Apply a pass to the bodies that have loops of their own."""

    def rule(node: Node) -> Node:
        if not isinstance(node, LoopNode) or not has_loops(node.loop.body):
            return node
        return replace(node, loop=replace(node.loop, body=transform(node.loop.body)))

    return graph.rewrite(rule)


def prune_loops(graph: Graph) -> Graph:
    wanted: dict[Loop, set[int]] = {}
    live = set(graph.roots)
    for node in reversed(graph.nodes()):
        if node not in live:
            continue
        if isinstance(node, ResultNode) and isinstance(source := node.operands[0], LoopNode):
            wanted.setdefault(source.loop, set()).add(node.index)
        if isinstance(node, LoopNode):
            live.update(node.operands[k] for k in _extend(node.loop, wanted[node.loop]))
        else:
            live.update(node.operands)
    graph = replace_loops(graph, lambda node: _pruned(node, sorted(wanted.get(node.loop, ()))))
    return in_bodies(graph, prune_loops)


def _extend(loop: Loop, wanted: set[int]) -> set[int]:
    """Add the state that the wanted results depend on, and return the operands that they need."""
    while True:
        reached = set(in_order(loop.body.outputs[k] for k in wanted))
        read = {k for k, parameter in enumerate(loop.body.parameters) if parameter in reached}
        state = {k for k in read | wanted if k < loop.carried}
        if state <= wanted:
            return read | state
        wanted |= state


def _pruned(node: LoopNode, kept: list[int]) -> dict[int, Node]:
    loop, count = OpenLoop.of(node), node.loop.carried
    state = [k for k in kept if k < count]
    smaller = replace(
        loop,
        first=[loop.first[k] for k in state],
        state=[loop.state[k] for k in state],
        following=[loop.following[k] for k in state],
        emitted=[loop.emitted[k - count] for k in kept if k >= count],
    )
    return dict(zip(kept, smaller.close(), strict=True))
