"""A loop's mask, and what its body becomes where the mask is known."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from anygpu.compiler.loops.rows import behind_views, in_row, width
from anygpu.ir import build
from anygpu.ir.graph import Graph, Node, Op, ReduceNode, function_of, is_zero
from anygpu.ir.loops import OpenLoop
from anygpu.ir.symbolic.sizes import Axis, Iteration, Size, leaves

_LINEAR = (Op.VIEW, Op.RESHAPE, Op.CAST, Op.CONCAT)


@dataclass(frozen=True)
class Mask:
    source: Node
    offset: Size  # in the source, by iteration and row
    conditions: list[Node]  # the views of it that choose between values


def origin(node: Node, rows: Size, outer: Mapping[Node, Node]) -> tuple[Node, Size]:
    """Where the elements of a row are. `outer` has what stands behind a body's invariants."""
    source, offset = behind_views(node, in_row(node.shape, rows)[0])
    return behind_views(outer.get(source, source), offset)


def find_mask(loop: OpenLoop, rows: Size, outer: Mapping[Node, Node]) -> Mask | None:
    """The condition that most selections share, of those that are one flag for each row."""
    bound = loop.bound()
    masks: dict[tuple[Node, str], Mask] = {}
    for node in loop.nodes():
        if node not in bound or function_of(node) != "select":
            continue
        condition = node.operands[0]
        if condition not in bound and width(condition.size, rows):
            source, offset = origin(condition, rows, outer)
            positions = (x for x in leaves(offset) if isinstance(x, Axis))
            if all(isinstance(x, Iteration) or x.name == "row" for x in positions):
                mask = masks.setdefault((source, str(offset)), Mask(source, offset, []))
                mask.conditions.append(condition)
    return max(masks.values(), key=lambda mask: len(mask.conditions), default=None)


def assuming(body: Graph, conditions: Collection[Node], flag: bool) -> Graph:
    """A gradient is 0 at a masked iteration, and there 0 times anything is taken as 0.

    That differs from computing the product only where padding holds an infinity or a NaN.
    """

    def rule(node: Node) -> Node:
        zeros = list(map(is_zero, node.operands))
        name = function_of(node)
        if name == "select" and node.operands[0].op is Op.CONSTANT:
            return build.reshape(node.operands[1 + zeros[0]], node.shape)
        if name == "add" and any(zeros):
            return build.reshape(node.operands[zeros[0]], node.shape)
        if flag or not any(zeros):
            return node
        vanishes = (
            node.op is Op.CONTRACT
            or name in ("multiply", "negate")
            or (name == "divide" and zeros[0])
            or (name == "select" and all(zeros[1:]))
            or (all(zeros) and (node.op in _LINEAR or name == "subtract"))
            or (isinstance(node, ReduceNode) and node.function == "add")
        )
        return build.constant(0, node.dtype, node.shape) if vanishes else node

    known = {x: build.constant(flag, x.dtype, x.shape) for x in conditions}
    return body.replacing(known).rewrite(rule)
