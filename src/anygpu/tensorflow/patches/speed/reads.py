"""TensorFlow reads a tensor by way of two more threads. A small one is read by an op instead."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, core

from anygpu.tensorflow.api import internals
from anygpu.tensorflow.api.nodes import INT32, NUMERIC_TYPES
from anygpu.tensorflow.patches.targets import Replacement, replacing
from anygpu.tensorflow.subgraphs.placement import READ_OP

_MOST_ELEMENTS = 1024  # the copy that TensorFlow keeps of a larger one also serves the CPU's ops
_LOCAL_GPU = "/job:localhost/replica:0/task:0/device:GPU:"
_TYPES = {x: np.dtype(internals.numpy_type(x)) for x in NUMERIC_TYPES - {INT32}}


def read_on_the_calling_thread(module: Any) -> Iterator[Replacement]:
    original = module._EagerTensorBase._numpy

    @functools.wraps(original)
    def to_numpy(tensor: Any) -> Any:
        if (tf_type := tensor._datatype_enum()) not in _TYPES:
            return original(tensor)
        if (value := vars(tensor).get("_anygpu_value")) is None:
            if (value := _read(tensor, tf_type)) is None:
                return original(tensor)
            tensor._anygpu_value = value
        return value.view() if value.ndim else value[()]

    yield replacing(module._EagerTensorBase, "_numpy", to_numpy)


def _read(tensor: Any, tf_type: int) -> Any:
    """None where an op would show: in a log, or by an error that stops an asynchronous executor."""
    own = context.context()
    if own.executor.is_async() or own._log_device_placement:
        return None
    device, count = tensor.backing_device, tensor._num_elements()
    if not device.startswith(_LOCAL_GPU) or not 0 < count <= _MOST_ELEMENTS:
        return None
    try:
        (words,) = pywrap_tfe.TFE_Py_Execute(
            own._handle, device, READ_OP, [tensor], ("T", tf_type), 1
        )
    except core._NotOkStatusException as error:
        raise core._status_to_exception(error) from None
    return np.ndarray(tensor._shape_tuple(), _TYPES[tf_type], words._numpy_internal())
