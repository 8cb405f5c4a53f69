"""In eager mode tf_keras's LSTM and GRU would run op by op, so their loops are traced."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from anygpu.tensorflow.patches.speed.traced import Traced
from anygpu.tensorflow.patches.targets import Replacement, replacing


def trace_eager_loops(module: Any) -> Iterator[Replacement]:
    """The loop is a function that gets every weight and setting as an argument."""
    name = f"standard_{module.__name__.rpartition('.')[2]}"
    original = getattr(module, name)
    traced = Traced(lambda given: original(*given[0], **given[1]))

    @functools.wraps(original)
    def loop(*arguments: Any, **named: Any) -> Any:
        results = traced.run((arguments, named)) if tf.executing_eagerly() else None
        return results or original(*arguments, **named)

    yield replacing(module, name, loop)
