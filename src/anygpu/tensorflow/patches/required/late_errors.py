"""A failed check on data is raised by the next read, and these readers would lose it.

Keras reads a step's logs under a bare `except`, and sometimes on another thread. NumPy first asks a
tensor for its buffer, drops any error, and then reads again through `__array__`.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Sized
from typing import Any

from anygpu.runtime.native import lib
from anygpu.tensorflow.api import capi, internals
from anygpu.tensorflow.api.status import StatusError
from anygpu.tensorflow.execution.failures import last_failure
from anygpu.tensorflow.patches.targets import target


def reading_logs_raises_failed_checks(devices: Sized, module: Any) -> None:
    original = target(module, "pythonify_logs")

    @functools.wraps(original)
    def pythonify_logs(logs: Any) -> Any:
        try:
            for ordinal in range(len(devices) if logs else 0):
                capi.call(lib.ag_raise_failed_check, ordinal)
        except StatusError as error:
            raise internals.op_error(error.code, str(error)) from None
        return original(logs)

    module.pythonify_logs = pythonify_logs


def arrays_raise_failed_checks(module: Any) -> None:
    tensor = target(module, "_EagerTensorBase")
    original = target(tensor, "__array__")

    @functools.wraps(original)
    def to_array(self: Any, *arguments: Any, **options: Any) -> Any:
        if error := last_failure.take(sys._getframe(1)):
            raise internals.op_error(error.code, str(error))
        return original(self, *arguments, **options)

    tensor.__array__ = to_array


def callbacks_run_in_step(module: Any) -> None:
    callbacks = target(module, "CallbackList")
    target(callbacks, "_async_dispatch")
    callbacks._async_dispatch = lambda _, hook, *arguments: hook(*arguments)
