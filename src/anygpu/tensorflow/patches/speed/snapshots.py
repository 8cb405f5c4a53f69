"""A snapshot is a hashable copy of a call's arguments, with a placeholder for each tensor.

A trace is made from the snapshot alone, and never from the objects themselves. So it can depend on
nothing that its key lacks, and a gradient that is traced later sees the settings of its own call.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, NoneType
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.ops import EagerTensor

Snapshot = tuple[type, Any]  # a value's kind, and its content
AttributesOf = Callable[[Any], Mapping[str, object] | None]

_IMMUTABLE = frozenset(
    (NoneType, bool, int, float, str, np.bool_, np.int64, np.float32, np.float64, inspect.Signature)
)
_LIBRARIES = ("keras.", "tensorflow.")


class Untraceable(TypeError):
    """The call does something that a trace cannot stand in for."""


class _Opaque:
    """Takes the place of what a snapshot cannot hold, such as a script's function or an array."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise Untraceable("the call uses an object that may change unseen")

    __getattr__ = __call__ = __bool__ = __eq__ = __iter__ = __getitem__ = _refuse


def is_library_function(value: object) -> bool:
    """False for anything that may run a script's Python, even if `functools.wraps` named it."""
    while type(value) is FunctionType and value.__globals__.get("__name__", "").startswith(
        _LIBRARIES
    ):
        if not hasattr(value, "__wrapped__"):
            return set(value.__code__.co_freevars) <= {"__class__"}
        value = value.__wrapped__
    return False


def take(arguments: object, attributes_of: AttributesOf) -> tuple[Snapshot, list[Any]]:
    """Also returns the tensors. `attributes_of` opens the objects that it knows."""
    tensors: list[Any] = []

    def visit(value: Any) -> Snapshot:
        kind = type(value)
        if kind in _IMMUTABLE or is_library_function(value):
            return kind, value
        if kind is EagerTensor or isinstance(value, tf.Variable):
            tensors.append(tensor := value if kind is EagerTensor else tf.convert_to_tensor(value))
            # Traces come to leave open the sizes that vary, but the layers need their widths.
            shape = tensor._shape_tuple()
            return EagerTensor, (tensor.dtype, len(shape), tensor.dtype.is_floating and shape[-1:])
        for container in (list, tuple, set):  # Keras wraps each in a subclass
            if isinstance(value, container) and not hasattr(value, "_fields"):
                return container, tuple(map(visit, value))
        if isinstance(value, dict):
            return dict, tuple([(visit(key), visit(x)) for key, x in value.items()])
        if (attributes := attributes_of(value)) is not None:
            return kind, (tuple(attributes), tuple(map(visit, attributes.values())))
        return _Opaque, None

    return visit(arguments), tensors


def restore(snapshot: Snapshot, tensors: Iterator[Any]) -> Any:
    """New objects, which hold these tensors in place of those that were taken."""
    kind, content = snapshot
    if kind in _IMMUTABLE or kind is FunctionType:
        return content
    if kind is EagerTensor:
        return next(tensors)
    if kind in (list, tuple, set):
        return kind(restore(x, tensors) for x in content)
    if kind is dict:
        return {restore(key, tensors): restore(x, tensors) for key, x in content}
    if kind is _Opaque:
        return _Opaque()
    copy: object = object.__new__(kind)
    vars(copy).update((name, restore(x, tensors)) for name, x in zip(*content, strict=True))
    return copy
