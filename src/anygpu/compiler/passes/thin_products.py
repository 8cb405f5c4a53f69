"""Turn matrix products that cannot use a tile into sums of products.

A matrix times a vector is bound by memory, and a tiny product by its launch. As maps and
reductions, both fuse with their neighbours. Integer products take this way at any size.
"""

from __future__ import annotations

from anygpu.ir.dtypes import FLOATS
from anygpu.ir.graph import Graph, Node, Op
from anygpu.ir.symbolic.expected import is_general
from anygpu.ir.symbolic.sizes import Size, same
from anygpu.ir.value import Value
from anygpu.kernels.work import roughly_within

_TINY = 4096  # multiply-adds


def expand_thin_products(graph: Graph) -> Graph:
    return graph.rewrite(_expanded)


def _expanded(node: Node) -> Node:
    if node.op is not Op.CONTRACT:
        return node
    (_, m, n), k = node.shape, node.operands[0].shape[2]
    is_thin = any(same(size, 1) for size in (m, n, k))
    return as_sum_of_products(node) if is_thin or _suits_no_tile(node, node.size * k) else node


def _suits_no_tile(node: Node, volume: Size) -> bool:
    return node.dtype not in FLOATS or (not is_general(volume) and roughly_within(volume, _TINY))


def as_sum_of_products(node: Node) -> Node:
    a, b = map(Value, node.operands[:2])
    (batch, m, n), k = node.shape, a.shape[2]
    left = a.view([batch, m, k, n], lambda i, row, depth, _: (i, row, depth))
    right = b.view([batch, m, k, n], lambda i, _, depth, column: (i, depth, column))
    return (left * right).sum(axis=2).node
