"""Finding the trace for a call takes TensorFlow longer than a small model's step takes us.

Where the answer depends on nothing but literals and the shapes and types of tensors, it is
remembered. It stays right, because TensorFlow makes a new trace only where none serves, so that is
never a closer match.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from types import NoneType
from typing import Any

import numpy as np
from tensorflow.python.eager import context
from tensorflow.python.framework import constant_op, ops
from tensorflow.python.saved_model import save_context

from anygpu.tensorflow.api.nodes import NUMERIC_TYPES
from anygpu.tensorflow.patches.targets import Replacement, replacing

_MOST_TRACES = 256  # for one function
_LITERALS = frozenset((NoneType, bool, int, str))


def _layout(value: Any, tensors: list[Any]) -> object:
    """What selects a trace, for plain containers of tensors and literals. Else a TypeError."""
    kind = type(value)
    if kind is ops.EagerTensor and (dtype := value._datatype_enum()) in NUMERIC_TYPES:
        tensors.append(value)
        return dtype, value._shape_tuple()
    if kind is tuple or kind is list:
        return kind, *[_layout(x, tensors) for x in value]
    if kind is dict:
        return kind, *[(key, _layout(x, tensors)) for key, x in value.items()]
    if kind in _LITERALS:
        return kind, value
    raise TypeError


def _with_tensors(value: Any) -> Any:
    """Arrays in plain containers become the tensors that TensorFlow would make of them later."""
    kind = type(value)
    if kind is np.ndarray and value.dtype.kind in "biuf":
        return constant_op.constant(value)
    if kind is tuple or kind is list:
        return kind(map(_with_tensors, value))
    return {key: _with_tensors(x) for key, x in value.items()} if kind is dict else value


def _with_distinct_tensors(value: Any, tensors: list[Any]) -> Any:
    """A tensor that is given twice gets a second handle, so that each tells its place."""
    kind = type(value)
    if kind is ops.EagerTensor:
        is_repeat = any(x is value for x in tensors)
        tensors.append(value._copy_nograd(None, value.backing_device) if is_repeat else value)
        return tensors[-1]
    if kind is dict:
        return {key: _with_distinct_tensors(x, tensors) for key, x in value.items()}
    if kind is tuple or kind is list:
        return kind([_with_distinct_tensors(x, tensors) for x in value])
    return value


def _is_plain_call(function: Any) -> bool:
    return (
        context.executing_eagerly()
        and function._no_variable_creation_config is not None
        and not function._function_captures.by_ref_internal
        and not ops.get_default_graph()._distribution_strategy_stack
        and not save_context.in_save_context()
    )


def remember_traces(module: Any) -> Iterator[Replacement]:
    original = module.Function._call
    trace = module.tracing_compilation.trace_function
    memos: weakref.WeakKeyDictionary[Any, dict[object, Any]] = weakref.WeakKeyDictionary()

    def find(function: Any, arguments: Any, named: Any) -> Any:
        """The trace that a call has just used, and the order in which it takes the tensors."""
        tensors: list[Any] = []
        arguments, named = _with_distinct_tensors((arguments, named), tensors)
        given = module.function_type_utils.canonicalize_function_inputs(
            arguments, named, function._function_type, function._default_values, function._is_pure
        )
        created = function._created_variables
        options = (
            function._no_variable_creation_config if created else function._variable_creation_config
        )
        concrete = trace(given.args, given.kwargs, options)
        bound = concrete.function_type.bind(*given.args, **given.kwargs)
        positions = {id(tensor): k for k, tensor in enumerate(tensors)}
        order = [positions.get(id(x)) for x in concrete.function_type.unpack_inputs(bound)]
        return None if None in order else (weakref.ref(concrete), order)

    def call(function: Any, /, *arguments: Any, **named: Any) -> Any:
        tensors: list[Any] = []
        # A default value may be a list or an object that changes between calls.
        if not _is_plain_call(function) or any(
            type(x) not in _LITERALS for x in function._default_values.values()
        ):
            return original(function, *arguments, **named)
        try:
            # A signature would convert an array to the type that it names.
            given = (
                (arguments, named)
                if function.input_signature
                else _with_tensors((arguments, named))
            )
            key = _layout(given, tensors)
        except TypeError:
            return original(function, *arguments, **named)
        arguments, named = given
        memo = memos.setdefault(function, {})
        if (found := memo.get(key)) and (concrete := found[0]()) is not None:
            return concrete._call_flat([tensors[k] for k in found[1]], concrete.captured_inputs)
        result = original(function, *arguments, **named)
        if key not in memo and len(memo) < _MOST_TRACES:
            memo[key] = find(function, arguments, named)
        return result

    yield replacing(module.Function, "_call", call)
