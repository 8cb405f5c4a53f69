"""Lowering While to the loop primitive, and If to one branch or to a selection."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from anygpu.ir import checks
from anygpu.ir.compose import where
from anygpu.ir.graph import Invalid
from anygpu.ir.symbolic.sizes import Size, Undecided, ceil_div, same, varies
from anygpu.ir.value import Value
from anygpu.tensorflow.api.cluster_ops import IF, WHILE
from anygpu.tensorflow.api.nodes import Operation
from anygpu.tensorflow.control.carriers import Carrier, Retry, carrier_of
from anygpu.tensorflow.lowerings import lower
from anygpu.tensorflow.lowerings.lists.tensor_list import TensorList
from anygpu.tensorflow.lowerings.registry import Generator, Variable, require
from anygpu.tensorflow.subgraphs.subgraph import nested

_MOST_UNROLLED = 1024  # iterations
_LONGEST_SIZE = 200  # characters
# For each comparison that can end a loop: which operand is the limit, and whether it is included.
LIMITS = {"Less": (1, 0), "LessEqual": (1, 1), "Greater": (0, 0), "GreaterEqual": (0, 1)}


def lower_any(
    operation: Operation, inputs: Sequence[Any], generator: Generator | None = None
) -> list[Any]:
    if operation.op == WHILE:
        return _while(operation, inputs)
    return (
        _if(operation, inputs) if operation.op == IF else lower.lower(operation, inputs, generator)
    )


def _run(operation: Operation, part: str, inputs: Sequence[Any]) -> list[Any]:
    def execute(inner: Operation, operands: list[Any]) -> list[Any]:
        try:
            return lower_any(inner, operands)
        except Invalid as error:
            raise Invalid(f"{inner.op}: {error}") from None

    return nested(operation, part).run(inputs, execute)


def _on_trial(
    operation: Operation, part: str, inputs: Sequence[Any]
) -> tuple[list[Any], dict[Variable, Value]]:
    """The results, and the new values of the variables, which are left as they were."""
    before = {x: x.value for x in inputs if isinstance(x, Variable)}
    try:
        results = _run(operation, part, inputs)
        return results, {x: x.value for x, old in before.items() if x.value is not old}
    finally:
        for variable, old in before.items():
            variable.value = old


def _if(operation: Operation, inputs: Sequence[Any]) -> list[Any]:
    condition = inputs[0]
    require(condition.rank == 0, f"a condition must be a scalar, not {condition}")
    if lower.is_known(condition.node):
        return _run(operation, "then" if lower.static(condition).item() else "otherwise", inputs)
    with checks.only_if(condition):
        then, set_then = _on_trial(operation, "then", inputs)
    with checks.only_if(~condition):
        otherwise, set_otherwise = _on_trial(operation, "otherwise", inputs)
    for variable in {**set_then, **set_otherwise}:
        old = variable.value
        if variable not in set_otherwise:
            variable.value = checks.updated_if(condition, set_then[variable], old)
        else:
            variable.value = _either(
                condition, set_then.get(variable, old), set_otherwise[variable]
            )
    return [_either(condition, a, b) for a, b in zip(then, otherwise, strict=True)]


def _either(condition: Value, a: Any, b: Any) -> Any:
    if a is b or a is None or b is None:  # only the branch that fills an Optional reads it later
        return b if a is None else a
    if isinstance(a, TensorList):
        require(a.length == b.length, "a list's length depends on data")
        a, b = a.shaped(b.shape), b.shaped(a.shape)
        return TensorList(
            a.length, a.dtype, None, where(condition, a.dense(a.length), b.dense(a.length))
        )
    require(a.shape == b.shape, f"a shape depends on data: it is that of {a} or of {b}")
    if lower.is_known(a.node) and lower.is_known(b.node):
        with contextlib.suppress(Undecided):  # a counter as a float has no value when compiling
            if str(lower.static(a).tolist()) == str(lower.static(b).tolist()):
                return a
    return where(condition, a, b)


def _margins(operation: Operation, inputs: Sequence[Any]) -> list[Size]:
    """For each comparison in the condition, a number that is positive while the loop goes on."""
    found: list[Size] = []

    def execute(inner: Operation, operands: list[Any]) -> list[Any]:
        if inner.op in LIMITS:
            require(all(x.rank == 0 for x in operands), "a loop's condition must be a scalar")
            (limit, included), sides = LIMITS[inner.op], [lower.static(x).item() for x in operands]
            found.append(sides[limit] - sides[1 - limit] + included)
        return [None] if inner.op in (*LIMITS, "LogicalAnd") else lower_any(inner, operands)

    nested(operation, "condition").run(inputs, execute)
    return found


def _goes_on(operation: Operation, inputs: Sequence[Any]) -> bool:
    return all(margin > 0 for margin in _margins(operation, inputs))


@dataclass(frozen=True)
class _TripCount:
    """What the first iteration suggests: each margin falls by the same amount every time."""

    margins: Sequence[Size]
    falls: Sequence[Size]

    def count(self) -> Size:
        pairs = zip(self.margins, self.falls, strict=True)
        ends = [ceil_div(margin, fall) for margin, fall in pairs if fall > 0]
        require(ends and not any(map(varies, ends)), "the loop has no fixed trip count")
        return min(ends)

    def prove(self, iteration: Size, margins: Sequence[Size]) -> None:
        """`margins` are the condition's own, before an iteration whose number is a symbol."""
        for actual, first, fall in zip(margins, self.margins, self.falls, strict=True):
            require(same(actual, first - fall * iteration), "the loop's condition is not affine")


