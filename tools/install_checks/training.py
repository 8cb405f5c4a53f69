"""Runs in an installed place: trains on the device, and compares with TensorFlow's CPU kernels."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import anygpu
from anygpu.tensorflow.loading.startup import plugin, status

keras, layers = tf.keras, tf.keras.layers  # tf_keras if TF_USE_LEGACY_KERAS is set


def recurrent() -> Any:
    return keras.Sequential([keras.Input((5, 4)), layers.LSTM(8), layers.Dense(1)])


def residual() -> Any:
    image = keras.Input((6, 6, 4))
    branch = layers.BatchNormalization()(layers.Conv2D(4, 3, padding="same")(image))
    features = layers.GlobalAveragePooling2D()(layers.ReLU()(layers.Add()([image, branch])))
    return keras.Model(image, layers.Dense(1)(features))


def losses(build: Callable[[], Any], device: str) -> Any:
    random = np.random.default_rng(0)
    with tf.device(device):
        model = build()
        weights = model.get_weights()
        model.set_weights([random.normal(0, 0.3, x.shape) if x.ndim > 1 else x for x in weights])
        model.compile(keras.optimizers.SGD(0.05), "mse", jit_compile="GPU" in device)
        inputs = random.normal(size=(16, *model.input_shape[1:])).astype("float32")
        targets = inputs.reshape(16, -1)[:, -4:].sum(1, keepdims=True)
        return model.fit(inputs, targets, 8, epochs=3, shuffle=False, verbose=0).history["loss"]


def check_training(build: Callable[[], Any]) -> None:
    expected, before = losses(build, "/CPU:0"), plugin.devices[0].launches
    actual = losses(build, "/GPU:0")
    assert plugin.devices[0].launches > before, "nothing ran on the device"
    assert actual[-1] < actual[0], actual
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
    print(f"{build.__name__} network: the loss fell from {actual[0]:.4f} to {actual[-1]:.4f}")


def check_xla() -> None:
    x = tf.constant([1.0, 2.0, 3.0])
    doubled = tf.function(lambda x: x * 2, jit_compile=True)(x)
    assert doubled.device.endswith("GPU:0") and doubled.numpy().tolist() == [2, 4, 6]

    from tensorflow.compiler.tf2xla.python import xla

    sliced = tf.function(lambda x: xla.dynamic_slice(x, [1], [2]), jit_compile=True)
    for attempt in (lambda: xla.dynamic_slice(x, [1], [2]), lambda: sliced(x)):
        try:
            assert attempt().numpy().tolist() == [2, 3]
        except tf.errors.OpError as error:
            assert "only XLA implements XlaDynamicSlice" in error.message, error.message
    with tf.device("/CPU:0"):
        assert xla.dynamic_slice(x, [1], [2]).numpy().tolist() == [2, 3]


if __name__ == "__main__":
    assert "site-packages" in Path(anygpu.__file__).parts, anygpu.__file__
    assert plugin and tf.config.list_logical_devices("GPU"), "TensorFlow did not load anygpu"
    batches, starved = iter(tf.data.Dataset.range(3).prefetch(2)), time.monotonic() + 11
    next(batches)  # the others now wait for so long that TensorFlow would log it
    check_xla()
    for name in sys.argv[1:]:
        check_training({"recurrent": recurrent, "residual": residual}[name])
    time.sleep(max(starved - time.monotonic(), 0))
    next(batches)
    assert not status.patches.failed + status.patches.skipped, vars(status.patches)
    python = ".".join(map(str, sys.version_info[:2]))
    version = sys.modules[keras.Model.__module__.partition(".")[0]].__version__
    print(f"passed: {sys.platform}, Python {python}, TensorFlow {tf.__version__}, Keras {version}")
