"""The four models whose training steps the GPU schedules are held to, as plain Keras."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from anygpu.ir.dtypes import Array

if TYPE_CHECKING:  # `anygpu inspect` lists the names without Keras's long import
    import keras

Batch: TypeAlias = tuple[Array, Array]  # inputs and labels


class Model(NamedTuple):
    batch_size: int
    build: Callable[[], keras.Model]
    optimizer: str
    batches: Callable[[np.random.Generator, int], list[Batch]]
    is_binary: bool = False

    def loss(self) -> keras.Loss:
        from keras import losses

        kind = losses.BinaryCrossentropy if self.is_binary else losses.SparseCategoricalCrossentropy
        return kind(from_logits=True)


def _resnet50() -> keras.Model:
    import keras

    return keras.applications.ResNet50(weights=None, classifier_activation=None)


def _wide_mlp() -> keras.Model:
    import keras

    hidden = [keras.layers.Dense(4096, "relu") for _ in range(2)]
    return keras.Sequential([keras.Input([784]), *hidden, keras.layers.Dense(10)])


def _text_lstm() -> keras.Model:
    import keras

    layers, words = keras.layers, keras.Input([None], dtype="int64")
    x = layers.Bidirectional(layers.LSTM(64))(layers.Embedding(1000, 64, mask_zero=True)(words))
    return keras.Model(words, layers.Dense(1)(layers.Dense(64, "relu")(x)))


def _transformer() -> keras.Model:
    import keras

    layers, words = keras.layers, keras.Input([128], dtype="int32")
    x = layers.Embedding(2000, 256)(words)
    for _ in range(2):
        normal = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(4, 64)(normal, normal, use_causal_mask=True)
        x += layers.Dense(256)(layers.Dense(1024, "gelu")(layers.LayerNormalization()(x)))
    return keras.Model(words, layers.Dense(2000)(x))


def labelled(
    shape: tuple[int, ...], classes: int
) -> Callable[[np.random.Generator, int], list[Batch]]:
    """One batch of noise between 0 and 1."""
    return lambda random, size: [
        (random.random((size, *shape), np.float32), random.integers(classes, size=size, dtype="i4"))
    ]


def _texts(random: np.random.Generator, size: int) -> list[Batch]:
    """The second length makes the step symbolic, as padding to each batch's longest text does."""
    labels = random.integers(2, size=size).astype(np.float32)
    return [(random.integers(1, 1000, (size, length)), labels) for length in (250, 350)]


def _next_tokens(random: np.random.Generator, size: int) -> list[Batch]:
    tokens = random.integers(2000, size=(size, 129), dtype=np.int32)
    return [(tokens[:, :-1], tokens[:, 1:])]


MODELS = {
    "resnet50": Model(32, _resnet50, "sgd", labelled((224, 224, 3), 1000)),
    "wide_mlp": Model(1024, _wide_mlp, "adam", labelled((784,), 10)),
    "text_lstm": Model(64, _text_lstm, "adam", _texts, is_binary=True),
    "transformer": Model(16, _transformer, "adamw", _next_tokens),
}
