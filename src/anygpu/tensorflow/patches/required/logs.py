"""Keras reads a step's logs under a bare `except`, and sometimes on another thread.

That read is often the first after a check on data has failed, so the error would be lost there, or
reach the script only after further steps.
"""

from __future__ import annotations

import functools
from typing import Any

from anygpu.runtime.native import lib
from anygpu.tensorflow.api import capi, internals
from anygpu.tensorflow.api.status import StatusError
from anygpu.tensorflow.patches.targets import target


def reading_logs_raises_failed_checks(device_count: int, module: Any) -> None:
    original = target(module, "pythonify_logs")

    @functools.wraps(original)
    def pythonify_logs(logs: Any) -> Any:
        try:
            for ordinal in range(device_count if logs else 0):
                capi.call(lib.ag_raise_failed_check, ordinal)
        except StatusError as error:
            raise internals.op_error(error.code, str(error)) from None
        return original(logs)

    module.pythonify_logs = pythonify_logs


def callbacks_run_in_step(module: Any) -> None:
    callbacks = target(module, "CallbackList")
    target(callbacks, "_async_dispatch")
    callbacks._async_dispatch = lambda _, hook, *arguments: hook(*arguments)
