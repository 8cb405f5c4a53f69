"""From a subgraph and its arguments to a plan: lower, compile, and bind to the sizes.

A single op has symbolic sizes from the start. A cluster is specialised on its first sizes; those
that then change become symbols.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from anygpu.caching import LruCache
from anygpu.ir import build, checks, compose, dtypes, origins
from anygpu.ir.graph import Graph, Invalid, Node, Op
from anygpu.ir.loops import weights_of
from anygpu.ir.printer import show
from anygpu.ir.symbolic.sizes import Scope, Size
from anygpu.ir.value import Value
from anygpu.messages import say
from anygpu.runtime.device import Device
from anygpu.runtime.execution.binding import Executable, Sizes, Slot
from anygpu.runtime.native import lib
from anygpu.settings import Log, settings
from anygpu.tensorflow.api.nodes import HELD_TYPES, Operation
from anygpu.tensorflow.control.lowering import lower_any
from anygpu.tensorflow.execution.arguments import Argument
from anygpu.tensorflow.execution.plans import RECORD_SLOTS, Binding, Output, Plan
from anygpu.tensorflow.execution.rebuilds import History, Retraces
from anygpu.tensorflow.execution.steps import Preparer
from anygpu.tensorflow.lowerings import lower
from anygpu.tensorflow.lowerings.registry import Generator, Variable
from anygpu.tensorflow.subgraphs.constants import SIZE_ATTRIBUTES, Constant
from anygpu.tensorflow.subgraphs.subgraph import Subgraph

_MOST_KEYED_ELEMENTS = 64
_MOST_FAMILIES, _MOST_VARIANTS = 128, 32  # for a planner, and for a family


class Refusal(Exception):
    """These arguments need the fallback, because of this op and for this reason."""

    def __init__(self, op: str, reason: str) -> None:
        super().__init__(reason)
        self.op, self.reason = op, reason


@dataclass(frozen=True)
class _Variant:
    """One compiled form. `pattern` has each integer's fixed value, or its symbol's name."""

    pattern: tuple[int | str, ...]
    executable: Executable
    results: tuple[Node, ...]
    known: dict[int, list[Any]]  # the elements of the results that are shape arithmetic
    skipped: list[Size]  # by generator
    weights: list[int]  # the arguments that loops multiply by
    sites: list[checks.Site]
    record_use: int

    def match(self, integers: Sequence[int]) -> Sizes | None:
        symbols: dict[str, int] = {}
        for expected, actual in zip(self.pattern, integers, strict=True):
            if isinstance(expected, str):
                expected = symbols.setdefault(expected, max(actual, 1))
            if expected != actual:
                return None
        return self.executable.sizes(list(symbols.values()))


@dataclass
class _Family:
    """The variants for one device and one choice of types and ranks."""

    first: Sequence[int] | None = None
    varying: set[int] = field(default_factory=set)
    variants: list[_Variant] = field(default_factory=list)


class Planner:
    """Serves all subgraphs of one structure."""

    def __init__(self, subgraph: Subgraph, retraces: Retraces, preparer: Preparer) -> None:
        self.subgraph, self._retraces, self._preparer = subgraph, retraces, preparer
        self._families = LruCache[object, _Family](_MOST_FAMILIES)
        self._weights: dict[object, list[int]] = {}
        self._history = History(subgraph, retraces)
        self._lock = threading.Lock()

    def plan(
        self, device: Device, arguments: Sequence[Argument], constants: Mapping[str, Constant]
    ) -> Plan:
        self._check(device, arguments)
        signature: list[object] = [device]
        integers: list[int] = []  # every size, and every keyed integer
        owners: list[Argument] = []  # of the first integers
        for argument in arguments:
            signature += [argument.tf_type, len(argument.shape), argument.same_as]
            if argument.kind != lib.AG_KEYED:
                integers += argument.shape
            elif (values := argument.host_values()).dtype in dtypes.INTEGERS:
                signature.append(argument.shape)
                integers += values.ravel().tolist()
            else:
                signature += [argument.shape, values.tobytes()]
            owners += [argument] * (len(integers) - len(owners))
        for constant in constants.values():
            signature.append(constant.signature)
            integers += constant.integers
        with self._lock:
            kind = tuple(signature)
            family = self._families.get(self._key(kind, arguments), _Family)
            for variant in family.variants:
                if sizes := variant.match(integers):
                    plan = self._bind(variant, sizes)
                    return plan if self.subgraph.is_cluster else _waiting_once(plan)
            if family.first is None:
                family.first = integers
                family.varying.update(
                    _new_since_last_trace(self._retraces, arguments, owners, integers)
                )
            changed = (k for k, x in enumerate(integers) if x != family.first[k])
            family.varying.update(changed if self.subgraph.is_cluster else range(len(integers)))
            with self._history.compiling(device, arguments, constants):
                try:
                    variant = self._compile(device, arguments, constants, integers, family.varying)
                except Refusal:  # again without symbols, so that the reason has numbers in it
                    variant = self._compile(device, arguments, constants, integers, set())
            family.variants = [*family.variants, variant][-_MOST_VARIANTS:]
            if variant.weights and kind not in self._weights:
                self._families.discard(self._key(kind, arguments))
                self._weights[kind] = variant.weights
                self._families.put(self._key(kind, arguments), family)
        sizes = variant.match(integers)
        assert sizes is not None, "a program's guards hold for its own example"
        return _waiting_once(self._bind(variant, sizes))

    def _key(self, kind: object, arguments: Sequence[Argument]) -> object:
        """A loop is one kernel only if its widths are fixed, so each width has its own family."""
        return kind, *(arguments[k].shape for k in self._weights.get(kind, ()))

    def _check(self, device: Device, arguments: Sequence[Argument]) -> None:
        first = self.subgraph.operations[0]
        if not self.subgraph.is_cluster and (reason := lower.obstacle(first, device.profile.fp64)):
            raise Refusal(first.op, reason)
        for argument in arguments:
            if argument.tf_type not in HELD_TYPES:
                raise Refusal(first.op, "anygpu has no lowering for this variable's type")
            if argument.kind == lib.AG_KEYED and np.prod(argument.shape) > _MOST_KEYED_ELEMENTS:
                raise Refusal(first.op, "its indices are too many to compile for")

    def _compile(
        self,
        device: Device,
        arguments: Sequence[Argument],
        constants: Mapping[str, Constant],
        integers: Sequence[int],
        varying: set[int],
    ) -> _Variant:
        scope = Scope(sizes_change=self.subgraph.is_cluster)
        # Integers that are equal now share a symbol. 0 and 1 change what ops do, so they are fixed.
        symbols: dict[int, Size] = {}
        for k, integer in enumerate(integers):
            if k in varying and integer > 1 and integer not in symbols:
                symbols[integer] = scope.symbol(integer)
        sizes = [symbols.get(x, x) if k in varying else x for k, x in enumerate(integers)]
        remaining = iter(sizes)
        inputs, slots = _inputs(arguments, remaining)
        given = {name: constant.value(remaining) for name, constant in constants.items()}
        drawing = self.subgraph.drawing
        states = compose.parameter("generators", (len(drawing), 3), dtypes.UINT64)
        generators = {x.name: Generator(compose.item(states, k)) for k, x in enumerate(drawing)}
        if generators:
            slots[states.node] = Slot(len(arguments), on_host=True)
        before = {x: x.value.node for x in inputs if isinstance(x, Variable)}
        positions = {x.name: k for k, x in enumerate(self.subgraph.operations)}

        def execute(operation: Operation, operands: list[Any]) -> list[Any]:
            if operation.op == "Const" and self.subgraph.is_cluster:
                return [given.get(operation.name, operation.name)]  # a text goes by its name
            if operation.name in given:
                operation, stated = Operation(operation.node), lower.static(given[operation.name])
                operation.attributes[SIZE_ATTRIBUTES[operation.op]] = stated.tolist()
            try:
                origin, generator = positions[operation.name], generators.get(operation.name)
                return origins.call(origin, lower_any, operation, operands, generator)
            except Invalid as error:
                raise Refusal(operation.op.removeprefix("_Anygpu"), str(error)) from None

        with checks.collecting() as stated:
            results: list[Any] = self.subgraph.run(inputs, execute)
        on_host = self.subgraph.host_results
        known = {
            k: lower.static(x).ravel().tolist()
            for k, x in enumerate(results[:on_host])
            if lower.is_known(x.node)
        }
        computed = [k for k in range(len(results)) if k not in known]
        position = {node: k for k, node in enumerate(slots)}
        updates = {position[old]: x.value.node for x, old in before.items()}
        graph = Graph(tuple(slots), tuple(results[k].node for k in computed), updates)
        record_use = self._record_use(graph, stated.failure)
        graph = checks.with_record(graph, stated.failure)
        slots.update(zip(graph.parameters[len(slots) :], RECORD_SLOTS, strict=False))
        if settings().log >= Log.IR:
            say(show(graph))
        if not device.profile.fp64 and any(x.dtype == dtypes.FLOAT64 for x in graph.nodes()):
            raise Refusal(self.subgraph.operations[0].op, "the device has no float64")
        outputs = [Slot(len(arguments) + 1 + k, k < on_host) for k in computed]
        of_cluster = arguments if self.subgraph.is_cluster else None
        return _Variant(
            tuple(x if isinstance(x, int) else str(x) for x in sizes),
            self._preparer.prepare(device, graph, scope, slots, outputs, of_cluster),
            tuple(x.node for x in results),
            known,
            [x.skipped for x in generators.values()],
            sorted(slots[x].number for x in weights_of(graph) if x in slots),
            stated.sites,
            record_use,
        )

    def _record_use(self, graph: Graph, failure: checks.Failure | None) -> int:
        if failure is None:
            return int(lib.AG_READS_RECORD if graph.changes else lib.AG_NO_RECORD)
        # No later read may come for a program that does nothing but check.
        only_checks = not graph.changes and all(x.op is Op.PARAMETER for x in graph.outputs)
        return int(lib.AG_CHECKS_AND_WAITS if only_checks or self.subgraph.waits else lib.AG_CHECKS)

    def _bind(self, variant: _Variant, sizes: Sizes) -> Plan:
        first_result = len(self.subgraph.input_kinds) + 1
        blocks, commands = variant.executable.bind(sizes, first_result + len(variant.results))
        outputs = [
            Output(sizes(x.size) * x.dtype.itemsize, list(map(sizes, x.shape)))
            for x in variant.results
        ]
        if any(n >= 2**63 for n in (*blocks, *(n for x in outputs for n in (x.nbytes, *x.shape)))):
            raise Refusal(self.subgraph.operations[0].op, "a tensor is too large to describe")
        known: list[int] = []
        for k, elements in variant.known.items():
            if elements:
                dtype = variant.results[k].dtype
                known += sizes.data_command(lib.AG_RESULT, first_result + k, 0, elements, dtype)
        return Plan(
            Binding(variant.executable, variant.sites, sizes),
            [min(sizes(x), 2**63 - 1) for x in variant.skipped],
            blocks,
            outputs,
            self.subgraph.host_results,
            variant.record_use,
            known + commands,
        )


def _waiting_once(plan: Plan) -> Plan:
    """Beside compiling a cluster or binding a single op, one wait for the checks costs little. An
    error that is there from the start then has the traceback of its own call."""
    is_late = plan.record_use == lib.AG_CHECKS
    return replace(plan, record_use=lib.AG_CHECKS_AND_WAITS_ONCE) if is_late else plan


def _new_since_last_trace(
    retraces: Retraces,
    arguments: Sequence[Argument],
    owners: Sequence[Argument],
    integers: Sequence[int],
) -> list[int]:
    """Keras answers a second size with a graph for any size. That is another structure, so only
    its variables show that it follows the first graph, and that a size has already varied."""
    variables = sorted(x.shape for x in arguments if x.kind == lib.AG_VARIABLE)
    tensors = (x for x in arguments if x.kind in (lib.AG_ON_DEVICE, lib.AG_ON_HOST))
    sizes = frozenset(size for x in tensors for size in x.shape)
    earlier = retraces.earlier_sizes(variables, sizes)
    # A state that is passed in must keep its width, or its loop would not be one kernel.
    matrices = (x for x in arguments if len(x.shape) > 1 and HELD_TYPES[x.tf_type] in dtypes.FLOATS)
    widths = {x.shape[-1] for x in matrices if x.kind != lib.AG_VARIABLE}
    widths &= {size for shape in variables for size in shape}
    new = sizes - earlier - widths if earlier and variables else frozenset()
    return [k for k, x in enumerate(owners) if x.kind != lib.AG_VARIABLE and integers[k] in new]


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
        value = compose.parameter(f"input{number}", [next(sizes) for _ in argument.shape], dtype)
        if argument.same_as != number:
            inputs.append(inputs[argument.same_as])
            continue
        inputs.append(Variable(value) if argument.kind == lib.AG_VARIABLE else value)
        slots[value.node] = Slot(number, argument.on_host)
    return inputs, slots
