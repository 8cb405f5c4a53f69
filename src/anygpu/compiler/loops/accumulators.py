"""State that only adds up a product over the rows, as a weight gradient does.

The rows meet in it, but no iteration reads it. So they are still independent, and each thread of a
CPU can keep a sum of its own.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from anygpu.ir.graph import Graph, Node, Op, function_of
from anygpu.ir.loops import OpenLoop
from anygpu.ir.value import Value


def accumulators(body: Graph, carried: int) -> list[int]:
    """The positions in the state whose next value is `state + product`, with no other reader."""
    uses = Counter([*body.outputs, *(x for node in body.nodes() for x in node.operands)])
    return [
        k
        for k, x in enumerate(body.outputs[:carried])
        if function_of(x) == "add"
        and x.operands[0] is body.parameters[k]
        and x.operands[1].op is Op.CONTRACT
        and isinstance(x.size, int)
        and isinstance(x.shape[0], int)
        and x.shape[0] == 1
        and all(uses[y] == 1 for y in (x, *x.operands))
    ]


def factors(product: Node) -> tuple[Node, Node]:
    """Both with the summed axis before the other."""
    left, right = product.operands[:2]
    return Value(left).transpose([0, 2, 1]).node, right


def by_rows(loop: OpenLoop) -> OpenLoop:
    """The loop that emits the factors of its accumulators, and does not have those."""
    body = Graph(tuple(loop.state), (*loop.following, *loop.emitted))
    summed = accumulators(body, len(loop.state))
    emitted = (x for k in summed for x in factors(loop.following[k].operands[1]))
    return replace(
        loop,
        first=without(loop.first, summed),
        state=without(loop.state, summed),
        following=without(loop.following, summed),
        emitted=[*loop.emitted, *emitted],
    )


def without(nodes: Sequence[Node], positions: Collection[int]) -> tuple[Node, ...]:
    return tuple(x for k, x in enumerate(nodes) if k not in positions)