def _while(operation: Operation, inputs: Sequence[Any]) -> list[Any]:
    count = len(operation.output_types)
    first, invariants = list(inputs[:count]), inputs[count:]
    if not _goes_on(operation, inputs):
        return first
    before = {x: x.value for x in invariants if isinstance(x, Variable)}
    with contextlib.suppress(Invalid, Undecided), checks.attempt():
        if (last := _counted(operation, first, invariants)) is not None:
            return last
    for variable, old in before.items():
        variable.value = old
    return _unrolled(operation, first, invariants)


def _counted(operation: Operation, first: list[Any], invariants: Sequence[Any]) -> list[Any] | None:
    """The results by way of the loop primitive. Raises if the trip count cannot be proved."""
    with checks.collecting():  # the loop states these again
        second, assigned = _on_trial(operation, "body", [*first, *invariants])
    margins, later = (_margins(operation, [*state, *invariants]) for state in (first, second))
    trips = _TripCount(margins, [a - b for a, b in zip(margins, later, strict=True)])
    if trips.count() <= 1:
        return None
    counters = operation.attributes["counters"]
    carriers = [
        carrier_of(a, b, k in counters) for k, (a, b) in enumerate(zip(first, second, strict=True))
    ]
    variables = list(assigned)
    while True:  # each retry has a plainer carrier, or one more variable
        with contextlib.suppress(Retry):
            last = _as_loop(operation, trips, carriers, variables, invariants)
            require(not _goes_on(operation, [*last, *invariants]), "the loop goes on")
            return last


def _unrolled(operation: Operation, state: list[Any], invariants: Sequence[Any]) -> list[Any]:
    """Iteration by iteration, so shapes may change. Each test of the condition is a guard."""
    for _ in range(_MOST_UNROLLED):
        state = list(map(_with_short_sizes, _run(operation, "body", [*state, *invariants])))
        if not _goes_on(operation, [*state, *invariants]):
            return state
    raise Invalid(
        f"it has over {_MOST_UNROLLED} iterations, and they differ in their shapes or in how they "
        "count, or an index leaves its list"
    )


def _with_short_sizes(x: Any) -> Any:
    """Specialises on the sizes whose expressions have grown from one iteration to the next."""
    if not isinstance(x, Value):
        return x
    return x.reshape([int(n) if len(str(n)) > _LONGEST_SIZE else n for n in x.shape])


def _as_loop(
    operation: Operation,
    trips: _TripCount,
    carriers: list[Carrier],
    variables: list[Variable],
    invariants: Sequence[Any],
) -> list[Any]:
    """Raises `Retry` after widening `carriers` or `variables`, if an iteration needs more."""
    trip_count = trips.count()
    before = [x.value for x in variables]
    first = {
        k: x
        for k, carrier in enumerate(carriers)
        if (x := carrier.first_state(trip_count)) is not None
    }
    emitting: list[int] = []

    def body(iteration: Size, state: list[Value]) -> tuple[list[Value], list[Value]]:
        own = dict(zip(first, state, strict=False))
        for variable, value in zip(variables, state[len(first) :], strict=True):
            variable.value = value
        given = [carrier.enter(iteration, own.get(k)) for k, carrier in enumerate(carriers)]
        results, assigned = _on_trial(operation, "body", [*given, *invariants])
        _widen(carriers, iteration, given, results)
        if added := [x for x in assigned if x not in variables]:
            variables.extend(added)
            raise Retry
        trips.prove(iteration, _margins(operation, [*given, *invariants]))
        kept = [
            carrier.leave(iteration, trip_count, x)
            for carrier, x in zip(carriers, results, strict=True)
        ]
        # To leave as one tensor, a list may have read another.
        _widen(carriers, iteration, given, results)
        emitted = {k: x for k, x in enumerate(kept) if x is not None and k not in first}
        emitting.extend(emitted)
        following = [x for k, x in enumerate(kept) if x is not None and k in first]
        return [*following, *(assigned.get(x, x.value) for x in variables)], list(emitted.values())

    try:
        last, stacks = checks.checked_loop(trip_count, [*first.values(), *before], body)
    finally:
        for variable, old in zip(variables, before, strict=False):
            variable.value = old
    for variable, value in zip(variables, last[len(first) :], strict=True):
        variable.value = value
    produced = dict([*zip(first, last, strict=False), *zip(emitting, stacks, strict=True)])
    return [carrier.finish(trip_count, produced.get(k)) for k, carrier in enumerate(carriers)]


def _widen(carriers: list[Carrier], iteration: Size, given: list[Any], results: list[Any]) -> None:
    better = [
        x.corrected(iteration, a, b) for x, a, b in zip(carriers, given, results, strict=True)
    ]
    if better != carriers:
        carriers[:] = better
        raise Retry
