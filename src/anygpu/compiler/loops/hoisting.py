"""Move out of each loop what the next iteration does not wait for.

Products of the inputs go before it, and products of what it emits or accumulates go after it.
There each is one large product over all iterations.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from anygpu.compiler.loops.masks import find_mask
from anygpu.compiler.loops.rows import independent_rows
from anygpu.ir import build, compose
from anygpu.ir.dtypes import FLOATS
from anygpu.ir.graph import ApplyNode, Graph, Node, Op, ReduceNode, function_of, in_order
from anygpu.ir.loops import OpenLoop, uses_iteration
from anygpu.ir.stacking import Stacker
from anygpu.ir.symbolic.sizes import hint
from anygpu.ir.value import Value
from anygpu.kernels.profile import Profile

_HEAVY = (Op.CONTRACT, Op.REDUCE)
_VIEWS = (Op.VIEW, Op.RESHAPE)
_CPU_WEIGHTS = 1 << 17  # elements that stay in a core's second-level cache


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
    # On a CPU a product is as fast in the loop as outside, and there it skips masked iterations.
    skips = not profile.is_gpu and find_mask(core, independent_rows(core), {}) is not None

    def stays(node: Node) -> bool:
        return skips and node.op is Op.CONTRACT and hint(node.operands[1].size) <= _CPU_WEIGHTS

    inside, wanted = loop.inside(), list(loop.emitted)

    def want(node: Node) -> Node:
        wanted.append(node)
        return build.parameter("stack", (loop.trip_count, *node.shape), node.dtype)

    every_term = [term for terms in added.values() for term in terms]
    list(map(_Totals(loop, every_term, want).of, every_term))  # to see which stacks they need
    frontier = _frontier(replace(core, emitted=wanted), stays)
    remaining, early = _with_early_stacks(replace(core, emitted=frontier), stays)
    results = remaining.close()
    last = dict(zip(kept, results, strict=False))
    stacks = dict(zip(frontier, results[len(kept) :], strict=True))
    stacker = Stacker(loop.trip_count, loop.iteration, inside, stacks)
    totals = _Totals(loop, every_term, stacker.stack)
    for k, terms in added.items():
        last[k] = sum(map(totals.of, terms), Value(loop.first[k])).node
    last.update({k: build.reshape(last[twin], loop.state[k].shape) for k, twin in twins.items()})
    outputs = [*(last[k] for k in range(len(loop.state))), *map(stacker.stack, loop.emitted)]
    return Hoisted(
        outputs, [*early, *stacks.values(), *map(stacker.stack, wanted[len(loop.emitted) :])]
    )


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
        if function_of(node) == "add" and own in in_order([node]):
            pending += node.operands
        else:
            terms.append(node)
    if own not in terms:
        return []
    terms.remove(own)
    if own in in_order([*terms, *loop.following[:k], *loop.following[k + 1 :], *loop.emitted]):
        return []
    inside = loop.inside()
    linear = in_order(terms, lambda x: x not in inside or not _is_linear(x, inside, loop))
    return terms if any(x.op in _HEAVY and x in inside for x in linear) else []


def _is_linear(node: Node, inside: set[Node], loop: OpenLoop) -> bool:
    """Whether the sum of a node over the iterations is the node of its operands' sums."""
    if isinstance(node, ApplyNode):
        fixed = [x not in inside for x in node.operands]
        scales = node.function == "multiply" and any(fixed)
        chooses = node.function == "select" and fixed[0]
        return scales or chooses or node.function in ("add", "subtract", "negate")
    return node.op in (Op.RESHAPE, Op.CONCAT) or (
        node.op is Op.VIEW and not uses_iteration(node, loop.iteration)
    )


class _Totals:
    """Sums of the body's nodes over the iterations. `stack` gives a node for all iterations."""

    def __init__(
        self, loop: OpenLoop, terms: Sequence[Node], stack: Callable[[Node], Node]
    ) -> None:
        self._loop, self._stack, self._inside = loop, stack, loop.inside()
        # Products with one right operand are joined, as for an input's and a state's weights.
        self._sharing: dict[Node, list[Node]] = {}
        for node in in_order(terms, lambda x: not self._passes_through(x)):
            if node.op is Op.CONTRACT and node in self._inside:
                self._sharing.setdefault(node.operands[1], []).append(node)
        self._joined: dict[Node, Value] = {}

    def _passes_through(self, node: Node) -> bool:
        return node in self._inside and _is_linear(node, self._inside, self._loop)

    def of(self, node: Node) -> Value:
        if node not in self._inside:
            return Value(node) * self._loop.trip_count
        if self._passes_through(node):
            summed = [x in self._inside or function_of(node) != "multiply" for x in node.operands]
            summed[0] &= function_of(node) != "select"
            pairs = zip(node.operands, summed, strict=True)
            operands = tuple(self.of(x).node if is_sum else x for x, is_sum in pairs)
            return Value(replace(node, operands=operands))
        if node.op is Op.CONTRACT:
            sharing = self._sharing[node.operands[1]]
            start = sum(x.shape[1] for x in sharing[: sharing.index(node)])
            return compose.narrow(self._product(node.operands[1]), 1, start, node.shape[1])
        if isinstance(node, ReduceNode) and node.function == "add":
            return Value(self._stack(node.operands[0])).sum([0, *(k + 1 for k in node.axes)])
        return Value(self._stack(node)).sum(0)

    def _product(self, b: Node) -> Value:
        """The iterations join k."""
        if b not in self._joined:
            (batch, k, n), trip_count = b.shape, self._loop.trip_count
            stacks = (Value(self._stack(x.operands[0])) for x in self._sharing[b])
            lefts = [
                x.transpose([1, 0, 3, 2]).reshape([batch, trip_count * k, x.shape[2]])
                for x in stacks
            ]
            left = compose.concat(lefts, 2).transpose([0, 2, 1])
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
        return node in bound and node not in late and node.op not in _VIEWS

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
        return (
            node in inside
            and node not in bound
            and (is_small or node.op in _HEAVY)
            and not stays(node)
        )

    roots: Sequence[Node] = (*loop.following, *loop.emitted)
    early = filter(is_early, in_order(roots, lambda x: is_early(x) or x not in inside))
    stacks = {x: stacker.stack(x) for x in early}
    items = {x: compose.item(Value(stacks[x]), loop.iteration.expr()).node for x in stacks}
    outputs, count = Graph((), tuple(roots)).replacing(items).outputs, len(loop.state)
    return replace(loop, following=outputs[:count], emitted=outputs[count:]), list(stacks.values())
