"""Training for long, to see whether host or device memory keeps growing."""

from __future__ import annotations

import gc
import os
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from anygpu.settings import settings

_READINGS = 10
MEGABYTE = 1 << 20
# What the host's heap may swing by. A driver's compiler, which each model calls, swings it most.
_HOST_SLACK = {"step": 24 * MEGABYTE, "model": 64 * MEGABYTE}
_ACTIVATIONS = ("relu", "tanh", "gelu", "elu", "softplus")
_OPTIMIZERS = ("sgd", "adam", "rmsprop")


class Memory(NamedTuple):
    host: int  # resident bytes
    in_use: int  # by tensors
    reserved: int  # from the driver


Show = Callable[[str, int, Memory], None]  # a reading, after so many steps or models


def _memory() -> Memory:
    import psutil
    import tensorflow as tf

    from anygpu.tensorflow.loading.startup import plugin

    gc.collect()
    host = psutil.Process().memory_info().rss
    if plugin is None:
        return Memory(host, 0, 0)
    in_use = tf.config.experimental.get_memory_info("GPU:0")["current"]
    return Memory(host, in_use, plugin.devices[0].reserved)


def _stepper() -> Callable[[int], Any]:
    """Its batches have more shapes than the shim keeps plans for."""
    import keras
    import tensorflow as tf

    layers, random = keras.layers, np.random.default_rng(0)
    stack = [layers.Embedding(50, 16), layers.GRU(16), layers.Dropout(0.1), layers.Dense(1)]
    model = keras.Sequential([keras.Input([None], dtype="int32"), *stack])
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    signature = [(tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([None, 1]))]
    train = tf.function(model.train_step, input_signature=signature)

    def step(number: int) -> Any:
        shape = random.integers(2, 37, 2) if number else (36, 36)
        words = random.integers(50, size=shape, dtype=np.int32)
        return train((words, (words[:, -1:] / 50).astype(np.float32)))["loss"]

    return step


def _model(number: int) -> Any:
    import keras

    width, activation = 8 + number % 7, _ACTIVATIONS[number % len(_ACTIVATIONS)]
    hidden = [keras.layers.Dense(width, activation) for _ in range(1 + number % 2)]
    model = keras.Sequential([keras.Input([12]), *hidden, keras.layers.Dense(1)])
    model.compile(_OPTIMIZERS[number % len(_OPTIMIZERS)], "mse")
    rows = np.random.default_rng(number).normal(size=[16, 12]).astype(np.float32)
    loss = model.train_on_batch(rows, rows[:, :1])
    keras.backend.clear_session(free_memory=False)
    return loss


def _faults(
    unit: str, count: int, work: Callable[[int], Any], allowance: int, show: Show
) -> list[str]:
    """The first half fills the caches. `allowance` is the bytes that each iteration may keep."""
    readings, marks = {}, {-(-count * k // _READINGS) for k in range(1, _READINGS + 1)}
    for done in range(1, count + 1):
        loss = work(done - 1)
        if done in marks:
            if not np.isfinite(loss):
                return [f"the loss is {float(loss)} at {unit} {done}"]
            readings[done] = _memory()
            show(unit, done, readings[done])
    middle = min(done for done in readings if 2 * done >= count)
    grown = Memory(*(b - a for a, b in zip(readings[middle], readings[count], strict=True)))
    limits = Memory(_HOST_SLACK[unit] + allowance * (count - middle), 16 << 10, 0)
    names = ("host memory", "the tensors", "the device's reserved memory")
    return [
        f"{name} grew by {growth} bytes in the last {count - middle} {unit}s"
        for name, growth, limit in zip(names, grown, limits, strict=True)
        if growth > limit
    ]


def faults(steps: int, models: int, show: Show) -> list[str]:
    # With a warm cache, a driver could load its compiler late, which would look like a leak.
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, ANYGPU_CACHE_DIR=empty),
    ):
        settings.cache_clear()
        found = _faults("step", steps, _stepper(), 0, show)
        found += _faults("model", models, _model, MEGABYTE, show)
    settings.cache_clear()
    return found
