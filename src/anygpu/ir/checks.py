"""Checks on data, and the error record that they set.

A program states each check with `check`. Its first failure, in the order of stating, goes to the
device's error record. The record is sticky: it keeps its first failure until the host clears it,
and meanwhile no program changes a variable. A check is made of reductions and selections, so it
is fused, hoisted and scheduled like any other arithmetic.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Protocol

from anygpu.ir import build, origins
from anygpu.ir.compose import full, iota, parameter, where
from anygpu.ir.dtypes import BOOL, INT64, Array
from anygpu.ir.graph import Graph, Node, Op, in_order
from anygpu.ir.loops import Iterate, loop
from anygpu.ir.symbolic.sizes import Size, least
from anygpu.ir.value import Value

SITE_BITS = 20  # the shim has both of these too
MOST_DETAILS = 256


class Run(Protocol):
    """What differs between the runs of one program."""

    def size(self, size: Size) -> int: ...

    def text(self, name: str) -> str:
        """A constant that only messages use."""


Explanation = Callable[[Array, Run], Exception]  # from a failure's details


@dataclass(frozen=True)
class Site:
    """One check in a program."""

    origin: int | None
    explain: Explanation


@dataclass(frozen=True)
class Failure:
    site: Value  # int64; counts from 1, and is 0 if nothing has failed
    details: Value  # int64[n]; whatever the site needs for its message

    def or_else(self, later: Failure) -> Failure:
        width = max(int(self.details.size), int(later.details.size))
        failed = self.site.not_equal(0)
        details = (_stretched(x.details, width) for x in (self, later))
        return Failure(where(failed, self.site, later.site), where(failed, *details))


def _stretched(details: Value, width: int) -> Value:
    return details.view([width], lambda i: [least(i, details.size - 1)])


@dataclass
class Checks:
    """Those of a program, or of one of its branches or loop bodies."""

    sites: list[Site]  # of the whole program
    failure: Failure | None = None
    stated: set[object] = field(default_factory=set)

    def add(self, failure: Failure) -> None:
        self.failure = failure if self.failure is None else self.failure.or_else(failure)


_current = contextvars.ContextVar[Checks]("checks")


@contextmanager
def collecting() -> Iterator[Checks]:
    """Gathers the checks that are stated meanwhile. They do not reach an outer collection."""
    outer = _current.get(None)
    own = Checks(outer.sites, None, set(outer.stated)) if outer else Checks([])
    token = _current.set(own)
    try:
        yield own
    finally:
        _current.reset(token)


def check(failed: Value, details: Value, explain: Explanation) -> None:
    """`failed` is a scalar."""
    checks = _current.get()
    checks.sites.append(Site(origins.current.get(), explain))
    checks.add(Failure(where(failed, full([], len(checks.sites), INT64), 0), details))


def forget() -> None:
    """Drops the checks so far, which another program has made on the same inputs."""
    _current.get().failure = None


def is_new(condition: object, *stronger: object) -> bool:
    """Notes a condition, and says whether no check before this point has covered it."""
    stated = _current.get().stated
    is_covered = not stated.isdisjoint([condition, *stronger])
    stated.add(condition)
    return not is_covered


def first_true(flags: Value) -> tuple[Value, Value]:
    """Whether any flag is set, and the first one's position in the flattened tensor."""
    count = flags.size
    places = iota([count], 0, build.position_type(count))
    first = where(flags.reshape([count]), places, count).min()
    return first < count, first


@contextmanager
def attempt() -> Iterator[None]:
    """The checks that are stated meanwhile are dropped if there is an exception."""
    with collecting() as own:
        yield
    if own.failure:
        _current.get().add(own.failure)


@contextmanager
def only_if(condition: Value) -> Iterator[None]:
    """For a branch that is computed either way, and whose checks count only if it is taken."""
    with collecting() as branch:
        yield
    if failure := branch.failure:
        _current.get().add(Failure(where(condition, failure.site, 0), failure.details))


