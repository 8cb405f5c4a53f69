"""The table's models in plain Keras, on seeded synthetic data.

Every column of TensorFlow starts from the same weights, so their losses can be compared.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from anygpu.tensorflow.benchmark import models as shared
from anygpu.tensorflow.benchmark.models import Batch


class Workload(NamedTuple):
    model: keras.Model
    step: Callable[[int], float]  # from the step's number to its loss


def _random() -> np.random.Generator:
    return np.random.default_rng(0)


def _from_logits() -> keras.Loss:
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def _on_batches(
    model: keras.Model,
    optimizer: str | keras.Optimizer,
    loss: keras.Loss,
    batches: Sequence[Batch],
    xla: bool,
) -> Workload:
    model.compile(optimizer, loss, jit_compile=xla)
    return Workload(model, lambda k: float(model.train_on_batch(*batches[k % len(batches)])))


def _shared(name: str, size: int, xla: bool) -> Workload:
    recipe = shared.MODELS[name]
    batches = recipe.batches(_random(), size)
    return _on_batches(recipe.build(), recipe.optimizer, recipe.loss(), batches, xla)


def tiny_fit(size: int, xla: bool) -> Workload:
    hidden = [layers.Dense(width, "relu") for width in (50, 15)]
    model = keras.Sequential([keras.Input([714]), *hidden, layers.Dense(2)])
    model.compile(keras.optimizers.RMSprop(1e-4), _from_logits(), jit_compile=xla)
    ((x, y),) = shared.labelled((714,), 2)(_random(), 256 * size)
    fit = functools.partial(model.fit, x, y, size, shuffle=False, verbose=0)
    return Workload(model, lambda _: fit().history["loss"][-1])


def _sine(is_traced: bool, size: int, xla: bool) -> Workload:
    """It predicts a wave's next point."""
    wave = np.tile(np.sin(np.arange(201, dtype=np.float32) / 4)[:, None], (size, 1, 1))
    past, following = tf.constant(wave[:, :-1]), tf.constant(wave[:, 1:])
    recurrent = layers.LSTM(50, return_sequences=True)
    model = keras.Sequential([keras.Input([200, 1]), recurrent, layers.Dense(1)])
    optimizer, weights = keras.optimizers.Adam(), model.trainable_weights
    optimizer.build(weights)

    def train() -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(past) - following) ** 2)
        optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    step = tf.function(train, jit_compile=xla) if is_traced else train
    return Workload(model, lambda _: float(step()))


def masked_lstm(size: int, xla: bool) -> Workload:
    """Each batch is padded to its longest text."""
    random, recipe, batches = _random(), shared.MODELS["text_lstm"], []
    for longest in (250, 315, 380, 445):
        lengths = random.integers(longest // 10, longest, (size, 1))
        lengths[0] = longest
        words = random.integers(1, 1000, (size, longest)) * (np.arange(longest) < lengths)
        batches.append((words, random.integers(2, size=size).astype(np.float32)))
    return _on_batches(recipe.build(), recipe.optimizer, recipe.loss(), batches, xla)


def _rows(reader: Callable[[], keras.Layer], size: int, xla: bool) -> Workload:
    stack = [keras.Input([28, 28]), reader(), layers.BatchNormalization(), layers.Dense(10)]
    batches = shared.labelled((28, 28), 10)(_random(), size)
    return _on_batches(keras.Sequential(stack), "sgd", _from_logits(), batches, xla)


def ctc_reader(size: int, xla: bool) -> Workload:
    x = image = keras.Input([160, 32, 1])
    for width in (32, 64):
        x = layers.MaxPooling2D()(layers.Conv2D(width, 3, padding="same", activation="relu")(x))
    x = layers.Dense(128, "relu")(layers.Reshape([40, 512])(x))
    for _ in range(2):
        x = layers.Bidirectional(layers.LSTM(128, return_sequences=True))(x)
    random = _random()
    lines = random.random((size, 160, 32, 1), np.float32)
    batch = (lines, random.integers(1, 27, (size, 8), np.int32))
    model = keras.Model(image, layers.Dense(27)(x))
    return _on_batches(model, "adam", keras.losses.CTC(), [batch], xla)


def _application(name: str, size: int, xla: bool) -> Workload:
    model = getattr(keras.applications, name)(weights=None, classifier_activation=None)
    for layer in model.layers:
        if isinstance(layer, layers.Dropout):
            layer.rate = 0.0  # XLA would draw other masks
    batches = shared.labelled((224, 224, 3), 1000)(_random(), size)
    if name.startswith("EfficientNet"):  # it scales its own input
        batches = [(255 * x, y) for x, y in batches]
    # At the usual rate, an untrained deep model's losses part by rounding alone within two steps.
    return _on_batches(model, keras.optimizers.SGD(1e-4), _from_logits(), batches, xla)


def _unet_level(x: keras.KerasTensor, width: int, *deeper: int) -> keras.KerasTensor:
    def two_convolutions(y: keras.KerasTensor) -> keras.KerasTensor:
        for _ in range(2):
            y = layers.Conv2D(width, 3, padding="same", activation="relu")(y)
        return y

    x = two_convolutions(x)
    if not deeper:
        return x
    inner = layers.Conv2DTranspose(width, 2, 2)(_unet_level(layers.MaxPooling2D()(x), *deeper))
    return two_convolutions(layers.Concatenate()([x, inner]))


def unet(size: int, xla: bool) -> Workload:
    image = keras.Input([128, 128, 3])
    model = keras.Model(image, layers.Conv2D(1, 1)(_unet_level(image, 32, 64, 128, 256)))
    images = _random().random((size, 128, 128, 3), np.float32)
    batch = (images, (images[..., :1] > 0.5).astype(np.float32))
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    return _on_batches(model, "adam", loss, [batch], xla)


# Each takes the batch size, and whether to use XLA.
MODELS: dict[str, Callable[[int, bool], Workload]] = {
    "wide_mlp": functools.partial(_shared, "wide_mlp"),
    "tiny_fit": tiny_fit,
    "sine_eager": functools.partial(_sine, False),
    "sine_traced": functools.partial(_sine, True),
    "masked_lstm": masked_lstm,
    "rows_lstm": functools.partial(_rows, lambda: layers.LSTM(64)),
    "rows_cell": functools.partial(_rows, lambda: layers.RNN(layers.LSTMCell(64))),
    "rows_gru": functools.partial(_rows, lambda: layers.Bidirectional(layers.GRU(128))),
    "ctc_reader": ctc_reader,
    "transformer": functools.partial(_shared, "transformer"),
    "resnet50": functools.partial(_application, "ResNet50"),
    "mobilenet_v2": functools.partial(_application, "MobileNetV2"),
    "efficientnet_b0": functools.partial(_application, "EfficientNetB0"),
    "unet": unet,
}
