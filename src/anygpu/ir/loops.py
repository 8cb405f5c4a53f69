"""The loop primitive: a counted loop that carries state and stacks what each iteration emits."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from anygpu.ir import build
from anygpu.ir.dtypes import INT64
from anygpu.ir.graph import Graph, Invalid, Node, Op, in_order
from anygpu.ir.sizes import Expr, Size, Turn, as_factor, substitute
from anygpu.ir.stacking import Stacker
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
    iteration: Turn
    gate: Gate | None = None
    saves_memory: bool = False  # its iterations are slices of something too large to keep


@dataclass(frozen=True)
class OpenLoop:
    """A loop whose body reads outer nodes directly. Passes work on this form."""

    trip_count: Size
    iteration: Turn
    first: Sequence[Node]
    state: Sequence[Node]  # parameters
    following: Sequence[Node]
    emitted: Sequence[Node]

    @staticmethod
    def of(node: Node) -> OpenLoop:
        loop: Loop = node.detail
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

    def close(self, saves_memory: bool = False) -> list[Node]:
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
        detail = Loop(
            body, self.trip_count, len(self.state), self.iteration, saves_memory=saves_memory
        )
        loop = Node(Op.LOOP, (*self.first, *outer), (), INT64, detail)
        last = [Node(Op.RESULT, (loop,), x.shape, x.dtype, k) for k, x in enumerate(self.state)]
        stacks = {
            x: Node(Op.RESULT, (loop,), (self.trip_count, *x.shape), x.dtype, k)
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
    iteration = Turn(f"turn{_depth.get()}", as_factor(trip_count) if runs else 1)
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
        if node.op is Op.LOOP:
            opened = OpenLoop.of(node)
            inside = opened.inside()
            products = (x for x in inside if x.op is Op.CONTRACT)
            factors += [x.operands[1] for x in products if x.operands[1] not in inside]
    sources = in_order(factors, lambda x: x.op not in (Op.VIEW, Op.RESHAPE, Op.CAST, Op.CONCAT))
    return {x for x in sources if x.op is Op.PARAMETER and x.rank == 2}


def _composed(node: Node) -> Node:
    """A view of what was an invariant joins the views behind that."""
    return build.view(node.operands[0], node.shape, node.detail) if node.op is Op.VIEW else node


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


def uses_iteration(node: Node, iteration: Turn) -> bool:
    if node.op is Op.LOOP:  # loops that follow each other may have the same iteration
        is_own = node.detail.iteration == iteration
        return not is_own and any(uses_iteration(x, iteration) for x in node.detail.body.nodes())
    if node.op not in (Op.VIEW, Op.LITERAL, Op.INDEX):
        return False
    listed = [node.detail] if node.op is Op.INDEX else node.detail
    return any(isinstance(x, Expr) and iteration.key in x.key for x in listed)


def at_iteration(body: Graph, iteration: Turn, value: Size) -> Graph:
    """The body with `value` in place of its iteration."""

    def fixed(x: Size) -> Size:
        return substitute(x, {iteration: value})

    def rule(node: Node) -> Node:
        if not uses_iteration(node, iteration):
            return node
        if node.op is Op.LOOP:
            inner = replace(
                node.detail, body=at_iteration(node.detail.body, iteration, value), gate=None
            )
            return replace(node, detail=inner)
        if node.op is Op.INDEX:
            return build.index(node.shape, fixed(node.detail))
        return replace(node, detail=tuple(map(fixed, node.detail)))

    return body.rewrite(rule)
