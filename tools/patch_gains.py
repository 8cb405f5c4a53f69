"""Print what each speed patch gains on the work that it is for. Arguments choose patches.

The work is built twice, with the patch and without it, and the two run in alternation. A figure is
the median of the process's CPU time, so it means something only on an OpenCL CPU device.
"""

from __future__ import annotations

import contextlib
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from keras.src.legacy import backend as legacy_backend
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context

from anygpu.tensorflow.loading.startup import status

Work = Callable[[], object]
ROUNDS = 9


def noise(*shape: int) -> tf.Tensor:
    return tf.constant(np.random.default_rng(0).random(shape, np.float32))


def tokens(count: int, *shape: int) -> tf.Tensor:
    return tf.constant(np.random.default_rng(0).integers(1, count, shape, np.int32))


def small_model() -> keras.Model:
    model = keras.Sequential([keras.layers.Dense(50, "relu"), keras.layers.Dense(2)])
    model.compile("rmsprop", "mse", metrics=["mae"])
    return model


def fit(from_dataset: bool = False) -> Work:
    model, x, y = small_model(), noise(256, 100).numpy(), noise(256, 2).numpy()
    if from_dataset:
        dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(1)
        return lambda: model.fit(dataset, shuffle=False, verbose=0)
    return lambda: model.fit(x, y, batch_size=1, verbose=0)


def eager_updates() -> Work:
    model, optimizer = small_model(), keras.optimizers.Adam()
    model.build((None, 100))
    gradients = [noise(*x.shape) for x in model.weights]
    return lambda: [optimizer.apply(gradients, model.weights) for _ in range(10)]


def sums() -> Work:
    x = noise(4, 4)
    return lambda: [float(tf.reduce_sum(x, (0, 1))) for _ in range(300)]


def first_epoch() -> Work:
    x, y = noise(100, 100).numpy(), noise(100, 2).numpy()
    return lambda: small_model().fit(x, y, verbose=0)


def train_on_batch() -> Work:
    model, x, y = small_model(), noise(8, 100), noise(8, 2)
    return lambda: [model.train_on_batch(x, y) for _ in range(30)]


def gradient_of(function: Callable[[tf.Tensor], tf.Tensor]) -> Callable[[tf.Tensor], tf.Tensor]:
    def gradient(x: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tape.gradient(y, x)

    return gradient


def eager_layer(kind: type) -> Work:
    gradient, x = gradient_of(kind(32)), noise(4, 50, 8)
    return lambda: gradient(x).numpy()


def traced(function: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor) -> Work:
    graph = tf.function(function, autograph=False)
    return lambda: [graph(x).numpy() for _ in range(3)]


def saved_lstm() -> Work:
    """Only stock tf_keras writes the marks that the patch removes."""
    script = """if True:
        import sys, tensorflow as tf, tf_keras
        module = tf.Module()
        layer = tf_keras.layers.LSTM(32)
        layer.build((None, 50, 8))
        module.weights = layer.weights
        module.__call__ = tf.function(lambda x: layer(x), [tf.TensorSpec([4, 50, 8])])
        tf.saved_model.save(module, sys.argv[1])
    """
    with tempfile.TemporaryDirectory() as folder:
        stock = {**os.environ, "ANYGPU_VISIBLE_DEVICES": "-1"}
        subprocess.run([sys.executable, "-c", script, folder], env=stock, check=True)
        return traced(tf.saved_model.load(folder), noise(4, 50, 8))


def ctc_loss() -> Work:
    labels = tokens(20, 16, 10)
    return traced(gradient_of(lambda x: keras.losses.ctc(labels, x)), noise(16, 50, 20))


def batch_cost(backend: ModuleType) -> Work:
    labels, lengths = tf.Variable(tokens(19, 16, 10), trainable=False), tf.ones([16, 1], tf.int32)
    layer = keras.layers.GRU(20, return_sequences=True)

    def cost(x: tf.Tensor) -> tf.Tensor:
        return backend.ctc_batch_cost(labels, tf.nn.softmax(layer(x)), 50 * lengths, 10 * lengths)

    return traced(gradient_of(cost), noise(16, 50, 8))


def equalization() -> Work:
    return traced(keras.layers.Equalization(), 255 * noise(8, 64, 64, 1))


def embedding(package: ModuleType, optimizer: str) -> Work:
    layers = package.layers
    model = package.Sequential(
        [layers.Embedding(1000, 16), layers.GlobalAveragePooling1D(), layers.Dense(1)]
    )
    model.compile(optimizer, "mse")
    # The number of distinct tokens varies, as it does in text.
    x, y = tokens(1000, 1024, 20).numpy(), noise(1024, 1).numpy()
    return lambda: model.fit(x, y, batch_size=32, verbose=0)


WORK: dict[str, Callable[[], Work]] = {
    "trace_lookup": fit,
    "direct_ops": sums,
    "small_reads": sums,
    "eager_updates": eager_updates,
    "next_batch": functools.partial(fit, from_dataset=True),
    "array_batches": fit,
    "short_batch": first_epoch,
    "unread_logs": fit,
    "metric_reset": train_on_batch,
    "eager_rnn": functools.partial(eager_layer, keras.layers.LSTM),
    "legacy_eager_lstm": functools.partial(eager_layer, tf_keras.layers.LSTM),
    "legacy_eager_gru": functools.partial(eager_layer, tf_keras.layers.GRU),
    "saved_loops": saved_lstm,
    "ctc_scan": ctc_loss,
    "ctc_labels": functools.partial(batch_cost, legacy_backend),
    "legacy_ctc_labels": functools.partial(batch_cost, tf_keras.backend),
    "equalization": equalization,
    "sparse_rmsprop": functools.partial(embedding, keras, "rmsprop"),
    "legacy_sparse_gradients": functools.partial(embedding, tf_keras, "adam"),
}


@contextlib.contextmanager
def state(name: str, is_on: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for owner, attribute, original, _ in () if is_on else status.patches.replaced[name]:
            stack.enter_context(mock.patch.object(owner, attribute, original))
        # That patch acts when the context is made, which is too early here.
        context.ensure_initialized()
        wraps = name == "direct_ops" and not is_on
        pywrap_tfe.TFE_ContextSetRunEagerOpAsFunction(context.context()._handle, wraps)
        yield


def measure(name: str) -> tuple[float, float]:
    """Seconds without the patch, and with it."""
    works, seconds = {}, {False: [], True: []}
    for is_on in seconds:
        with state(name, is_on):
            works[is_on] = WORK[name]()
            works[is_on](), works[is_on]()
    for _ in range(ROUNDS):
        for is_on, work in works.items():
            with state(name, is_on):
                start = time.process_time()
                work()
                seconds[is_on].append(time.process_time() - start)
    return statistics.median(seconds[False]), statistics.median(seconds[True])


if __name__ == "__main__":
    for chosen in sys.argv[1:] or WORK:
        off, on = measure(chosen)
        print(f"{chosen:24}{off * 1e3:8.1f} ms without{on * 1e3:8.1f} ms with{off / on:7.2f}x")
        sys.stdout.flush()
