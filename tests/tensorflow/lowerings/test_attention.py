"""Attention as layers and scripts write it, against TensorFlow's CPU kernels."""

from __future__ import annotations

import keras
import numpy as np
import pytest
import tensorflow as tf
from against_cpu import assert_as_on_the_cpu, noise, with_gradients

from anygpu.compiler import launches

LENGTH, OTHER = 75, 44
IS_REAL = np.arange(LENGTH) >= np.array([[0], [40]])  # some causal rows have no key


def _of_layer(layer, call):
    x, y = tf.constant(noise(2, LENGTH, 8)), tf.constant(noise(2, OTHER, 8))
    call(layer, x[:, :1], y[:, :1], np.ones((2, 1, 1), bool))
    layer.set_weights([noise(*w.shape) for w in layer.get_weights()])
    mask = np.broadcast_to(IS_REAL[:, None], (2, LENGTH, LENGTH))
    variables = [w if isinstance(w, tf.Variable) else w.value for w in layer.trainable_weights]
    return with_gradients(lambda x, y: call(layer, x, y, mask), lambda: variables[:1]), x, y


def _causal(layer, x, _, mask):
    return layer(x, x, attention_mask=mask, use_causal_mask=True, training=True)


def multi_head():
    return _of_layer(keras.layers.MultiHeadAttention(2, 4), _causal)


def with_dropout():
    return _of_layer(keras.layers.MultiHeadAttention(2, 4, dropout=0.2, seed=1), _causal)


def legacy():
    return _of_layer(pytest.importorskip("tf_keras").layers.MultiHeadAttention(2, 4), _causal)


def _of_images(layer):
    """The softmax is over two axes. The second image's first row of pixels sees no key."""
    x, y = tf.constant(noise(2, 6, 7, 8)), tf.constant(noise(2, 9, 5, 8))
    layer(x[:, :1, :1], y[:, :1, :1])
    layer.set_weights([noise(*w.shape) for w in layer.get_weights()])
    mask = noise(2, 6, 7, 9, 5) > -0.3
    mask[1, 0] = False
    return with_gradients(lambda x, y: layer(x, y, attention_mask=mask, training=True)), x, y


def images():
    return _of_images(keras.layers.MultiHeadAttention(2, 4, dropout=0.2, seed=1))


def legacy_images():
    layers = pytest.importorskip("tf_keras").layers
    return _of_images(layers.MultiHeadAttention(2, 4, attention_axes=(1, 2)))


def grouped_across():
    return _of_layer(keras.layers.GroupQueryAttention(4, 4, 2), lambda f, x, y, _: f(x, y))


def learned_scale():
    return _of_layer(keras.layers.Attention(use_scale=True), lambda f, x, y, _: f([x, y]))


def with_bias():
    def attend(q, k, v, bias):
        return keras.ops.dot_product_attention(q, k, v, bias, is_causal=True)

    shapes = [(2, LENGTH, 3, 5), (2, OTHER, 3, 5), (2, OTHER, 3, 5), (1, 3, LENGTH, OTHER)]
    return with_gradients(attend), *(tf.constant(noise(*x)) for x in shapes)


def multiplied_mask():
    """As GPT-2 is usually written."""

    def attend(x):
        q, k, v = tf.unstack(tf.transpose(tf.reshape(x, (2, LENGTH, 3, 2, 4)), (2, 0, 3, 1, 4)))
        seen = tf.cast(tf.range(LENGTH)[:, None] >= tf.range(LENGTH), tf.float32)
        scores = tf.matmul(q, k, transpose_b=True) / 2 * seen - 1e4 * (1 - seen)
        weights = tf.nn.experimental.stateless_dropout(tf.nn.softmax(scores + 1e-9), 0.1, [1, 2])
        return tf.reshape(tf.transpose(weights @ v, (0, 2, 1, 3)), (2, LENGTH, 8))

    return with_gradients(attend), tf.constant(noise(2, LENGTH, 24))


def shared_bias():
    """As T5 is usually written: the layers' gradients by one bias are added up."""

    def attend(x, bias):
        for _ in range(2):
            x = tf.nn.softmax(tf.matmul(x, x, transpose_b=True) + bias) @ x
        return x

    return (
        with_gradients(attend),
        tf.constant(noise(2, OTHER, 6)),
        tf.constant(noise(2, OTHER, OTHER)),
    )


def one_token():
    shapes = [(2, 1, 3, 5), (2, LENGTH, 3, 5), (2, LENGTH, 3, 5)]
    mask = IS_REAL[:, None, None]
    attend = lambda q, k, v: keras.ops.dot_product_attention(q, k, v, mask=mask)  # noqa: E731
    return attend, *(tf.constant(noise(*x)) for x in shapes)


