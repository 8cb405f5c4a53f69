"""Merge equal nodes, drop arithmetic that changes nothing, and multiply out small powers."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from anygpu.compiler.passes.padded_sums import added_in_pieces
from anygpu.ir import build
from anygpu.ir.graph import ApplyNode, ConstantNode, Graph, Node, Op
from anygpu.ir.loops import LoopNode
from anygpu.ir.value import Value


def simplify(graph: Graph) -> Graph:
    seen: dict[tuple[object, ...], Node] = {}

    def rule(node: Node) -> Node:
        node = _merged_loop(node) if isinstance(node, LoopNode) else added_in_pieces(_cheaper(node))
        if node.op is Op.PARAMETER:
            return node
        # Comparing sizes would record guards, and a number's text depends on NumPy's settings.
        own = node.number.tobytes() if isinstance(node, ConstantNode) else repr(node.attributes)
        key = (node.op, node.operands, str(node.shape), node.dtype, own)
        return seen.setdefault(key, node)

    return graph.rewrite(rule)


def _merged_loop(node: LoopNode) -> Node:
    """Invariants that are one node become one parameter."""
    loop, first = node.loop, dict[Node, Node]()
    pairs = list(zip(loop.body.parameters, node.operands, strict=True))[loop.carried :]
    body = loop.body.replacing({own: first.setdefault(outer, own) for own, outer in pairs})
    return replace(node, loop=replace(loop, body=simplify(body)))


def _is(node: Node, number: int) -> bool:
    return isinstance(node, ConstantNode) and bool(node.number == number)


def _cheaper(node: Node) -> Node:
    if node.op is Op.RESHAPE:
        return build.reshape(node.operands[0], node.shape)
    if not isinstance(node, ApplyNode):
        return node
    first, last = node.operands[0], node.operands[-1]
    match node.function:
        case "multiply" | "divide" | "pow" if _is(last, 1):
            return build.reshape(first, node.shape)
        case "subtract" if isinstance(first, ConstantNode) and _is(last, 1):
            with np.errstate(all="ignore"):  # as in the exponent of a power's gradient
                return replace(first, number=first.number - first.dtype.type(1))
        case "pow" if _is(last, 2) or _is(last, 3):
            base = Value(build.reshape(first, node.shape))  # as in GELU and its gradient
            return (base * base if _is(last, 2) else base * base * base).node
        case "multiply" if _is(first, 1):
            return last
        case "select" if isinstance(first, ConstantNode):
            return build.reshape(node.operands[1], node.shape) if first.number else last
    return node
