"""Computing a value of a loop's body for all iterations at once, along a new first axis."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from anygpu.ir import build
from anygpu.ir.compose import iota, matmul
from anygpu.ir.graph import (
    CastNode,
    ConcatNode,
    ContractNode,
    IndexNode,
    LiteralNode,
    Node,
    Op,
    ReduceNode,
    ReshapeNode,
    ScanNode,
    TakeNode,
    ViewNode,
    in_order,
)
from anygpu.ir.symbolic.positions import at, axes
from anygpu.ir.symbolic.sizes import Expr, Iteration, Size, substitute
from anygpu.ir.value import Value


class Stacker:
    def __init__(
        self,
        trip_count: Size,
        iteration: Iteration,
        inside: Collection[Node],
        known: Mapping[Node, Node],
    ) -> None:
        """`inside` has the nodes that differ between iterations; `known` has some stacks."""
        self.trip_count, self._iteration, self.inside, self._stacks = (
            trip_count,
            iteration,
            inside,
            dict(known),
        )

    @staticmethod
    def takes(node: Node) -> bool:
        return node.op not in (Op.LOOP, Op.RESULT, Op.CONVOLVE, Op.MIX, Op.SCATTER)

    def stack(self, root: Node) -> Node:
        if root not in self.inside:
            return Value(root).broadcast([self.trip_count, *root.shape]).node
        for node in in_order([root], lambda x: x in self._stacks or x not in self.inside):
            if node in self.inside and node not in self._stacks:
                self._stacks[node] = self._stacked(node)
        return self._stacks[root]

    def _stacked(self, node: Node) -> Node:
        shape, operands = (self.trip_count, *node.shape), node.operands
        position, *rest = axes(shape)

        def moved(*positions: Size) -> list[Size]:
            return [
                substitute(x, {self._iteration: position}) for x in at(positions, node.shape, rest)
            ]

        match node:
            case IndexNode():
                return build.index(shape, moved(node.position)[0])
            case LiteralNode():
                sizes = (x if isinstance(x, Expr) else int(x) for x in node.elements)
                columns = [build.index((self.trip_count, 1), x) for x in moved(*sizes)]
                return build.cast(build.reshape(build.concat(columns, 1), shape), node.dtype)
            case ViewNode() if operands[0] not in self.inside:
                return build.view(operands[0], shape, moved(*node.coordinates))
            case TakeNode():
                return self._taken(node)
            case ContractNode():
                a, b = (Value(self.stack(x) if x in self.inside else x) for x in operands)
                return matmul(a, b).node
        stacks = tuple(map(self.stack, operands))
        match node:
            case ViewNode():
                return build.view(stacks[0], shape, [position, *moved(*node.coordinates)])
            case ReshapeNode():
                return build.reshape(stacks[0], shape)
            case CastNode():
                return build.cast(stacks[0], node.dtype)
            case ConcatNode():
                return build.concat(stacks, node.axis + 1)
            case ReduceNode():
                return build.reduce(stacks[0], node.function, [k + 1 for k in node.axes])
            case ScanNode():
                return build.scan(stacks[0], node.function, node.axis + 1)
        assert node.op in (Op.APPLY, Op.BITCAST, Op.SORT), f"{node.op} cannot be stacked"
        return replace(node, operands=stacks, shape=shape)

    def _taken(self, node: TakeNode) -> Node:
        (x, _), axis, indices = node.operands, node.axis, Value(self.stack(node.operands[1]))
        table, before = Value(x), range(1, axis + 1)
        if x in self.inside:  # the iterations join the indexed axis
            extent = x.shape[axis]
            table = Value(self.stack(x)).transpose([*before, 0, *range(axis + 1, x.rank + 1)])
            table = table.reshape([*x.shape[:axis], self.trip_count * extent, *x.shape[axis + 1 :]])
            nearest = Value(build.index([extent], axes((extent,))[0])).take(indices, 0)
            indices = nearest + iota(indices.shape, 0) * extent
        order = [axis, *range(axis), *range(axis + 1, node.rank + 1)]
        return table.take(indices, axis).transpose(order).node