def checked_loop(
    count: Size, state: Sequence[Value], body: Iterate
) -> tuple[list[Value], list[Value]]:
    """`loop`, with the checks of its body. Each iteration emits its failure: as state, that would
    tie the rows of a recurrence together."""
    has_checks = False

    def emitting(iteration: Size, current: list[Value]) -> tuple[Sequence[Value], list[Value]]:
        nonlocal has_checks
        with collecting() as own:
            following, emitted = body(iteration, current)
        has_checks = own.failure is not None
        failure = [own.failure.site, own.failure.details] if own.failure else []
        return following, [*emitted, *failure]

    last, stacks = loop(count, state, emitting)
    if not has_checks:
        return last, stacks
    *stacks, sites, details = stacks
    if count > 0:
        first = first_true(sites.not_equal(0))[1]
        _current.get().add(Failure(sites.take(first, 0), details.take(first, 0)))
    return last, stacks


def with_record(graph: Graph, failure: Failure | None) -> Graph:
    """Adds the parts of the record that the graph needs as its last parameters, in this order:

    - `is_clean`, if it has updates or checks;
    - `status` and `details`, if it has checks. The status counts the runs whose checks have passed.
      A failure turns it into -(count << SITE_BITS | site), which names the run and the check.
    """
    if failure is None and not graph.changes:
        return graph
    was_clean = is_clean = parameter("is_clean", (), BOOL)
    record = {was_clean: was_clean}
    if failure is not None:
        status = parameter("status", (), INT64)
        details = parameter("details", failure.details.shape, INT64)
        passes = failure.site.equal(0)
        following = where(passes, status + 1, -((status << SITE_BITS) | failure.site))
        is_clean = was_clean & passes
        record = {
            was_clean: is_clean,
            status: where(was_clean, following, status),
            details: where(was_clean, failure.details, details),
        }
    gated = _gated(graph, is_clean)
    updates = {k: x.node for k, x in enumerate(record.values(), len(graph.parameters))}
    parameters = (*graph.parameters, *(x.node for x in record))
    return Graph(parameters, gated.outputs, {**gated.updates, **updates})


def _gated(graph: Graph, is_clean: Value) -> Graph:
    """Each update takes place only if the record is clean.

    Choosing between the old and the new value would copy a table of which a scatter writes a few
    rows. So a scatter gets indices that name no row instead, unless a check needs its result. If it
    starts from another table, such as the decayed old one, the choice is made there.
    """
    checked = set(in_order([is_clean.node]))
    scatters: set[Node] = set()
    replaced: dict[Node, Node] = {}  # the old value, for each scatter that starts from another
    updates = dict(graph.updates)
    for position, new in graph.changes.items():
        old, (table, chain) = graph.parameters[position], _scatters_into(new)
        if chain and checked.isdisjoint(chain) and scatters.isdisjoint(chain):
            scatters.update(chain)
            if table is not old:
                replaced[chain[-1]] = old
        else:
            updates[position] = where(is_clean, Value(new), Value(old)).node
    gated = Graph(graph.parameters, graph.outputs, updates)
    if not scatters:
        return gated
    rebuilt: dict[Node, Node] = {}
    for node in gated.nodes():
        operands = [rebuilt[x] for x in node.operands]
        if node in scatters:
            operands[1] = where(is_clean, Value(operands[1]), -1).node
        if node in replaced:
            before = Value(replaced[node]).reshape(node.shape)
            operands[0] = where(is_clean, Value(operands[0]), before).node
        is_same = tuple(operands) == node.operands
        rebuilt[node] = node if is_same else replace(node, operands=tuple(operands))
    outputs = tuple(rebuilt[x] for x in gated.outputs)
    return Graph(graph.parameters, outputs, {k: rebuilt[x] for k, x in updates.items()})


def updated_if(condition: Value, new: Value, old: Value) -> Value:
    """A variable's value. As in `_gated`, a scatter's table is not copied."""
    first, chain = _scatters_into(new.node)
    if first is not old.node or not chain:
        return where(condition, new, old)
    result = old
    for node in reversed(chain):
        table, indices = result.reshape(node.shape), where(condition, Value(node.operands[1]), -1)
        result = Value(replace(node, operands=(table.node, indices.node, node.operands[2])))
    return result.reshape(new.shape)


def _scatters_into(new: Node) -> tuple[Node, list[Node]]:
    """A table, and the scatters that make the new value from it, the last one first."""
    chain = []
    while new.op in (Op.RESHAPE, Op.SCATTER):
        chain += [new] * (new.op is Op.SCATTER)
        new = new.operands[0]
    return new, chain
