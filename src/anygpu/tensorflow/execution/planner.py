"""From a subgraph and its arguments to a plan: lower, compile, and bind to the sizes.

A single op has symbolic sizes from the start. A cluster is specialised on the sizes that its graph
knows; those that then change become symbols too.
"""

from __future__ import annotations

import bisect
import copy
import functools
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from anygpu.caching import LruCache
from anygpu.ir import dtypes
from anygpu.ir.checks import Site
from anygpu.ir.printer import show
from anygpu.ir.symbolic.sizes import product
from anygpu.messages import say
from anygpu.runtime.device import Device
from anygpu.runtime.execution import program_cache
from anygpu.runtime.execution.binding import Executable, Sizes
from anygpu.runtime.native import lib
from anygpu.settings import Log, settings
from anygpu.tensorflow.api.nodes import HELD_TYPES
from anygpu.tensorflow.execution.arguments import Argument
from anygpu.tensorflow.execution.hot import Favourites
from anygpu.tensorflow.execution.lowered import Interface, Refusal, Request, lower_request
from anygpu.tensorflow.execution.plans import Binding, Output, Plan
from anygpu.tensorflow.execution.rebuilds import History, Retraces
from anygpu.tensorflow.execution.steps import Preparer
from anygpu.tensorflow.lowerings import lower
from anygpu.tensorflow.subgraphs.subgraph import OpenSize, Subgraph

_MOST_KEYED_ELEMENTS = 64
_MOST_FAMILIES, _MOST_VARIANTS = 128, 32  # for a planner, and for a family


@dataclass(frozen=True)
class _Variant:
    """One compiled form."""

    interface: Interface
    executable: Executable
    sites: Callable[[], Sequence[Site]]  # for a program from the cache, this lowers it again
    is_from_cache: bool
    favourites: Favourites | None = None

    def match(self, integers: Sequence[int]) -> tuple[tuple[int, ...], Sizes] | None:
        """The values of its symbols, and of all its sizes."""
        symbols: dict[str, int] = {}
        for expected, actual in zip(self.interface.pattern, integers, strict=True):
            if isinstance(expected, str):
                expected = symbols.setdefault(expected, max(actual, 1))
            if expected != actual:
                return None
        values = tuple(symbols.values())
        return (values, sizes) if (sizes := self.executable.sizes(values)) else None


@dataclass
class _Family:
    """The variants for one device and one choice of types and ranks."""

    first: Sequence[int] | None = None
    varying: set[int] = field(default_factory=set)
    steady: set[int] = field(default_factory=set)  # batch sizes, until one needs another program
    variants: list[_Variant] = field(default_factory=list)


