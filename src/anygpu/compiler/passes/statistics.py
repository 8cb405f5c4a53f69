"""Batch statistics in one pass over memory.

TensorFlow takes the mean, and then sums the deviations from it. Those sums become reductions of
their own, which do not wait for the mean; `schedules/shared/columns.py` keeps them as accurate.
"""

from __future__ import annotations

from dataclasses import replace

from anygpu.compiler.fusion.stages import LARGE
from anygpu.ir.compose import full
from anygpu.ir.dtypes import FLOAT32
from anygpu.ir.graph import (
    DEVIATIONS,
    ConstantNode,
    Graph,
    IndexNode,
    Node,
    Op,
    ReduceNode,
    ViewNode,
    function_of,
)
from anygpu.ir.symbolic.positions import axes, ravel
from anygpu.ir.symbolic.sizes import Size, hint, product, same
from anygpu.ir.value import Value, apply

_FEWEST_COLUMNS, _FEWEST_ROWS = 8, 128
_MOST_NODES = 24  # in a normalisation's gradient


def is_column_sum(node: Node) -> bool:
    """Whether it is a large sum over all axes but the last."""
    if not isinstance(node, ReduceNode) or node.function not in ("add", *DEVIATIONS):
        return False
    source = node.operands[0]
    return (
        node.dtype == FLOAT32
        and node.axes == tuple(range(source.rank - 1))
        and hint(node.size) >= _FEWEST_COLUMNS
        and hint(source.size) >= max(LARGE, _FEWEST_ROWS * hint(node.size))
    )


def take_statistics_at_once(graph: Graph) -> Graph:
    sums: dict[tuple[Node, str], Node] = {}

    def rule(node: Node) -> Node:
        if not isinstance(node, ReduceNode) or not is_column_sum(node):
            return node
        terms = node.operands[0]
        is_square = function_of(terms) == "multiply" and terms.operands[0] is terms.operands[1]
        if x := _centred(terms.operands[0] if is_square else terms):
            node = replace(node, operands=(x,), function=DEVIATIONS[is_square])
        elif derived := _derived_sum(node, sums):
            return derived
        return sums.setdefault((node.operands[0], node.function), node)

    return graph.rewrite(rule)


def _behind_reshapes(node: Node) -> Node:
    while node.op is Op.RESHAPE:
        node = node.operands[0]
    return node


def _per_column(node: Node) -> Node | None:
    """The vector that all its rows equal."""
    if isinstance(node, ViewNode) and same(node.operands[0].size, node.shape[-1]):
        offset = ravel(node.coordinates, node.operands[0].shape)
        return node.operands[0] if same(offset, axes(node.shape)[-1]) else None
    return None


def _is_number(node: Node, size: Size) -> bool:
    if isinstance(node, ConstantNode):
        return isinstance(size, int) and bool(node.number == FLOAT32.type(size))
    source = node.operands[0] if node.op is Op.CAST else node
    return isinstance(source, IndexNode) and same(source.position, size)


def _centred(node: Node) -> Node | None:
    """`x`, if the node is `x` less the mean of each of its columns."""
    if function_of(node) != "subtract" or not (vector := _per_column(node.operands[1])):
        return None
    x, mean = node.operands[0], _behind_reshapes(vector)
    if function_of(mean) != "divide" or not _is_number(mean.operands[1], product(x.shape[:-1])):
        return None
    total = _behind_reshapes(mean.operands[0])
    is_sum = isinstance(total, ReduceNode) and total.function == "add" and is_column_sum(total)
    return x if is_sum and total.operands[0] is x else None


def _derived_sum(root: ReduceNode, sums: dict[tuple[Node, str], Node]) -> Node | None:
    """The gradient of a bias that is normalised next, from sums that are taken anyway.

    Its terms are linear in the deviations and in one other tensor. They add up to about zero, and
    either way of adding them leaves an error of the same size.
    """
    tensors: list[Node] = []
    deviations: list[Node] = []
    budget = iter(range(_MOST_NODES))

    def factor(node: Node) -> Value | None:
        if isinstance(node, ConstantNode):
            return full(root.shape, node.number, FLOAT32)
        vector = _per_column(node)
        return Value(vector).reshape(root.shape) if vector else None

    def total(node: Node) -> Value | None:
        function = function_of(node)
        if next(budget, None) is None:
            return None
        if (each := factor(node)) is not None:
            return each * product(node.shape[:-1])
        if (x := _centred(node)) and (x, DEVIATIONS[1]) in sums:
            deviations.append(x)
            new = replace(root, operands=(x,), function=DEVIATIONS[0])
            return Value(sums.setdefault((x, DEVIATIONS[0]), new))
        if (node, "add") in sums:
            tensors.append(node)
            return Value(sums[node, "add"])
        if function not in ("add", "subtract", "multiply"):
            return None
        a, b = node.operands
        if function != "multiply":
            left, right = total(a), total(b)
        elif (left := factor(a)) is None:
            left, right = total(a), factor(b)
        else:
            right = total(b)
        return None if left is None or right is None else apply(function, left, right)

    found = total(root.operands[0])
    return found.node if found is not None and deviations and len(tensors) == 1 else None
