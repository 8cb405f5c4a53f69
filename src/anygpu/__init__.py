"""Run unmodified TensorFlow and Keras programs on any OpenCL device.

A script need not import this. `devices` and `profile` are for looking at what it does.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from anygpu.reports.report import Report
    from anygpu.runtime.devices.listing import Devices

__all__ = ["devices", "profile"]


def devices() -> Devices:
    """The OpenCL devices, and which of them is GPU:0 and why. This does not import TensorFlow."""
    from anygpu.runtime.devices import listing

    return listing.devices()


def profile() -> AbstractContextManager[Report]:
    """`with anygpu.profile() as report:` records every thread's work on the devices.

    The report is filled in when the block ends.
    """
    import importlib

    importlib.import_module("tensorflow")  # which starts anygpu
    from anygpu.tensorflow.diagnostics import reporting
    from anygpu.tensorflow.loading.startup import status

    return reporting.profile(status.absence, status.patches.skipped if status.patches else ())
