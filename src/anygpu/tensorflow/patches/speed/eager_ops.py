"""TensorFlow wraps each eager op in a function, and can also run its kernel directly.

That saves an executor's work at each call, and optimizing a graph at the first.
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
