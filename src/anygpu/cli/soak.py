"""`anygpu soak`: train for long, and fail if host or device memory keeps growing."""

from __future__ import annotations

import argparse
import gc
import importlib.util
import os
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from anygpu.cli.common import best_device
from anygpu.cli.main import CommandError, positive
from anygpu.settings import settings

_READINGS = 10
_MEGABYTE = 1 << 20
# What the host's heap may swing by. A driver's compiler, which each model calls, swings it most.
_HOST_SLACK = {"step": 24 * _MEGABYTE, "model": 64 * _MEGABYTE}
_ACTIVATIONS = ("relu", "tanh", "gelu", "elu", "softplus")
_OPTIMIZERS = ("sgd", "adam", "rmsprop")


class _Memory(NamedTuple):
    host: int  # resident bytes
    in_use: int  # by tensors
    reserved: int  # from the driver


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=positive, default=100_000, help="over changing shapes")
    parser.add_argument("--models", type=positive, default=200, help="to build, train and drop")
    parser.add_argument("--stock", action="store_true", help="run without anygpu, to compare")


def _memory() -> _Memory:
    import psutil
    import tensorflow as tf

    from anygpu.tensorflow.loading.startup import plugin

    gc.collect()
    host = psutil.Process().memory_info().rss
    if plugin is None:
        return _Memory(host, 0, 0)
    in_use = tf.config.experimental.get_memory_info("GPU:0")["current"]
    return _Memory(host, in_use, plugin.devices[0].reserved)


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


def _faults(unit: str, count: int, work: Callable[[int], Any], allowance: int) -> list[str]:
    """The first half fills the caches. `allowance` is the bytes that each iteration may keep."""
    readings, marks = {}, {-(-count * k // _READINGS) for k in range(1, _READINGS + 1)}
    print(f"{unit + 's':>8} {'host MB':>10} {'tensors kB':>12} {'reserved MB':>12}")
    for done in range(1, count + 1):
        loss = work(done - 1)
        if done in marks:
            if not np.isfinite(loss):
                return [f"the loss is {float(loss)} at {unit} {done}"]
            readings[done] = _memory()
            host, in_use, reserved = (x / _MEGABYTE for x in readings[done])
            print(f"{done:8} {host:10.1f} {in_use * 1024:12.1f} {reserved:12.1f}", flush=True)
    middle = min(done for done in readings if 2 * done >= count)
    grown = _Memory(*(b - a for a, b in zip(readings[middle], readings[count], strict=True)))
    limits = _Memory(_HOST_SLACK[unit] + allowance * (count - middle), 16 << 10, 0)
    names = ("host memory", "the tensors", "the device's reserved memory")
    return [
        f"{name} grew by {growth} bytes in the last {count - middle} {unit}s"
        for name, growth, limit in zip(names, grown, limits, strict=True)
        if growth > limit
    ]


def run(options: argparse.Namespace) -> int:
    if not all(map(importlib.util.find_spec, ("tensorflow", "keras", "psutil"))):
        raise CommandError("the soak needs more packages: pip install tensorflow keras psutil")
    os.environ["ANYGPU_VISIBLE_DEVICES"] = "-1" if options.stock else best_device()[1]
    os.environ["KERAS_BACKEND"] = "tensorflow"
    settings.cache_clear()
    importlib.import_module("tensorflow").get_logger().setLevel("ERROR")  # each model is a retrace
    from anygpu.tensorflow.loading.startup import plugin

    if plugin is None and not options.stock:
        raise CommandError("TensorFlow did not take the device; `anygpu doctor` says why")
    # With a warm cache, a driver could load its compiler late, which would look like a leak.
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, ANYGPU_CACHE_DIR=empty),
    ):
        settings.cache_clear()
        faults = _faults("step", options.steps, _stepper(), 0)
        faults += _faults("model", options.models, _model, _MEGABYTE)
    settings.cache_clear()
    if faults:
        raise CommandError("; ".join(faults))
    print("Memory stayed within its limits.")
    return 0
