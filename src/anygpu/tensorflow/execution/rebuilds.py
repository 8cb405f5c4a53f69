"""Why something that was compiled before is compiled again."""

from __future__ import annotations

import collections
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from anygpu.caching import LruCache
from anygpu.messages import say, time_text
from anygpu.runtime.native import lib
from anygpu.runtime.timeline import BUILD, timeline
from anygpu.settings import Log
from anygpu.tensorflow.execution.arguments import Argument
from anygpu.tensorflow.subgraphs import naming
from anygpu.tensorflow.subgraphs.constants import Constant
from anygpu.tensorflow.subgraphs.subgraph import Subgraph

_SHOWN_VALUES = 8
_ALIKE = 0.6  # the share of their ops' names that two traces of one function have in common


@dataclass(frozen=True)
class _Call:
    inputs: tuple[str, ...]
    constants: Mapping[str, Constant]


@dataclass(frozen=True)
class _Trace:
    device: int
    variables: list[tuple[int, ...]]
    names: frozenset[int]  # hashes
    tensors: list[str]


class Retraces:
    """What the graphs of all structures have in common: one may be another's next trace."""

    def __init__(self) -> None:
        self.traces = collections.deque[_Trace](maxlen=32)
        self._sizes = LruCache[tuple[tuple[int, ...], ...], frozenset[int]](256)

    def earlier_sizes(
        self, variables: Sequence[tuple[int, ...]], sizes: frozenset[int]
    ) -> frozenset[int]:
        """Those of the last new graph that had variables of these shapes. `sizes` replace them."""
        earlier = self._sizes.get(tuple(variables), frozenset)
        self._sizes.put(tuple(variables), sizes)
        return earlier


class History:
    """The compilations of one structure."""

    def __init__(self, graph: Subgraph, retraces: Retraces) -> None:
        self._graph, self._traces = graph, retraces.traces
        self._last: dict[object, _Call] = {}

    def note(
        self,
        device: object,
        arguments: Sequence[Argument],
        constants: Mapping[str, Constant],
        start: int,
        is_from_cache: bool,
    ) -> None:
        """A compilation that began at `start`, in nanoseconds, has just ended."""
        # A single op on other types or ranks is another use of it, and no rebuild.
        kinds = () if self._graph.is_cluster else tuple(map(_kind, arguments))
        key, call = (id(device), *kinds), _Call(tuple(map(_described, arguments)), constants)
        earlier, self._last[key] = self._last.get(key), call
        why = _change(earlier, call) if earlier else self._retrace(id(device), arguments)
        self._tell(why, start, is_from_cache)

    def note_hot(self, start: int, is_from_cache: bool) -> None:
        self._tell("it is hot at these sizes", start, is_from_cache)

    def _tell(self, why: str, start: int, is_from_cache: bool) -> None:
        name, seconds = naming.title(self._graph), (time.time_ns() - start) / 1e9
        timeline.note(BUILD, name, why, start)
        verb = "loaded" if is_from_cache else "compiled"
        say(f"{verb} {name} in {time_text(seconds)}{f' again: {why}' * bool(why)}", Log.BUILDS)

    def _retrace(self, device: int, arguments: Sequence[Argument]) -> str:
        """A new structure is a function's next trace if its variables and most names are alike."""
        variables = sorted(x.shape for x in arguments if x.kind == lib.AG_VARIABLE)
        if not self._graph.is_cluster or not variables:
            return ""
        named = zip(self._graph.names, self._graph.operations, strict=True)
        names = frozenset(hash(name) for name, x in named if x.op != "Const")
        tensors = [str(x) for x in arguments if x.kind != lib.AG_VARIABLE]
        traces = list(self._traces)
        self._traces.append(_Trace(device, variables, names, tensors))
        for old in reversed(traces):
            is_alike = len(old.names & names) >= _ALIKE * max(len(old.names), len(names))
            if is_alike and (old.device, old.variables) == (device, variables):
                gone = [x for x in old.tensors if x not in tensors]
                new = [x for x in tensors if x not in old.tensors]
                how = f"for {new[0]} in place of {gone[0]}" if gone and new else "with other ops"
                return f"TensorFlow traced it again, {how}"
        return ""


def _kind(argument: Argument) -> object:
    is_keyed = argument.kind == lib.AG_KEYED
    return argument.tf_type, argument.shape if is_keyed else len(argument.shape)


def _values(array: object) -> str:
    return np.array2string(np.asarray(array), threshold=_SHOWN_VALUES, separator=", ")


def _described(argument: Argument) -> str:
    return _values(argument.host_values()) if argument.kind == lib.AG_KEYED else str(argument)


def _change(old: _Call, new: _Call) -> str:
    changed = [(a, b) for a, b in zip(old.inputs, new.inputs, strict=True) if a != b]
    if changed:
        others = f", as did {len(changed) - 1} more" * (len(changed) > 1)
        return f"an input changed from {changed[0][0]} to {changed[0][1]}{others}"
    for name, after in new.constants.items():
        before = old.constants[name]
        if (before.signature, before.integers) != (after.signature, after.integers):
            was, now = _values(before.array), _values(after.array)
            if was == now and before.shape != after.shape:
                was, now = (f"the shape {list(x.shape)}" for x in (before, after))
            how = f"from {was} to {now}" if was != now and "\n" not in was + now else "its values"
            return f"TensorFlow traced it again, and a constant changed {how}"
    return "other inputs are now the same variable, or its earlier program was dropped"
