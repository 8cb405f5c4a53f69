"""Merge equal nodes and drop arithmetic that changes nothing."""

from __future__ import annotations

from dataclasses import replace

from anygpu.compiler.passes.padded_sums import added_in_pieces
from anygpu.ir import build
from anygpu.ir.graph import Graph, Node, Op


def simplify(graph: Graph) -> Graph:
    seen: dict[tuple[object, ...], Node] = {}

    def rule(node: Node) -> Node:
        node = (
            _merged_loop(node) if node.op is Op.LOOP else added_in_pieces(_without_identity(node))
        )
        if node.op is Op.PARAMETER:
            return node
        key = (node.op, node.operands, str(node.shape), node.dtype, repr(node.detail))
        return seen.setdefault(key, node)

    return graph.rewrite(rule)


def _merged_loop(node: Node) -> Node:
    """Invariants that are one node become one parameter."""
    loop, first = node.detail, dict[Node, Node]()
    pairs = list(zip(loop.body.parameters, node.operands, strict=True))[loop.carried :]
    body = loop.body.replacing({own: first.setdefault(outer, own) for own, outer in pairs})
    return replace(node, detail=replace(loop, body=simplify(body)))


def _is(node: Node, number: int) -> bool:
    return node.op is Op.CONSTANT and bool(node.detail == number)


def _without_identity(node: Node) -> Node:
    if node.op is Op.RESHAPE:
        return build.reshape(node.operands[0], node.shape)
    if node.op is not Op.APPLY:
        return node
    first, last = node.operands[0], node.operands[-1]
    match node.detail:
        case "multiply" | "divide" | "pow" if _is(last, 1):
            return build.reshape(first, node.shape)
        case "multiply" if _is(first, 1):
            return last
        case "select" if first.op is Op.CONSTANT:
            return build.reshape(node.operands[1], node.shape) if first.detail else last
    return node
