"""The loop primitive: a counted loop that carries state and stacks what each iteration emits."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from anygpu.ir import build
from anygpu.ir.dtypes import INT64
from anygpu.ir.graph import (
    Graph,
    IndexNode,
    Invalid,
    LiteralNode,
    Node,
    Op,
    ResultNode,
    ViewNode,
    in_order,
    sizes_in,
)
from anygpu.ir.stacking import Stacker
from anygpu.ir.symbolic.sizes import Expr, Iteration, Size, as_factor, substitute
from anygpu.ir.value import Value

Iterate = Callable[[Size, list[Value]], tuple[Sequence[Value], Sequence[Value]]]
_FREE = (Op.VIEW, Op.RESHAPE, Op.INDEX, Op.LITERAL, Op.CAST)  # their stacks take no memory
_depth = contextvars.ContextVar("depth", default=0)


@dataclass(frozen=True, eq=False)
class Gate:
    """A shortcut for a masked loop. Row by row, its body equals `active` or `idle`."""

    flags: Node  # bool[rows], from the body's invariants and the iteration
    active: Graph
    idle: Graph
    unread: frozenset[int]  # the results in which nothing reads what the idle rows would put


@dataclass(frozen=True, eq=False, repr=False)
class Loop:
    """The body maps (state, invariants) to (next state, emitted values).

    The node's operands are the first state, then the invariants. Its results are the last state,
    then each emitted value stacked along a new first axis.
    """

    body: Graph
    trip_count: Size
    carried: int  # how many values the state has
    iteration: Iteration
    gate: Gate | None = None


@dataclass(frozen=True, eq=False, repr=False)
class LoopNode(Node):
    op = Op.LOOP
    loop: Loop


@dataclass(frozen=True)
class OpenLoop:
    """A loop whose body reads outer nodes directly. Passes work on this form."""

    trip_count: Size
    iteration: Iteration
    first: Sequence[Node]
    state: Sequence[Node]  # parameters
    following: Sequence[Node]
    emitted: Sequence[Node]

    @staticmethod
    def of(node: LoopNode) -> OpenLoop:
        loop = node.loop
        count, parameters = loop.carried, loop.body.parameters
        outer = dict(zip(parameters[count:], node.operands[count:], strict=True))
        outputs = loop.body.rewrite(lambda x: outer.get(x) or _composed(x)).outputs
        first, state = node.operands[:count], parameters[:count]
        return OpenLoop(
            loop.trip_count, loop.iteration, first, state, outputs[:count], outputs[count:]
        )

    def nodes(self) -> list[Node]:
        return in_order([*self.following, *self.emitted])

    def inside(self) -> set[Node]:
        """The nodes that differ from iteration to iteration."""
        return dependents(self.nodes(), self.state, lambda x: uses_iteration(x, self.iteration))

    def bound(self) -> set[Node]:
        """The nodes that cannot be computed for all iterations at once."""
        inside, nodes = self.inside(), self.nodes()
        return dependents(nodes, self.state, lambda x: x in inside and not Stacker.takes(x))

    def close(self) -> list[Node]:
        """The results. An emitted view of an outer value becomes a view outside the loop."""
        inside = self.inside()
        bound = dependents(self.nodes(), self.state, lambda x: x in inside and x.op not in _FREE)
        kept = list(dict.fromkeys(x for x in self.emitted if x in bound))
        inner = {x: x for x in self.state}
        outer: dict[Node, Node] = {}

        def seen_inside(node: Node) -> Node:
            if node in inner or node.op is Op.CONSTANT:
                return inner.get(node, node)
            if node not in outer:
                outer[node] = build.parameter(f"invariant{len(outer)}", node.shape, node.dtype)
            return outer[node]

        for node in in_order([*self.following, *kept]):
            if node in inside and node not in inner:
                inner[node] = replace(node, operands=tuple(map(seen_inside, node.operands)))
        outputs = tuple(map(seen_inside, [*self.following, *kept]))
        body = Graph((*self.state, *outer.values()), outputs)
        closed = Loop(body, self.trip_count, len(self.state), self.iteration)
        loop = LoopNode((*self.first, *outer), (), INT64, closed)
        last = [ResultNode((loop,), x.shape, x.dtype, k) for k, x in enumerate(self.state)]
        stacks = {
            x: ResultNode((loop,), (self.trip_count, *x.shape), x.dtype, k)
            for k, x in enumerate(kept, len(last))
        }
        return [
            *last,
            *map(Stacker(self.trip_count, self.iteration, inside, stacks).stack, self.emitted),
        ]


def loop(
    trip_count: Size, state: Sequence[Value], iterate: Iterate
) -> tuple[list[Value], list[Value]]:
    """Run `iterate(iteration, state)`, which returns the next state and the values to emit.

    The iteration is a size, so it can index a view. Whatever the body computes from outer
    values alone is computed once.
    """
    own = [build.parameter(f"state{k}", x.shape, x.dtype) for k, x in enumerate(state)]
    runs = trip_count > 0
    iteration = Iteration(f"turn{_depth.get()}", as_factor(trip_count) if runs else 1)
    outside = _depth.set(_depth.get() + 1)
    try:
        following, emitted = iterate(iteration.expr(), [Value(node) for node in own])
    finally:
        _depth.reset(outside)
    if [(x.shape, x.dtype) for x in following] != [(x.shape, x.dtype) for x in state]:
        raise Invalid(f"a loop's state changes from {list(state)} to {list(following)}")
    if not runs:
        return list(state), [Value(build.constant(0, x.dtype, (0, *x.shape))) for x in emitted]
    filled = [k for k, x in enumerate(state) if not build.is_empty(x.shape)]
    opened = OpenLoop(
        trip_count,
        iteration,
        [state[k].node for k in filled],
        [own[k] for k in filled],
        [following[k].reshape(state[k].shape).node for k in filled],
        [x.node for x in emitted],
    )
    results = list(map(Value, opened.close()))
    last = dict(zip(filled, results, strict=False))
    return [last.get(k, x) for k, x in enumerate(state)], results[len(filled) :]


def has_loops(graph: Graph) -> bool:
    return any(node.op is Op.LOOP for node in graph.nodes())


def weights_of(graph: Graph) -> set[Node]:
    """The matrices among the graph's parameters that a loop multiplies by at every iteration."""
    factors = []
    for node in graph.nodes():
        if isinstance(node, LoopNode):
            opened = OpenLoop.of(node)
            inside = opened.inside()
            products = (x for x in inside if x.op is Op.CONTRACT)
            factors += [x.operands[1] for x in products if x.operands[1] not in inside]
    sources = in_order(factors, lambda x: x.op not in (Op.VIEW, Op.RESHAPE, Op.CAST, Op.CONCAT))
    return {x for x in sources if x.op is Op.PARAMETER and x.rank == 2}


