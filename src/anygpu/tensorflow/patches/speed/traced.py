"""Running a pure function of tensors as one graph in eager mode, and its gradient as another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context, forwardprop_util, record

from anygpu.tensorflow.patches.speed import snapshots
from anygpu.tensorflow.patches.speed.snapshots import AttributesOf, Snapshot, Untraceable

_MOST_TRACES = 64  # for one function; a script may change a setting in every epoch


class Traced:
    """The traces of `function`, which takes a nest of tensors, settings and known objects."""

    def __init__(
        self, function: Callable[[Any], Any], attributes_of: AttributesOf = lambda _: None
    ) -> None:
        self._function, self._attributes_of = function, attributes_of
        self._traces: dict[Snapshot, _Trace] = {}

    def run(self, arguments: object) -> Any | None:
        """None if the caller must run the ops one by one."""
        # Whoever debugs with either of these wants to see each op.
        if tf.config.functions_run_eagerly() or context.context().op_callbacks:
            return None
        snapshot, tensors = snapshots.take(arguments, self._attributes_of)
        if _have_tangents(tensors):
            return None
        if (trace := self._traces.get(snapshot)) is None:
            if len(self._traces) >= _MOST_TRACES:
                self._traces.clear()
            trace = self._traces[snapshot] = _Trace(self._function, snapshot)
        return trace.run(tensors)


class _Trace:
    """The gradient's graph computes the function again. So the values that it saves for the
    gradient never leave that graph, and both of its loops are compiled together."""

    def __init__(self, function: Callable[[Any], Any], snapshot: Snapshot) -> None:
        def call(tensors: Sequence[Any]) -> Any:
            return function(snapshots.restore(snapshot, iter(tensors)))

        def forward(tensors: Sequence[Any]) -> Any:
            results = call(tensors)
            if any(x.op_def.is_stateful for x in tf.compat.v1.get_default_graph().get_operations()):
                raise Untraceable("computing it again for the gradient would give other values")
            return results

        def backward(tensors: Sequence[Any], given: Sequence[Any]) -> Any:
            # A tensor that is given twice gets a gradient for each of its places.
            copies = [tf.identity(x) for x in tensors] if tf.executing_eagerly() else tensors
            wanted = list(filter(_is_differentiable, copies))
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(wanted)
                outputs = tf.nest.flatten(call(copies))
            pairs = [(x, dx) for x, dx in zip(outputs, given, strict=True) if dx is not None]
            found = iter(tape.gradient([x for x, _ in pairs], wanted, [dx for _, dx in pairs]))
            return [next(found) if _is_differentiable(x) else None for x in copies]

        self._forward, self._backward = (
            tf.function(x, autograph=False, reduce_retracing=True) for x in (forward, backward)
        )
        self._is_traceable = True

    def run(self, tensors: list[Any]) -> Any | None:
        if not self._is_traceable:
            return None
        try:
            with record.stop_recording():
                results = self._forward(tensors)
        except Untraceable:
            self._is_traceable = False
            return None
        except (AttributeError, TypeError, ValueError):
            # Tracing failed. Bad input must get the error that eager mode raises. An error from
            # running the graph is an OpError, which goes on to the script.
            return None

        def gradients(*given: Any) -> Any:
            has_tangents = _have_tangents([x for x in given if isinstance(x, tf.Tensor)])
            backward = self._backward.python_function if has_tangents else self._backward
            return backward(tensors, list(given))

        record.record_operation("AnygpuTraced", tf.nest.flatten(results), tensors, gradients)
        return results


def _is_differentiable(tensor: Any) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


def _have_tangents(tensors: Sequence[Any]) -> bool:
    """Forward-mode differentiation cannot pass through the gradient of a graph's loop."""
    return bool(forwardprop_util.pack_tangents(tensors).tangents)
