"""TensorFlow keeps each loop of a saved tf_keras model a call, for its selector to swap."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from anygpu.tensorflow.patches.targets import Replacement, replacing

_LEGACY_APIS = (b"lstm_", b"gru_")


def inline_loops(module: Any) -> Iterator[Replacement]:
    original = module.load_function_def_library

    @functools.wraps(original)
    def load(library: Any, *arguments: Any, **named: Any) -> Any:
        for function in library.function:
            marks = function.attr
            if "api_implements" in marks and marks["api_implements"].s.startswith(_LEGACY_APIS):
                del marks["api_implements"]
                marks.pop("api_preferred_device", None)
        return original(library, *arguments, **named)

    yield replacing(module, "load_function_def_library", load)
