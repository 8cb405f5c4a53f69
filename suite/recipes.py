"""Kinds of model that people write for themselves in Keras, and `keras.applications`."""

from __future__ import annotations

import itertools

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from catalog import Step


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def application(name: str) -> Step:
    """Fine-tuning with batch normalisation frozen, as Keras's guide advises.

    Seeded weights can leave the features too small to move the loss, so the first gradients of the
    head and of the body are compared too, each at its own scale.
    """
    side = 139 if name.startswith("Inception") else 96
    body = getattr(keras.applications, name)(
        input_shape=(side, side, 3), weights=None, include_top=False, pooling="avg"
    )
    for layer in body.layers:
        layer.trainable = not isinstance(layer, layers.BatchNormalization)
    model = keras.Model(body.input, layers.Dense(5)(body.output))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(1e-3, 0.9, global_clipnorm=1), loss)
    images, numbers = 128 + 50 * _normal(8, side, side, 3), itertools.count()

    def step() -> object:
        loss = model.train_on_batch(images, np.arange(8) % 5)
        if next(numbers):
            return loss
        *rest, head = (x.numpy().ravel() for x in model.optimizer.momentums if x.ndim > 1)
        return loss, head, np.concatenate(rest)

    return step


def segmentation() -> Step:
    x = image = keras.Input((96, 96, 3))
    skipped = []
    for width in (16, 32, 64):
        for _ in range(2):
            x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(width, 3, 1, "same")(x)))
        skipped.append(x)
        x = layers.MaxPooling2D()(x)
    for skip in reversed(skipped):
        x = layers.Conv2DTranspose(skip.shape[-1], 2, 2)(x)
        x = layers.Concatenate()([x, skip])
        x = layers.Conv2D(skip.shape[-1], 3, padding="same", activation="relu")(x)
    model = keras.Model(image, layers.Conv2D(3, 1, activation="softmax")(x))
    model.compile("adam", "sparse_categorical_crossentropy")
    images = _normal(8, 96, 96, 3)
    return lambda: model.train_on_batch(images, images.argmax(-1))


def diffusion() -> Step:
    """A denoiser's training step with a moving average of its weights."""
    noisy, level = keras.Input((32, 32, 3)), keras.Input((1, 1, 1))
    angles = level * np.geomspace(1, 1000, 16, dtype="float32")
    clock = layers.Dense(64, "swish")(keras.ops.concatenate([keras.ops.sin(angles), angles], -1))
    x = skip = layers.Conv2D(64, 3, padding="same")(noisy)
    for _ in range(2):
        y = keras.ops.silu(layers.GroupNormalization(8)(x + clock))
        x = layers.AveragePooling2D(2)(x + layers.Conv2D(64, 3, padding="same")(y))
    x += layers.MultiHeadAttention(2, 32)(x, x)
    x = layers.UpSampling2D(4, interpolation="bilinear")(x)
    model = keras.Model([noisy, level], layers.Conv2D(3, 3, padding="same")(x + skip))
    optimizer, seeds = keras.optimizers.AdamW(1e-4, use_ema=True), keras.random.SeedGenerator(1)
    images = tf.constant(_normal(16, 32, 32, 3))

    @tf.function
    def step() -> tf.Tensor:
        levels = keras.random.uniform((16, 1, 1, 1), seed=seeds)
        noise = keras.random.normal(images.shape, seed=seeds)
        with tf.GradientTape() as tape:
            guess = model([images * tf.cos(levels) + noise * tf.sin(levels), levels])
            loss = tf.reduce_mean(tf.square(guess - noise))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    return lambda: step().numpy()


def audio() -> Step:
    """Each batch of clips has a length of its own."""
    model = keras.Sequential(
        [
            keras.Input((None,)),
            layers.MelSpectrogram(512, 160, sampling_rate=16000, num_mel_bins=64),
            layers.Permute((2, 1)),
            layers.LayerNormalization(),
            layers.Conv1D(128, 5, 2, activation="relu"),
            layers.Bidirectional(layers.GRU(64)),
            layers.Dense(8, "softmax"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy")
    lengths = itertools.cycle(np.random.default_rng(0).integers(8000, 24000, 60).tolist())
    clips = _normal(16, 24000)
    return lambda: [
        model.train_on_batch(clips[:, :n], np.arange(16) % 8) for n in itertools.islice(lengths, 3)
    ]


def gan() -> Step:
    down = [layers.Conv2D(x, 5, 2, "same", activation="leaky_relu") for x in (32, 64, 128)]
    critic = keras.Sequential([keras.Input((32, 32, 3)), *down, layers.Flatten(), layers.Dense(1)])
    up = [layers.Conv2DTranspose(x, 4, 2, "same", activation="tanh") for x in (64, 32, 3)]
    generator = keras.Sequential(
        [keras.Input((64,)), layers.Dense(2048), layers.Reshape((4, 4, 128)), *up]
    )
    optimizers = [keras.optimizers.Adam(1e-4, 0.5, 0.9) for _ in range(2)]
    real, seeds = tf.tanh(_normal(32, 32, 32, 3)), keras.random.SeedGenerator(1)

    @tf.function
    def step() -> list[tf.Tensor]:
        with tf.GradientTape(persistent=True) as tape:
            fake = generator(keras.random.normal((32, 64), seed=seeds))
            mixed = real + keras.random.uniform((32, 1, 1, 1), seed=seeds) * (fake - real)
            with tf.GradientTape() as inner:
                inner.watch(mixed)
                score = critic(mixed)
            slope = tf.norm(tf.reshape(inner.gradient(score, mixed), (32, -1)), axis=1)
            fooled = tf.reduce_mean(critic(fake))
            penalty = 10 * tf.reduce_mean(tf.square(slope - 1))
            losses = [fooled - tf.reduce_mean(critic(real)) + penalty, -fooled]
        for model, optimizer, loss in zip((critic, generator), optimizers, losses, strict=True):
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return losses

    return lambda: np.array(step())


def recommender() -> Step:
    counts = (100_000, 1_000_000)
    ids = [keras.Input((), dtype="int32") for _ in counts]
    user, item = (layers.Embedding(n, 32)(x) for n, x in zip(counts, ids, strict=True))
    hidden = layers.Dense(128, "relu")(layers.Concatenate()([user, item, user * item]))
    model = keras.Model(ids, layers.Dense(1, "sigmoid")(hidden))
    model.compile(keras.optimizers.Adagrad(0.1), "binary_crossentropy", metrics=["auc"])
    rng = np.random.default_rng(0)
    batch = [(rng.zipf(1.1, 4096) % n).astype("int32") for n in counts]
    return lambda: model.train_on_batch(batch, batch[1] % 2)
