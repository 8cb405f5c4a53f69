"""In eager mode an optimizer of Keras would spend some twenty ops on each variable.

So its rule is traced, on a stand-in that has only the optimizer's settings and one variable's
slots. A trace then serves every variable of that shape, in any optimizer with those settings.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
from keras.src import backend
from keras.src.backend import common
from keras.src.backend.common.stateless_scope import in_stateless_scope
from tensorflow.python.eager import context, record
from tensorflow.python.framework.ops import EagerTensor
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from anygpu.caching import LruCache
from anygpu.tensorflow.patches.speed.catalog import TRACED_OPTIMIZERS
from anygpu.tensorflow.patches.speed.snapshots import is_library_function
from anygpu.tensorflow.patches.targets import Replacement, replacing

_MOST_TRACES = 256
_MOST_SETTINGS = 4  # for one optimizer; a script may change its momentum at every step
_HELPERS = ("assign", "assign_add", "assign_sub", "_get_variable_index")
_TYPES = (tf.float32, tf.float64)  # a cluster would round 16-bit floats less often than ops do
Settings = tuple[tuple[str, type, Any], ...]


def trace_eager_updates(module: Any) -> Iterator[Replacement]:
    original = module.TFOptimizer._backend_update_step
    traces = LruCache[object, Any](_MOST_TRACES)
    seen: weakref.WeakKeyDictionary[Any, set[Settings]] = weakref.WeakKeyDictionary()

    def steady_settings(optimizer: Any) -> Settings | None:
        names = TRACED_OPTIMIZERS[type(optimizer).__module__].settings.split()
        settings = tuple((x, type(value := getattr(optimizer, x)), value) for x in names)
        if not all(kind in (bool, int, float) for _, kind, _ in settings):
            return None
        known = seen.setdefault(optimizer, set())
        if len(known) < _MOST_SETTINGS:
            known.add(settings)
        return settings if settings in known else None

    @functools.wraps(original)
    def update(optimizer: Any, grads: Any, trainable_variables: Any, learning_rate: Any) -> None:
        rate = _held(learning_rate)
        is_plain = _is_plain_call(optimizer) and type(rate) in (ResourceVariable, EagerTensor)
        if not is_plain or not (settings := steady_settings(optimizer)):
            original(optimizer, grads, trainable_variables, learning_rate)
            return
        kind, own = type(optimizer), context.context()  # a trace belongs to its context
        names = TRACED_OPTIMIZERS[kind.__module__].slots.split()
        lists = {x: found for x in names if (found := getattr(optimizer, x, None))}
        for gradient, given in zip(grads, trainable_variables, strict=False):
            variable, index = _held(given), optimizer._get_variable_index(given)
            variables = [variable, *(_held(x[index]) for x in lists.values())]
            count = _held(optimizer._iterations)
            if not _is_plain_update(gradient, variables, count, own.device_name):
                original(optimizer, [gradient], [given], learning_rate)
                continue
            inputs = [gradient, rate, count, *variables]
            key = own, kind, settings, *lists, type(rate), *[(x.dtype, *x.shape) for x in inputs]
            trace = traces.get(key, functools.partial(_trace, kind, settings, list(lists), inputs))
            tensors = [x if type(x) is EagerTensor else x.handle for x in inputs]
            trace._call_flat(tensors, trace.captured_inputs)

    yield replacing(module.TFOptimizer, "_backend_update_step", update)


def _held(value: Any) -> Any:
    return value._value if type(value) is backend.Variable else value


def _is_plain_call(optimizer: Any) -> bool:
    kind = type(optimizer)
    return (
        kind.__module__ in TRACED_OPTIMIZERS
        and tf.executing_eagerly()
        and not (tf.config.functions_run_eagerly() or context.context().op_callbacks)
        and not (record.could_possibly_record() or tf.distribute.has_strategy())
        and type(optimizer._distribution_strategy) is type(tf.distribute.get_strategy())
        and not (in_stateless_scope() or common.get_autocast_scope())
        and not optimizer.gradient_accumulation_steps
        and vars(optimizer).keys().isdisjoint(("update_step", *_HELPERS))
        and all(_is_built_in(getattr(kind, name)) for name in ("update_step", *_HELPERS))
    )


def _is_built_in(method: Any) -> bool:
    """Another speed patch may have wrapped it."""
    is_ours = getattr(method, "__globals__", {}).get("__package__") == __package__
    return is_library_function(inspect.unwrap(method) if is_ours else method)


def _is_plain_update(gradient: Any, variables: Sequence[Any], count: Any, scope: str) -> bool:
    """The variables must be where the ops would run, or eager mode would copy their values."""
    if type(gradient) is not EagerTensor or type(count) is not ResourceVariable:
        return False
    if any(type(x) is not ResourceVariable for x in variables):
        return False
    first = variables[0]
    return (
        first.dtype in _TYPES
        and gradient.shape == first.shape
        and "GPU:" in first.device
        and first.device.endswith(scope or "GPU:0")
        and len({x.handle._id for x in variables}) == len(variables)
    )


def _trace(kind: type, settings: Settings, slots: Sequence[str], inputs: Sequence[Any]) -> Any:
    def rule(gradient: Any, rate: Any, count: Any, variable: Any, *own: Any) -> None:
        stand_in: Any = object.__new__(kind)
        vars(stand_in).update(
            {name: value for name, _, value in settings},
            **{name: [x] for name, x in zip(slots, own, strict=True)},
            _iterations=count,
            gradient_accumulation_steps=None,
            _get_variable_index=lambda _: 0,
        )
        stand_in.update_step(gradient, variable, rate)

    # A trace takes on the device scope of its call, not that in which it was made.
    return tf.function(rule, autograph=False).get_concrete_function(*inputs)
