"""TensorFlow wraps each eager op in a function, and can also run its kernel directly.

The function has a part for each device that holds an input, such as the CPU for an axis. It sends
that input over again at each call, by way of other threads. A direct op keeps the copy.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from anygpu.tensorflow.patches.targets import Replacement, replacing

_SWITCH = "TFE_ContextOptionsSetRunEagerOpAsFunction"


def run_ops_directly(module: Any) -> Iterator[Replacement]:
    original = getattr(module.pywrap_tfe, _SWITCH)

    def choose(options: Any, wraps: bool) -> None:
        original(options, wraps and not module.context().get_visible_devices("GPU"))

    yield replacing(module.pywrap_tfe, _SWITCH, choose)
