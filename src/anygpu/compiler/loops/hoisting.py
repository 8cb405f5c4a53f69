"""Move out of each loop what the next iteration does not wait for.

Products of the inputs go before it, and products of what it emits or accumulates go after it.
There each is one large product over all iterations. Only a CPU keeps them in a small cell.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from anygpu.compiler.loops.accumulators import factors
from anygpu.compiler.loops.masks import find_mask
from anygpu.compiler.loops.rows import independent_rows, keeps_rows_apart
from anygpu.ir import build, compose
from anygpu.ir.dtypes import FLOATS, computed_in
from anygpu.ir.graph import (
    ApplyNode,
    Graph,
    Node,
    Op,
    ReduceNode,
    function_of,
    in_order,
    is_widening,
)
from anygpu.ir.loops import OpenLoop, dependents, uses_iteration
from anygpu.ir.stacking import Stacker
from anygpu.ir.symbolic.sizes import hint, same
from anygpu.ir.value import Value
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.cpu.recurrence import keeps

_HEAVY = (Op.CONTRACT, Op.REDUCE)
_VIEWS = (Op.VIEW, Op.RESHAPE)
_ROWS_FOR_A_CORE = 4  # with fewer, a product in the loop is slower than one over all iterations


@dataclass(frozen=True)
class Hoisted:
    results: list[Node]  # the last state, then the stacks of what the loop emits
    stacks: list[Node]  # values of all iterations that are read before, in or after what is left


def _bare(node: Node) -> Node:
    return node.operands[0] if node.op is Op.RESHAPE else node


def hoist(loop: OpenLoop, profile: Profile) -> Hoisted:
    """Whatever memory it takes; `blocks` keeps to a budget."""
    added = {k: terms for k in range(len(loop.state)) if (terms := _added_to(loop, k))}
    twins = _twins(loop)
    kept = [k for k in range(len(loop.state)) if k not in added and k not in twins]
    core = replace(
        loop,
        first=[loop.first[k] for k in kept],
        state=[loop.state[k] for k in kept],
        following=[loop.following[k] for k in kept],
    )
    every_term = [term for terms in added.values() for term in terms]
    staying = set() if profile.is_gpu else _staying(loop, core, every_term, profile)
    stays = staying.__contains__
    summands = {x: _summand(x) for x in _leaves(loop, every_term) if x in staying}
    own = {x: build.parameter("sum", y.shape, y.dtype) for x, y in summands.items()}
    core = replace(
        core,
        first=[*core.first, *(build.constant(0, x.dtype, x.shape) for x in own.values())],
        state=[*core.state, *own.values()],
        following=[*core.following, *(build.apply("add", [own[x], summands[x]]) for x in own)],
    )
    inside, wanted = loop.inside(), list(loop.emitted)

    def want(node: Node) -> Node:
        wanted.append(node)
        return build.parameter("stack", (loop.trip_count, *node.shape), node.dtype)

    list(map(_Totals(loop, every_term, want, own).of, every_term))  # to see which stacks they need
    frontier = _frontier(replace(core, emitted=wanted), stays)
    remaining, early = _with_early_stacks(replace(core, emitted=frontier), stays)
    results = remaining.close()
    last = dict(zip(kept, results, strict=False))
    stacks = dict(zip(frontier, results[len(core.state) :], strict=True))
    sums = dict(zip(own, results[len(kept) :], strict=False))
    stacker = Stacker(loop.trip_count, loop.iteration, inside, stacks)
    totals = _Totals(loop, every_term, stacker.stack, sums)
    for k, terms in added.items():
        first = Value(loop.first[k])
        last[k] = sum(map(totals.of, terms), first.widened()).cast(first.dtype).node
    last.update({k: build.reshape(last[twin], loop.state[k].shape) for k, twin in twins.items()})
    outputs = [*(last[k] for k in range(len(loop.state))), *map(stacker.stack, loop.emitted)]
    return Hoisted(
        outputs, [*early, *stacks.values(), *map(stacker.stack, wanted[len(loop.emitted) :])]
    )


def _staying(loop: OpenLoop, core: OpenLoop, terms: Sequence[Node], profile: Profile) -> set[Node]:
    """The products and sums that a CPU computes in a cell, as far as a core keeps their weights.

    There they are as fast, their operands never leave the cache, and masked iterations skip them.
    """
    rows, inside, leaves = independent_rows(core), loop.inside(), _leaves(loop, terms)
    products = [x for x in loop.nodes() if x.op is Op.CONTRACT and x in inside and x not in leaves]
    recurrent = dependents(in_order(core.following), core.state)
    fills_cores = hint(rows) >= _ROWS_FOR_A_CORE * profile.compute_units
    is_cell = not recurrent.isdisjoint(products)
    if not (is_cell and fills_cores) and not find_mask(core, rows, {}):
        return set()

    def is_by_rows(*nodes: Node) -> bool:
        fixed = (isinstance(x.shape[-1], int) and same(x.size, rows * x.shape[-1]) for x in nodes)
        emitting = replace(core, emitted=nodes)
        return all(fixed) and keeps_rows_apart(emitting, rows, core.state)

    weights = {
        x: x.operands[1]
        for x in products
        if x in recurrent or (x.operands[1] not in inside and is_by_rows(x))
    }

    def can_be_summed(x: Node) -> bool:
        if isinstance(x, ReduceNode):
            return x.function == "add" and is_by_rows(x.operands[0])
        return x.op is Op.CONTRACT and same(x.shape[0], 1) and is_by_rows(*factors(x))

    if fills_cores:
        weights |= {x: x for x in loop.bound().intersection(leaves) if can_be_summed(x)}

    def fit(nodes: Collection[Node]) -> bool:
        return keeps(sum(hint(weights[x].size) * x.dtype.itemsize for x in nodes), profile)

    return next(filter(fit, ({*weights}, weights.keys() - leaves)), set())


def _summand(leaf: Node) -> Node:
    """A sum over the rows is taken once, at the end."""
    return leaf.operands[0] if leaf.op is Op.REDUCE else leaf


def _leaves(loop: OpenLoop, terms: Sequence[Node]) -> list[Node]:
    """The nodes of the body that the terms are linear in."""
    inside = loop.inside()

    def is_leaf(node: Node) -> bool:
        return node not in inside or not _is_linear(node, inside, loop)

    return [x for x in in_order(terms, is_leaf) if x in inside and is_leaf(x)]


def _twins(loop: OpenLoop) -> dict[int, int]:
    """State that no iteration reads, and that ends equal to other state."""
    read = set(loop.nodes())
    owners = {_bare(x): k for k, x in enumerate(loop.following) if loop.state[k] in read}
    unread = (k for k, x in enumerate(loop.state) if x not in read)
    return {k: owners[x] for k in unread if (x := _bare(loop.following[k])) in owners}


def _added_to(loop: OpenLoop, k: int) -> list[Node]:
    """The terms, if this state only sums up products or reductions that do not depend on it."""
    own, terms, pending = loop.state[k], [], [loop.following[k]]
    if own.dtype not in FLOATS:
        return []
    while pending:
        node = pending.pop()
        if (function_of(node) == "add" or _only_rounds(node)) and own in in_order([node]):
            pending += node.operands
        else:
            terms.append(node)
    if own not in terms:
        return []
    terms.remove(own)
    if own in in_order([*terms, *loop.following[:k], *loop.following[k + 1 :], *loop.emitted]):
        return []
    return terms if any(x.op in _HEAVY for x in _leaves(loop, terms)) else []


def _only_rounds(node: Node) -> bool:
    """Whether this converts to or from a 16-bit float. A hoisted sum leaves that rounding out."""
    return node.op is Op.CAST and computed_in(node.dtype) == computed_in(node.operands[0].dtype)


def _is_linear(node: Node, inside: set[Node], loop: OpenLoop) -> bool:
    """Whether the sum of a node over the iterations is the node of its operands' sums."""
    if isinstance(node, ApplyNode):
        fixed = [x not in inside for x in node.operands]
        scales = node.function == "multiply" and any(fixed)
        chooses = node.function == "select" and fixed[0]
        return scales or chooses or node.function in ("add", "subtract", "negate")
    is_fixed_view = node.op is Op.VIEW and not uses_iteration(node, loop.iteration)
    return node.op in (Op.RESHAPE, Op.CONCAT) or is_fixed_view or _only_rounds(node)


