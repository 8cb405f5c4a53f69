"""Do costly arithmetic on broadcast tensors before they are broadcast.

The gradient of a mean divides a vector, spread over a whole image, by a number.
"""

from __future__ import annotations

from dataclasses import replace

from anygpu.compiler.fusion.stages import LARGE, LIGHT
from anygpu.ir import build
from anygpu.ir.dtypes import FLOATS
from anygpu.ir.graph import ApplyNode, Graph, IndexNode, Node, Op, ViewNode
from anygpu.ir.symbolic.positions import axes
from anygpu.ir.symbolic.sizes import Size, hint, leaves, product
from anygpu.ir.value import Value

_LEAST_SAVING = 16  # times fewer operations, which repay storing the result


def hoist_above_broadcasts(graph: Graph) -> Graph:
    return graph.rewrite(_hoisted)


def _positions(node: Node) -> tuple[Size, ...] | None:
    """All that its elements depend on, if it only moves or counts."""
    source = node.operands[0] if node.op is Op.CAST else node
    if isinstance(source, IndexNode):
        return (source.position,)
    if isinstance(node, ViewNode):
        return node.coordinates
    return () if node.op is Op.CONSTANT else None


def _hoisted(node: Node) -> Node:
    if not isinstance(node, ApplyNode) or node.function in LIGHT or node.dtype not in FLOATS:
        return node
    positions = list(map(_positions, node.operands))
    if hint(node.size) < LARGE or any(x is None for x in positions):
        return node
    used = {atom for listed in positions for x in listed or () for atom in leaves(x) if atom.varies}
    is_kept = [not used.isdisjoint(leaves(i)) for i in axes(node.shape)]
    shape = tuple(size if kept else 1 for size, kept in zip(node.shape, is_kept, strict=True))
    if hint(product(shape)) * _LEAST_SAVING > hint(node.size):
        return node
    operands = tuple(build.view(x, shape, axes(shape)) for x in node.operands)
    return Value(replace(node, operands=operands, shape=shape)).broadcast(node.shape).node