class Planner:
    """Serves all subgraphs of one structure."""

    def __init__(self, subgraph: Subgraph, retraces: Retraces, preparer: Preparer) -> None:
        self.subgraph, self._retraces, self._preparer = subgraph, retraces, preparer
        self._families = LruCache[object, _Family](_MOST_FAMILIES)
        self._weights: dict[object, tuple[int, ...]] = {}
        self._history = History(subgraph, retraces)
        self._lock = threading.Lock()

    def plan(
        self,
        device: Device,
        arguments: Sequence[Argument],
        own: Subgraph,
        kernel: int | None = None,
    ) -> Plan:
        """`own` is the caller's subgraph, and `kernel` its number if the shim keeps the plan."""
        constants = own.constants
        self._check(device, arguments)
        first = self.subgraph.operations[0]
        if not self.subgraph.is_cluster and (
            composed := self._preparer.lists.plan(device, first, arguments)
        ):
            return composed
        if any(
            x.kind == lib.AG_KEYED and np.prod(x.shape) > _MOST_KEYED_ELEMENTS for x in arguments
        ):
            raise Refusal(first.op, "its indices are too many to compile for")
        signature: list[object] = []
        integers: list[int] = []  # every size, and every keyed integer
        owners: list[int] = []  # the arguments that the first integers are from
        for number, argument in enumerate(arguments):
            signature += [argument.tf_type, len(argument.shape), argument.same_as]
            if argument.kind != lib.AG_KEYED:
                integers += argument.shape
            elif (values := argument.host_values()).dtype in dtypes.INTEGERS:
                signature.append(argument.shape)
                integers += values.ravel().tolist()
            else:
                signature += [argument.shape, values.tobytes()]
            owners += [number] * (len(integers) - len(owners))
        for constant in constants.values():
            signature.append(constant.signature)
            integers += constant.integers
        with self._lock:
            kind = device, device.profile.tf32, *signature
            family = self._families.get(self._key(kind, arguments), _Family)
            for variant in family.variants:
                if found := variant.match(integers):
                    plan = self._bind(variant, *found, kernel)
                    return plan if self.subgraph.is_cluster else _waiting_once(plan)
            if family.first is None:
                family.first = integers
                is_batch = _open(own.open_sizes, arguments, owners, integers)
                new = _new_since_last_trace(self._retraces, arguments, owners, integers)
                family.varying.update(is_batch, new)
                family.steady = {k for k in is_batch if is_batch[k]} - {*new}
            changed = {k for k, x in enumerate(integers) if x != family.first[k]}
            family.varying.update(changed if self.subgraph.is_cluster else range(len(integers)))
            family.steady -= changed
            detached, varying = tuple(x.detached() for x in arguments), frozenset(family.varying)
            request = Request(
                self.subgraph,
                detached,
                constants,
                tuple(integers),
                varying,
                device.profile.fp64,
                frozenset(family.steady),
            )
            start = time.time_ns()
            try:
                variant = self._compile(device, request, arguments, signature)
            except Refusal:  # again without symbols, so that the reason has numbers in it
                request = replace(request, varying=frozenset())
                variant = self._compile(device, request, arguments, signature)
            self._history.note(device, arguments, constants, start, variant.is_from_cache)
            if variant.interface.is_general and not device.retreats:
                compile_for = functools.partial(self._favour, copy.copy(device), request, signature)
                favourites = Favourites(compile_for, self._preparer.background)
                variant = replace(variant, favourites=favourites)
            family.variants = [*family.variants, variant][-_MOST_VARIANTS:]
            if variant.interface.weights and kind not in self._weights:
                self._families.discard(self._key(kind, arguments))
                self._weights[kind] = variant.interface.weights
                self._families.put(self._key(kind, arguments), family)
            found = variant.match(integers)
            assert found is not None, "a program's guards hold for its own example"
            return _waiting_once(self._bind(variant, *found, kernel))

    def _favour(
        self, device: Device, request: Request, kind: object, symbols: tuple[int, ...]
    ) -> Executable | None:
        """`device` has the profile that the general program had. Plainer ones give other bits."""
        start, request = time.time_ns(), replace(request, favoured=symbols)
        variant = self._compile(device, request, request.arguments, kind)
        self._history.note_hot(start, variant.is_from_cache)
        return None if device.retreats else variant.executable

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

    def _compile(
        self, device: Device, request: Request, arguments: Sequence[Argument], kind: object
    ) -> _Variant:
        """`kind` tells the calls apart whose requests differ in more than their integers."""
        key = self._preparer.key(device, request, kind)
        if key and (kept := program_cache.load(device, key)):
            return _Variant(*kept, functools.cache(lambda: lower_request(request).sites), True)
        lowered = lower_request(request)
        if settings().log >= Log.IR:
            say(show(lowered.graph))
        of_cluster = arguments if self.subgraph.is_cluster else None
        executable = self._preparer.prepare(device, lowered, of_cluster)
        if key:
            program_cache.store(device, key, lowered.interface, executable, lowered.scope)
        sites = lowered.sites
        return _Variant(lowered.interface, executable, lambda: sites, False)

    def _bind(
        self, variant: _Variant, symbols: tuple[int, ...], sizes: Sizes, kernel: int | None
    ) -> Plan:
        executable, lease = variant.executable, 0
        if variant.favourites:
            executable, sizes, lease = variant.favourites.choose(executable, sizes, symbols, kernel)
        interface, first_result = variant.interface, len(self.subgraph.input_kinds) + 1
        blocks, commands = executable.bind(sizes, first_result + len(interface.results))
        outputs = [
            Output(sizes(product(x.shape)) * x.dtype.itemsize, list(map(sizes, x.shape)))
            for x in interface.results
        ]
        if any(n >= 2**63 for n in (*blocks, *(n for x in outputs for n in (x.nbytes, *x.shape)))):
            raise Refusal(self.subgraph.operations[0].op, "a tensor is too large to describe")
        known: list[int] = []
        for k, elements in interface.known:
            if elements:
                dtype = interface.results[k].dtype
                known += sizes.data_command(lib.AG_RESULT, first_result + k, 0, elements, dtype)
        return Plan(
            Binding(executable, variant.sites, sizes),
            [min(sizes(x), 2**63 - 1) for x in interface.skipped],
            blocks,
            outputs,
            self.subgraph.host_results,
            interface.record_use,
            known + commands,
            lease,
        )


def _waiting_once(plan: Plan) -> Plan:
    """Beside compiling a cluster or binding a single op, one wait for the checks costs little. An
    error that is there from the start then has the traceback of its own call."""
    is_late = plan.record_use == lib.AG_CHECKS
    return replace(plan, record_use=lib.AG_CHECKS_AND_WAITS_ONCE) if is_late else plan


def _open(
    sizes: Sequence[OpenSize],
    arguments: Sequence[Argument],
    owners: Sequence[int],
    integers: Sequence[int],
) -> dict[int, bool]:
    """The positions of the sizes that the graph does not know, and whether each is the batch's.
    A keyed integer that equals one of them is taken to be a copy."""
    places = ((bisect.bisect_left(owners, x.argument) + x.axis, x) for x in sizes)
    found = {k: x.is_batch for k, x in places if k < len(owners) and owners[k] == x.argument}
    by_value = {integers[k]: is_batch for k, is_batch in found.items()}
    keyed = (k for k, x in enumerate(owners) if arguments[x].kind == lib.AG_KEYED)
    return {k: by_value[integers[k]] for k in keyed if integers[k] in by_value} | found


def _new_since_last_trace(
    retraces: Retraces,
    arguments: Sequence[Argument],
    owners: Sequence[int],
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
    given = (k for k, x in enumerate(owners) if arguments[x].kind != lib.AG_VARIABLE)
    return [k for k in given if integers[k] in new]
