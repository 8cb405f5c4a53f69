"""Turn an attention node into the work of its kernel family."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

from anygpu.compiler.fusion.inline import Inliner, Memory
from anygpu.ir.attention import AttentionNode, BiasGradient, Forward
from anygpu.ir.dtypes import FLOAT32
from anygpu.ir.graph import Node
from anygpu.ir.symbolic.positions import ravel
from anygpu.ir.symbolic.sizes import Axis, Size, as_factor, same
from anygpu.kernels.schedules.shared.attention import Output, Pass, Product, Reach, Softmax, Summed
from anygpu.kernels.work import Buffer, Element, Store, Total

Results: TypeAlias = Mapping[tuple[Node, int], Buffer]


def _position(axis: Axis) -> Size:
    return 0 if same(axis.extent, 1) else axis.expr()


def attention_work(node: AttentionNode, results: Results, memory: Memory) -> Pass:
    """A head's size is fixed, since it decides how many registers and loops a kernel has."""
    attention, inliner = node.attention, Inliner(memory)
    given, body, role = attention.split(node.operands), attention.body, attention.role
    names = ("matrix", "row", "column")
    batch, row, column = (Axis(x, as_factor(n)) for x, n in zip(names, attention.grid, strict=True))

    def read(operand: Node, *along: Axis) -> Element:
        return inliner.read(operand, ravel(list(map(_position, (batch, *along))), operand.shape))

    products = []
    for k, (left, right) in enumerate(given.factors):
        depth = Axis(f"depth{k}", int(left.shape[2]))
        total = Total(FLOAT32, index=k)
        products.append(Product(depth, read(left, row, depth), read(right, column, depth), total))
    power = Total(FLOAT32, index=len(products))
    totals = [*(x.total for x in products), *[power] * isinstance(role, Forward)]
    offset = ravel(list(map(_position, (batch, row, column))), attention.grid)
    arguments = [*totals, *(read(x, row, column) for x in given.extras)]
    for parameter, argument in zip(body.parameters, arguments, strict=True):
        inliner.provide(parameter, offset, argument)
    weights = [inliner.read(x, offset) for x in body.outputs]

    softmax = summed = reach = None
    if isinstance(role, Forward):
        statistics = [results.get((node, k)) for k in range(3)]
        softmax = Softmax(weights.pop(0), power, role.diagonal, *statistics)
    elif given.reach is not None:
        band = Axis("band", as_factor(given.reach.shape[1]))
        reach = Reach(band, read(given.reach, band), role.rows_are_keys)
    if isinstance(role, BiasGradient):
        summed = Summed(weights.pop(), role.repeats, role.inner, results[node, 0])
    outputs = []
    for k, (weight, values) in enumerate(zip(weights, given.values, strict=True)):
        if target := results.get((node, k + 3 * bool(softmax))):
            channel, heads = Axis(f"channel{k}", int(values.shape[2])), attention.heads[k]
            outer, head = _position(batch) // heads, _position(batch) % heads
            at = (
                (outer * row.extent + row.expr()) * heads + head
            ) * channel.extent + channel.expr()
            store = Store(target, at, Total(FLOAT32))
            outputs.append(Output(channel, weight, read(values, column, channel), store))
    return Pass(batch, row, column, tuple(products), tuple(outputs), softmax, reach, summed)
