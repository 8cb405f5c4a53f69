"""Ctrl-C cancels the device's work, so TensorFlow builds an error just as the signal is due.

Python then raises KeyboardInterrupt inside that error's constructor, which pybind11 reports as a
RuntimeError. A script's `except KeyboardInterrupt` would miss it.
"""

from __future__ import annotations

from typing import Any

from anygpu.tensorflow.patches.targets import target


def _keep_interrupts(module: Any, name: str) -> None:
    original = target(module, name)

    def call(*arguments: Any) -> Any:
        try:
            return original(*arguments)
        except RuntimeError as error:
            if "REPLACED BY KeyboardInterrupt" in str(error):
                raise KeyboardInterrupt from None
            raise

    setattr(module, name, call)


def ops_keep_interrupts(module: Any) -> None:
    for name in ("TFE_Py_Execute", "TFE_Py_ExecuteCancelable", "TFE_Py_FastPathExecute"):
        _keep_interrupts(module, name)


def sessions_keep_interrupts(module: Any) -> None:
    for name in ("TF_SessionRun_wrapper", "TF_SessionRunCallable"):
        _keep_interrupts(module, name)
