"""Work that Keras does around each training step, which costs more than a small model's step."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from keras.src import backend
from keras.src.backend.common.stateless_scope import in_stateless_scope
from tensorflow.python.framework import constant_op
from tensorflow.python.ops import resource_variable_ops

from anygpu.tensorflow.patches.targets import Replacement, replacing


def skip_unread_logs(module: Any) -> Iterator[Replacement]:
    """After each batch Keras waits for the device to fetch the logs, even if nothing reads them."""

    def skipping(name: str, *aliases: str) -> Replacement:
        original = getattr(module.CallbackList, name)
        idle = [(hook, getattr(module.Callback, hook)) for hook in (name, *aliases)]

        def is_idle(callback: object) -> bool:
            return all(getattr(getattr(callback, k, None), "__func__", None) is x for k, x in idle)

        @functools.wraps(original)
        def batch_end(self: Any, batch: int, logs: Any = None) -> None:
            if not all(map(is_idle, self.callbacks)):
                original(self, batch, logs)

        return replacing(module.CallbackList, name, batch_end)

    yield skipping("on_train_batch_end", "on_batch_end")
    yield skipping("on_test_batch_end")
    yield skipping("on_predict_batch_end")


def reset_means_directly(module: Any) -> Iterator[Replacement]:
    """`train_on_batch` resets each mean, and Keras's checked assignments take a millisecond."""
    original = module.Mean.reset_state

    def is_plain_scalar(variable: Any) -> bool:
        return (
            type(variable) is backend.Variable
            and type(variable._value) is resource_variable_ops.ResourceVariable
            and not variable.shape.rank
        )

    @functools.wraps(original)
    def reset_state(self: Any) -> None:
        variables = self.total, self.count
        is_eager = tf.executing_eagerly() and not in_stateless_scope()
        if not is_eager or not all(map(is_plain_scalar, variables)):
            original(self)
            return
        for variable in variables:
            zero = constant_op.constant(0, variable._value.dtype)
            resource_variable_ops.assign_variable_op(variable._value.handle, zero)

    yield replacing(module.Mean, "reset_state", reset_state)