@pytest.fixture
def passes(monkeypatch):
    works, describe = [], launches.attention_work
    monkeypatch.setattr(launches, "attention_work", lambda *x: works.append(x) or describe(*x))
    return works


SLOW = (multi_head, legacy, grouped_across, learned_scale, with_bias, multiplied_mask, shared_bias)


@pytest.mark.parametrize(
    ("make", "gpu"),
    [
        (with_dropout, "/GPU:0"),
        pytest.param(with_dropout, "/GPU:1", marks=pytest.mark.slow),
        *(pytest.param(x, "/GPU:0", marks=pytest.mark.slow) for x in (*SLOW, one_token)),
        pytest.param(images, "/GPU:0", marks=pytest.mark.slow),
        pytest.param(legacy_images, "/GPU:1", marks=pytest.mark.slow),
    ],
)
def test_fused_attention_gives_the_values_of_the_cpu(plugin, passes, make, gpu):
    def step():
        function, *inputs = make()
        return tf.function(function)(*inputs)

    assert_as_on_the_cpu(gpu, step)
    assert len(passes) >= 3 or make is one_token


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["/GPU:0", "/GPU:1"])
def test_lengths_and_batches_may_change(plugin, gpu):
    def attend(q, k, lengths):
        mask = tf.sequence_mask(lengths, tf.shape(k)[1])[:, None, None]
        return keras.ops.dot_product_attention(q, k, k, mask=mask, is_causal=True)

    def steps():
        shape = tf.TensorSpec([None, None, 2, 4])
        signature = [shape, shape, tf.TensorSpec([None], tf.int32)]
        step = tf.function(with_gradients(attend), input_signature=signature)
        sizes = [(3, 64, 64), (5, 70, 45), (6, 131, 160), (1, 33, 97), (3, 128, 32)]
        return [step(noise(n, t, 2, 4), noise(n, s, 2, 4), tf.range(n) * 20) for n, t, s in sizes]

    assert_as_on_the_cpu(gpu, steps)


@pytest.mark.slow
def test_mixed_precision_stays_within_its_rounding(plugin):
    def step():
        layer = keras.layers.MultiHeadAttention(2, 4, dropout=0.2, seed=1, dtype="mixed_float16")
        function, *inputs = _of_layer(layer, _causal)
        return tf.function(function)(*inputs)

    assert_as_on_the_cpu("/GPU:0", step, 2**-8)


@pytest.mark.slow
def test_images_in_mixed_precision_are_as_exact_as_on_the_cpu(plugin, passes):
    """TensorFlow rounds each step of this softmax to float16, so float32 is the reference."""

    def results(device, policy):
        with tf.device(device):
            function, *inputs = _of_images(keras.layers.MultiHeadAttention(2, 4, dtype=policy))
            return [np.asarray(x, float) for x in tf.nest.flatten(tf.function(function)(*inputs))]

    runs = [("/CPU:0", "float32"), ("/CPU:0", "mixed_float16"), ("/GPU:0", "mixed_float16")]
    for exact, stock, ours in zip(*(results(*x) for x in runs), strict=True):
        assert np.linalg.norm(ours - exact) <= 1.5 * np.linalg.norm(stock - exact)
    assert len(passes) >= 3


@pytest.mark.slow
def test_the_sizes_of_images_may_change(plugin, passes):
    def steps():
        layer = keras.layers.MultiHeadAttention(2, 4)
        layer.build((None, None, None, 8), (None, None, None, 8))
        layer.set_weights([noise(*w.shape) for w in layer.get_weights()])
        signature = [tf.TensorSpec([None, None, None, 8])]
        step = tf.function(with_gradients(lambda x: layer(x, x)), input_signature=signature)
        return [step(noise(*x, 8)) for x in [(3, 6, 7), (5, 9, 11), (6, 13, 5), (3, 7, 7)]]

    assert_as_on_the_cpu("/GPU:0", steps)
    assert len(passes) >= 6


def test_no_square_of_scores_is_stored(plugin):
    length, memory = 3000, tf.config.experimental
    attend = with_gradients(lambda x: keras.ops.dot_product_attention(x, x, x, is_causal=True))
    memory.reset_memory_stats("GPU:0")
    before = memory.get_memory_info("GPU:0")["current"]
    with tf.device("/GPU:0"):
        tf.function(attend)(tf.constant(noise(1, length, 2, 4)))
    assert 0 < memory.get_memory_info("GPU:0")["peak"] - before < length**2 / 4
