"""In eager mode a recurrent layer of Keras would run op by op, so its loop is traced."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import tensorflow as tf
from keras.src import backend, dtype_policies
from keras.src.backend import common, config
from keras.src.backend.common import global_state
from keras.src.layers.input_spec import InputSpec

from anygpu.tensorflow.patches.speed.snapshots import is_library_function
from anygpu.tensorflow.patches.speed.traced import Traced
from anygpu.tensorflow.patches.targets import Replacement, replacing

_PACKAGE = "keras.src.layers.rnn."
# The trace sees a stand-in for the layer, so it would fail if the loop read anything else.
_LAYER_SETTINGS = (
    *("cell", "go_backwards", "return_sequences"),
    *("stateful", "unroll", "zero_output_for_mask"),
)
_VARIABLE_SETTINGS = ("_autocast", "_dtype", "_ndim", "_shape")
# What Keras and TensorFlow keep in order to list and save a layer's parts.
_BOOKKEEPING = (
    *("_self_", "_tracke", "_trainable_variables", "_non_trainable_variables"),
    *("_metrics", "_seed_generators", "_inbound_nodes", "_outbound_nodes"),
)


def trace_eager_loops(module: Any) -> Iterator[Replacement]:
    original = module.RNN.inner_loop
    traces: weakref.WeakKeyDictionary[Any, Traced] = weakref.WeakKeyDictionary()

    def loop(arguments: Any) -> Any:
        settings, given, autocast, _ = arguments
        with common.AutocastScope(autocast[0] if autocast else None):
            if not autocast:  # a gradient may be traced inside a scope that its call was not in
                global_state.set_global_attribute("autocast_scope", None)
            return original(SimpleNamespace(**settings), *given)

    def run_traced(layer: Any, given: tuple[Any, ...]) -> Any | None:
        if config.backend() != "tensorflow" or not tf.executing_eagerly():
            return None
        if layer.unroll or not _is_built_in_cell(type(layer.cell)):
            return None
        if (traced := traces.get(layer)) is None:
            traced = traces[layer] = Traced(loop, _attributes_of)
        settings = {name: getattr(layer, name) for name in _LAYER_SETTINGS}
        scope = common.get_autocast_scope()
        return traced.run((settings, given, [scope.dtype] if scope else [], config.floatx()))

    @functools.wraps(original)
    def inner_loop(
        layer: Any, sequences: Any, initial_state: Any, mask: Any, training: Any = False
    ) -> Any:
        given = (sequences, initial_state, mask, training)
        return run_traced(layer, given) or original(layer, *given)

    yield replacing(module.RNN, "inner_loop", inner_loop)


def _is_built_in_cell(kind: type) -> bool:
    """A script's Python may keep state or have side effects, so it must run in each iteration."""
    if not kind.__module__.startswith(_PACKAGE) or not kind.__name__.endswith(("Cell", "Cells")):
        return False
    classes = (x for x in kind.__mro__ if x.__module__.startswith(_PACKAGE))
    methods = [x for own in classes for x in vars(own).values() if callable(x)]
    return all(map(is_library_function, [*methods, kind.__call__]))


def _attributes_of(value: Any) -> Mapping[str, object] | None:
    kind = type(value)
    if kind is backend.Variable:
        with common.AutocastScope(None):  # the copy casts it, where the cell reads it
            current = value.value
        return {"_value": current, **{name: getattr(value, name) for name in _VARIABLE_SETTINGS}}
    if kind in (dtype_policies.DTypePolicy, dtype_policies.FloatDTypePolicy, InputSpec):
        return dict(vars(value))
    if _is_built_in_cell(kind) and value.built:
        own = {name: x for name, x in vars(value).items() if not name.startswith(_BOOKKEEPING)}
        return {**own, "_layers": []}
    return None
