"""Keras's attention over long sequences."""

from __future__ import annotations

import keras
import tensorflow as tf
from against_cpu import assert_as_on_the_cpu, noise, with_gradients

from anygpu.compiler.passes import chunked_attention


def step(length):
    layer = keras.layers.MultiHeadAttention(2, 4, kernel_initializer=keras.initializers.HeNormal(1))
    layer.build((1, length, 8), (1, length, 8))
    attend = with_gradients(
        lambda x: layer(x, x, use_causal_mask=True), lambda: [layer.weights[0].value]
    )
    return tf.function(attend)(tf.constant(noise(1, length, 8)))


def test_chunks_give_the_values_of_the_cpu(plugin, monkeypatch):
    monkeypatch.setattr(chunked_attention, "LARGEST_WHOLE", 1 << 16)
    assert_as_on_the_cpu("/GPU:0", lambda: step(333))


def test_no_square_of_scores_is_stored(plugin):
    length, memory = 6000, tf.config.experimental
    memory.reset_memory_stats("GPU:0")
    before = memory.get_memory_info("GPU:0")["current"]
    with tf.device("/GPU:0"):
        step(length)
    assert 0 < memory.get_memory_info("GPU:0")["peak"] - before < 4 * length**2 / 2