class _Totals:
    """Sums of the body's nodes over the iterations. `stack` gives a node for all iterations, and
    `sums` has the totals of the summands that stay in the loop."""

    def __init__(
        self,
        loop: OpenLoop,
        terms: Sequence[Node],
        stack: Callable[[Node], Node],
        sums: Mapping[Node, Node],
    ) -> None:
        self._loop, self._stack, self._sums, self._inside = loop, stack, sums, loop.inside()
        # Products with one right operand are joined, as for an input's and a state's weights.
        self._sharing: dict[Node, list[Node]] = {}
        for node in _leaves(loop, terms):
            if node.op is Op.CONTRACT and node not in sums:
                self._sharing.setdefault(node.operands[1], []).append(node)
        self._joined: dict[Node, Value] = {}

    def of(self, node: Node) -> Value:
        """In float32, for a 16-bit float."""
        if node not in self._inside:
            return Value(node).widened() * self._loop.trip_count
        if _only_rounds(node):
            return self.of(node.operands[0])
        if node in self._sums:
            total = Value(self._sums[node])
            return total.sum(node.axes) if isinstance(node, ReduceNode) else total
        if _is_linear(node, self._inside, self._loop):
            summed = [x in self._inside or function_of(node) != "multiply" for x in node.operands]
            summed[0] &= function_of(node) != "select"
            pairs = zip(node.operands, summed, strict=True)
            operands = tuple(self.of(x).node if is_sum else x for x, is_sum in pairs)
            return Value(replace(node, operands=operands, dtype=computed_in(node.dtype)))
        if node.op is Op.CONTRACT:
            sharing = self._sharing[node.operands[1]]
            start = sum(x.shape[1] for x in sharing[: sharing.index(node)])
            return compose.narrow(self._product(node.operands[1]), 1, start, node.shape[1])
        if isinstance(node, ReduceNode) and node.function == "add":
            return Value(self._stack(node.operands[0])).sum([0, *(k + 1 for k in node.axes)])
        return Value(self._stack(node)).widened().sum(0)

    def _product(self, b: Node) -> Value:
        """The iterations join k."""
        if b not in self._joined:
            (batch, k, n), trip_count = b.shape, self._loop.trip_count
            factors = [x.operands[0] for x in self._sharing[b]]
            if all(map(is_widening, factors)) and len({x.operands[0].dtype for x in factors}) == 1:
                factors = [x.operands[0] for x in factors]  # joined as they are, for matrix units
            stacks = (Value(self._stack(x)) for x in factors)
            lefts = [
                x.transpose([1, 0, 3, 2]).reshape([batch, trip_count * k, x.shape[2]])
                for x in stacks
            ]
            left = compose.concat(lefts, 2).transpose([0, 2, 1]).widened()
            right = (
                Value(self._stack(b)).transpose([1, 0, 2, 3]).reshape([batch, trip_count * k, n])
            )
            is_masked = find_mask(self._loop, k, {}) is not None
            self._joined[b] = Value(build.contract(left.node, right.node, is_masked))
        return self._joined[b]


