"""Compute on images in the order in which they lie in memory.

A convolution's NCHW result is a transposed view of an NHWC tensor. This moves such transposes past
element-wise work, reductions and joins, until they meet the next convolution's and cancel.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from anygpu.ir import build
from anygpu.ir.graph import ConcatNode, Graph, Node, Op, ReduceNode, ViewNode
from anygpu.ir.symbolic.positions import axes
from anygpu.ir.symbolic.sizes import leaves, same
from anygpu.ir.value import Value

_LEAST_RANK = 4


def follow_layouts(graph: Graph) -> Graph:
    anchored = set(graph.parameters)  # in the order that the caller gave, and will want back

    def rule(node: Node) -> Node:
        if isinstance(node, ViewNode):
            return build.view(node.operands[0], node.shape, node.coordinates)
        if node.op is Op.RESHAPE:
            return build.reshape(node.operands[0], node.shape)
        if (
            node.op not in (Op.APPLY, Op.CAST, Op.REDUCE, Op.CONCAT)
            or node.operands[0].rank < _LEAST_RANK
        ):
            return node
        if not anchored.isdisjoint(node.operands):
            anchored.add(node)
            return node
        order = next(filter(None, map(_order, node.operands)), None)
        return _in_order(node, order) if order else node

    return graph.rewrite(rule)


def _order(node: Node) -> list[int] | None:
    """A view's axes from the outermost in memory to the innermost, unless that is their order."""
    if not isinstance(node, ViewNode):
        return None
    walked = [set(leaves(coordinate)) for coordinate in node.coordinates]
    places: dict[int, int] = {}
    for axis, position in enumerate(axes(node.shape)):
        found = [k for k, atoms in enumerate(walked) if not atoms.isdisjoint(leaves(position))]
        if found:
            places[axis] = found[0]
        elif not same(position, 0):  # it is broadcast, and as good in any order
            return None
    moved = iter(sorted(places, key=places.__getitem__))
    order = [next(moved) if axis in places else axis for axis in range(node.rank)]
    return None if order == sorted(order) else order


def _in_order(node: Node, order: Sequence[int]) -> Node:
    operands = [Value(x).transpose(order).node for x in node.operands]
    kept = list(order)
    if isinstance(node, ReduceNode):
        result = build.reduce(operands[0], node.function, [order.index(k) for k in node.axes])
        kept = [k for k in order if k not in node.axes]
    elif isinstance(node, ConcatNode):
        result = build.concat(operands, order.index(node.axis))
    else:
        result = replace(node, operands=tuple(operands), shape=operands[0].shape)
    return Value(result).transpose([kept.index(k) for k in sorted(kept)]).node