def _composed(node: Node) -> Node:
    """A view of what was an invariant joins the views behind that."""
    if isinstance(node, ViewNode):
        return build.view(node.operands[0], node.shape, node.coordinates)
    return node


def dependents(
    nodes: Sequence[Node],
    sources: Collection[Node],
    is_source: Callable[[Node], bool] = lambda _: False,
) -> set[Node]:
    """The sources, and those of the nodes, which are in order, that are computed from one."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.operands) or is_source(node):
            found.add(node)
    return found


def uses_iteration(node: Node, iteration: Iteration) -> bool:
    if isinstance(node, LoopNode):  # loops that follow each other may have the same iteration
        is_own = node.loop.iteration == iteration
        return not is_own and any(uses_iteration(x, iteration) for x in node.loop.body.nodes())
    return any(isinstance(x, Expr) and iteration.key in x.key for x in sizes_in(node))


def at_iteration(body: Graph, iteration: Iteration, value: Size) -> Graph:
    """The body with `value` in place of its iteration."""

    return body.rewrite(lambda node: node_at_iteration(node, iteration, value))


def node_at_iteration(node: Node, iteration: Iteration, value: Size) -> Node:
    """Its operands stay as they are."""

    def moved(x: Size) -> Size:
        return substitute(x, {iteration: value})

    if not uses_iteration(node, iteration):
        return node
    match node:
        case LoopNode():
            inner = at_iteration(node.loop.body, iteration, value)
            return replace(node, loop=replace(node.loop, body=inner, gate=None))
        case ViewNode():
            return replace(node, coordinates=tuple(map(moved, node.coordinates)))
        case LiteralNode():
            elements = (moved(x) if isinstance(x, Expr) else x for x in node.elements)
            return replace(node, elements=tuple(elements))
    assert isinstance(node, IndexNode)
    return build.index(node.shape, moved(node.position))