def _frontier(loop: OpenLoop, stays: Callable[[Node], bool]) -> list[Node]:
    """What the loop must emit, so that the rest of what it emitted can be computed after it."""
    inside, bound, recurrent = loop.inside(), loop.bound(), set(in_order(loop.following))
    late: set[Node] = set()
    for node in loop.nodes():
        is_free = node in inside and node not in recurrent and Stacker.takes(node)
        is_heavy = node.op in _HEAVY or not late.isdisjoint(node.operands)
        if is_free and is_heavy and not stays(node):
            late.add(node)

    def is_emitted(node: Node) -> bool:
        is_free = node.op in _VIEWS or is_widening(node)
        return node in bound and node not in late and not is_free

    return list(
        filter(is_emitted, in_order(loop.emitted, lambda x: is_emitted(x) or x not in bound))
    )


def _with_early_stacks(
    loop: OpenLoop, stays: Callable[[Node], bool]
) -> tuple[OpenLoop, list[Node]]:
    """The loop that reads from stacks what it need not wait for, and those stacks."""
    inside, bound = loop.inside(), loop.bound()
    stacker = Stacker(loop.trip_count, loop.iteration, inside, {})
    least_state = min((hint(x.size) for x in loop.state), default=0)

    def is_early(node: Node) -> bool:
        """Arithmetic on less than a whole state would be repeated for each row."""
        is_small = node.op is Op.APPLY and hint(node.size) < least_state
        source = node.operands[0] if _only_rounds(node) and not is_widening(node) else node
        return (
            node in inside
            and node not in bound
            and (is_small or source.op in _HEAVY)
            and not stays(source)
        )

    roots: Sequence[Node] = (*loop.following, *loop.emitted)
    early = filter(is_early, in_order(roots, lambda x: is_early(x) or x not in inside))
    stacks = {x: stacker.stack(x) for x in early}
    items = {x: compose.item(Value(stacks[x]), loop.iteration.expr()).node for x in stacks}
    outputs, count = Graph((), tuple(roots)).replacing(items).outputs, len(loop.state)
    return replace(loop, following=outputs[:count], emitted=outputs[count:]), list(stacks.values())
