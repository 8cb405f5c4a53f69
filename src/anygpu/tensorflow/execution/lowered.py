"""Lowering a whole subgraph to the IR, for one choice of types and of sizes that are symbols."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anygpu.ir import build, checks, compose, dtypes, origins
from anygpu.ir.graph import Graph, Invalid, Node, Op
from anygpu.ir.library.complex import as_held
from anygpu.ir.loops import has_loops, weights_of
from anygpu.ir.symbolic.sizes import Scope, Shape, Size, Undecided
from anygpu.ir.value import Value
from anygpu.messages import progress
from anygpu.runtime.execution.binding import Slot
from anygpu.runtime.native import lib
from anygpu.tensorflow.api.nodes import COMPLEX_TYPES, HELD_TYPES, Operation
from anygpu.tensorflow.control.lowering import lower_any
from anygpu.tensorflow.execution import symbols
from anygpu.tensorflow.execution.arguments import Argument
from anygpu.tensorflow.execution.plans import RECORD_SLOTS
from anygpu.tensorflow.lowerings import data_sizes, lower
from anygpu.tensorflow.lowerings.registry import Generator, Variable
from anygpu.tensorflow.subgraphs.constants import SIZE_ATTRIBUTES, Constant
from anygpu.tensorflow.subgraphs.subgraph import Subgraph

_MOST_GROWTH = 2  # of a steady size; beyond this guard, its schedules would not suit it


class Refusal(Exception):
    """These arguments need the fallback, because of this op and for this reason."""

    def __init__(self, op: str, reason: str) -> None:
        super().__init__(reason)
        self.op, self.reason = op, reason


@dataclass(frozen=True)
class Request:
    subgraph: Subgraph
    arguments: tuple[Argument, ...]
    constants: Mapping[str, Constant]
    integers: tuple[int, ...]  # every size and keyed integer, of the arguments and the constants
    varying: frozenset[int]  # the positions of those that are to be symbols
    has_float64: bool
    steady: frozenset[int] = frozenset()  # those of them that will mostly be as they are now
    favoured: tuple[int, ...] = ()  # for a single op, the values of the symbols in hot calls


@dataclass(frozen=True)
class Result:
    shape: Shape
    dtype: dtypes.DType


@dataclass(frozen=True)
class Interface:
    """What a plan needs besides the launches. It is data only, so the cache can keep it."""

    pattern: tuple[int | str, ...]  # each integer's fixed value, or its symbol's name
    results: tuple[Result, ...]
    known: tuple[tuple[int, Shape], ...]  # the results that are shape arithmetic, with elements
    skipped: Shape  # by generator
    weights: tuple[int, ...]  # the arguments that loops multiply by
    record_use: int
    is_general: bool


@dataclass(frozen=True)
class Lowered:
    graph: Graph
    scope: Scope
    slots: Mapping[Node, Slot]
    outputs: Sequence[Slot]
    sites: Sequence[checks.Site]
    interface: Interface


def lower_request(request: Request) -> Lowered:
    """A single op's sizes are equal only where its lowering demands that: a length may match a
    width by chance. Loops and clusters need equal sizes for proofs, so theirs share a symbol."""
    if not request.subgraph.is_cluster:
        with contextlib.suppress(Refusal, Undecided):
            lowered = _lower_tied(request, {k: k for k in request.varying}, is_general=True)
            if not has_loops(lowered.graph):
                return lowered
            if request.subgraph.operations[0].op in data_sizes.OPS_IN_ROUNDS:  # of fixed width
                return _lower_tied(request, {k: k for k in request.varying}, is_general=False)
    labels = {k: (request.integers[k], k in request.steady) for k in request.varying}
    return _lower_tied(request, labels, is_general=False)


def _lower_tied(request: Request, labels: symbols.Labels, is_general: bool) -> Lowered:
    lowered, sizes = _lower(request, labels, is_general)
    fewer = symbols.tied(sizes, lowered.scope)
    return lowered if fewer is None else _lower(request, fewer, is_general)[0]


def _scope(request: Request, labels: symbols.Labels, is_general: bool) -> tuple[Scope, list[Size]]:
    scope = Scope(sizes_change=request.subgraph.is_cluster)
    sizes = symbols.sizes_for(request.integers, labels, scope)
    scope.is_general = is_general
    scope.favoured = {x.key: n for x, n in zip(scope.symbols, request.favoured, strict=False)}
    unsteady = {str(sizes[k]) for k in labels if k not in request.steady}
    for symbol in scope.symbols:
        if symbol.key not in unsteady and symbol.expr() <= _MOST_GROWTH * symbol.example:
            scope.steady.add(symbol.key)
    return scope, sizes


def _lower(
    request: Request, labels: symbols.Labels, is_general: bool
) -> tuple[Lowered, list[Size]]:
    subgraph, arguments = request.subgraph, request.arguments
    scope, sizes = _scope(request, labels, is_general)
    remaining = iter(sizes)
    inputs, slots = _inputs(arguments, remaining)
    given = {name: constant.value(remaining) for name, constant in request.constants.items()}
    drawing = subgraph.drawing
    states = compose.parameter("generators", (len(drawing), 3), dtypes.UINT64)
    generators = {x.name: Generator(compose.item(states, k)) for k, x in enumerate(drawing)}
    if generators:
        slots[states.node] = Slot(len(arguments), on_host=True)
    before = {x: x.value.node for x in inputs if isinstance(x, Variable)}
    with checks.collecting() as stated:
        results = _results(subgraph, inputs, given, generators)
    on_host = subgraph.host_results
    known = {
        k: tuple(lower.static(x).ravel().tolist())
        for k, x in enumerate(results[:on_host])
        if lower.is_known(x.node)
    }
    computed = [k for k in range(len(results)) if k not in known]
    position = {node: k for k, node in enumerate(slots)}
    updates = {position[old]: x.value.node for x, old in before.items()}
    graph = Graph(tuple(slots), tuple(results[k].node for k in computed), updates)
    record_use = _record_use(subgraph, graph, stated.failure)
    graph = checks.with_record(graph, stated.failure)
    slots.update(zip(graph.parameters[len(slots) :], RECORD_SLOTS, strict=False))
    if not request.has_float64 and any(x.dtype == dtypes.FLOAT64 for x in graph.nodes()):
        raise Refusal(subgraph.operations[0].op, "the device has no float64")
    paired = subgraph.paired_results()
    interface = Interface(
        tuple(x if isinstance(x, int) else str(x) for x in sizes),
        tuple(_result(x, k in paired) for k, x in enumerate(results)),
        tuple(known.items()),
        tuple(x.skipped for x in generators.values()),
        tuple(sorted(slots[x].number for x in weights_of(graph) if x in slots)),
        record_use,
        is_general and bool(scope.symbols),
    )
    outputs = [Slot(len(arguments) + 1 + k, k < on_host) for k in computed]
    return Lowered(graph, scope, slots, outputs, stated.sites, interface), sizes


def _result(x: Value, is_paired: bool) -> Result:
    return Result(x.shape[:-1], dtypes.COMPLEX128) if is_paired else Result(x.shape, x.dtype)


def _results(
    subgraph: Subgraph,
    inputs: Sequence[Any],
    given: Mapping[str, Value],
    generators: Mapping[str, Generator],
) -> list[Any]:
    positions = {x.name: k for k, x in enumerate(subgraph.operations)}

    def execute(operation: Operation, operands: list[Any]) -> list[Any]:
        advance(1)
        if operation.op == "Const" and subgraph.is_cluster:
            return [given.get(operation.name, operation.name)]  # a text goes by its name
        if operation.name in given:
            operation, stated = Operation(operation.node), lower.static(given[operation.name])
            operation.attributes[SIZE_ATTRIBUTES[operation.op]] = stated.tolist()
        try:
            origin, generator = positions[operation.name], generators.get(operation.name)
            return origins.call(origin, lower_any, operation, operands, generator)
        except Invalid as error:
            raise Refusal(operation.op.removeprefix("_Anygpu"), str(error)) from None

    with progress("reading ops", len(positions)) as advance:
        return subgraph.run(inputs, execute)


def _record_use(subgraph: Subgraph, graph: Graph, failure: checks.Failure | None) -> int:
    if failure is None:
        return int(lib.AG_READS_RECORD if graph.changes else lib.AG_NO_RECORD)
    # No later read may come for a program that does nothing but check.
    only_checks = not graph.changes and all(x.op is Op.PARAMETER for x in graph.outputs)
    return int(lib.AG_CHECKS_AND_WAITS if only_checks or subgraph.waits else lib.AG_CHECKS)


def _inputs(
    arguments: Sequence[Argument], sizes: Iterator[Size]
) -> tuple[list[Value | Variable], dict[Node, Slot]]:
    """What the lowerings see of each argument, and the graph's parameters with their slots."""
    inputs: list[Value | Variable] = []
    slots = {}
    for number, argument in enumerate(arguments):
        dtype = HELD_TYPES[argument.tf_type]
        if argument.kind == lib.AG_KEYED:
            values = argument.host_values().astype(object)
            if dtype in dtypes.INTEGERS:
                values = np.array([next(sizes) for _ in values.flat], object).reshape(values.shape)
            inputs.append(Value(build.literal(values, dtype)))
            continue
        shape = [next(sizes) for _ in argument.shape]
        value = compose.parameter(f"input{number}", *as_held(shape, dtype))
        if argument.same_as != number:
            inputs.append(inputs[argument.same_as])
            continue
        is_complex = argument.tf_type in COMPLEX_TYPES
        inputs.append(Variable(value, is_complex) if argument.kind == lib.AG_VARIABLE else value)
        slots[value.node] = Slot(number, argument.on_host)
    return inputs, slots
