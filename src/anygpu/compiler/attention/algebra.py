"""What can be proved about a body: the factors of a weight, and where a mask hides the scores."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from anygpu.ir import build
from anygpu.ir.attention import Diagonal
from anygpu.ir.dtypes import FLOATS, INTEGERS
from anygpu.ir.evaluate import evaluate
from anygpu.ir.functions import NoReference
from anygpu.ir.graph import ConstantNode, IndexNode, Node, Op, function_of, in_order, is_zero
from anygpu.ir.symbolic.positions import axes
from anygpu.ir.symbolic.ranges import fits
from anygpu.ir.symbolic.sizes import Size, by_position, leaves

Factors = Counter[tuple[str, Node]]


def factors_of(node: Node) -> Factors:
    """A node as a product, but for rounding. A selection against 0 and a sign are factors."""
    function, operands = function_of(node), node.operands
    if node.op is Op.CAST and node.dtype in FLOATS and operands[0].dtype in FLOATS:
        return factors_of(operands[0])
    if function == "multiply":
        return factors_of(operands[0]) + factors_of(operands[1])
    if function == "negate":
        return factors_of(operands[0]) + Counter([("sign", node)])
    if function == "divide":
        return factors_of(operands[0]) + Counter([("over", operands[1])])
    if function == "select" and is_zero(operands[2]):
        return factors_of(operands[1]) + Counter([("if", operands[0])])
    if function == "select" and is_zero(operands[1]):
        return factors_of(operands[2]) + Counter([("unless", operands[0])])
    return Counter([("times", node)])


def diagonal_of(score: Node) -> Diagonal | None:
    """From a comparison of the row with the column, if that alone can decide the score."""
    nodes = in_order([score])
    row, column = (tuple(leaves(x))[:1] for x in axes(score.shape)[1:])
    for node in nodes:
        if function_of(node) not in ("less", "less_equal"):
            continue
        low, high = map(_position, node.operands)
        if low is None or high is None:
            continue
        margin = high - low - (function_of(node) == "less")  # at least 0 where it holds
        for holds, bound in ((True, margin), (False, -margin - 1)):
            terms = dict(by_position(bound))
            step, slope, rest = terms.pop(column, 0), -terms.pop(row, 0), terms.pop((), 0)
            if terms or not isinstance(step, int) or not isinstance(slope, int):
                continue
            if step == 1 and slope >= 0 and (value := _folded(nodes, node, holds)) is not None:
                return Diagonal(slope, -rest, float(value))
    return None


def _position(node: Node) -> Size | None:
    """An integer node's value, unless it depends on data or could wrap."""
    if node.dtype not in INTEGERS:
        return None
    if isinstance(node, ConstantNode):
        return int(node.number.item())
    found = [x for x in map(_position, node.operands) if x is not None]
    if isinstance(node, IndexNode):
        value = node.position
    elif node.op is Op.CAST and found:
        value = found[0]
    elif function_of(node) in ("add", "subtract") and len(found) == 2:
        value = found[0] + found[1] if function_of(node) == "add" else found[0] - found[1]
    else:
        return None
    return value if fits(value, node.dtype) else None


def _folded(nodes: list[Node], condition: Node, holds: bool) -> Any:
    """The last node's one value wherever the condition has this answer, or None."""
    known: dict[Node, Any] = {condition: np.bool_(holds)}
    for node in nodes:
        if node not in known and (value := _value(node, known)) is not None:
            known[node] = value
    return known.get(nodes[-1])


def _value(node: Node, known: dict[Node, Any]) -> Any:
    function, given = function_of(node), [known.get(x) for x in node.operands]
    if isinstance(node, ConstantNode):
        return node.number
    if function == "select" and given[0] is not None:
        return given[1] if given[0] else given[2]
    if function in ("and", "or") and node.dtype not in INTEGERS:
        deciding = np.bool_(function == "or")
        if any(x is not None and x == deciding for x in given):
            return deciding
    if not given or any(x is None for x in given):
        return None
    numbers = tuple(build.constant(x, y.dtype) for x, y in zip(given, node.operands, strict=True))
    try:
        return evaluate([replace(node, operands=numbers, shape=())])[0][()]
    except NoReference:
        return None
