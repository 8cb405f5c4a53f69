"""Compute an activation's mask from the tensor that was normalised, not from the activation.

The backward pass reads that tensor anyway, for the gradient of the scale.
"""

from __future__ import annotations

from dataclasses import replace

from anygpu.compiler.fusion.stages import LIGHT
from anygpu.ir.graph import DEVIATIONS, Graph, Node, Op, ReduceNode, function_of
from anygpu.ir.symbolic.sizes import hint

_MOST_NODES = 24


def recompute_masks(graph: Graph) -> Graph:
    """It leaves equal nodes, which `simplify` would merge again."""
    normalised: set[Node] = set()

    def rule(node: Node) -> Node:
        if isinstance(node, ReduceNode) and node.function in DEVIATIONS:
            normalised.add(node.operands[0])
        if normalised and function_of(node) in ("less", "less_equal"):
            return _copied(node, normalised) or node
        return node

    return graph.rewrite(rule)


def _copied(root: Node, normalised: set[Node]) -> Node | None:
    """A copy of light arithmetic on broadcast vectors and a normalised tensor, or the two that
    a residual block adds."""
    sources, budget = set[Node](), iter(range(_MOST_NODES))

    def copy(node: Node) -> Node | None:
        if node in normalised:
            sources.add(node)
            return node
        if node.op is Op.CONSTANT or (
            node.op is Op.VIEW and node.rank and _is_vector(node.operands[0], node)
        ):
            return node
        if next(budget, None) is None or not (node.op is Op.CAST or function_of(node) in LIGHT):
            return None
        operands = tuple(filter(None, map(copy, node.operands)))
        return replace(node, operands=operands) if len(operands) == len(node.operands) else None

    found = copy(root)
    return found if 0 < len(sources) <= 2 else None


def _is_vector(source: Node, view: Node) -> bool:
    return hint(source.size) <= hint(view.shape[-1])
