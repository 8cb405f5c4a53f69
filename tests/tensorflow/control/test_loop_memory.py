"""Loops that are written to bound memory do bound it."""

from __future__ import annotations

import numpy as np
import pytest
import tensorflow as tf

from anygpu.compiler.loops.blocks import BUDGET

ROWS = 32


def nearest(x, w):
    return tf.map_fn(lambda chunk: tf.reduce_max(chunk @ w, 1), tf.reshape(x, [-1, ROWS, 8]))


def accumulated_gradient(x, w):
    total = tf.zeros_like(w)
    for start in tf.range(0, tf.shape(x)[0], ROWS):
        with tf.GradientTape() as tape:
            tape.watch(w)
            loss = tf.reduce_mean(tf.nn.relu(tf.slice(x, [start, 0], [ROWS, 8]) @ w) ** 2)
        total += tape.gradient(loss, w)
    return total


@pytest.mark.parametrize("function", [nearest, accumulated_gradient])
def test_the_peak_stays_within_the_budget(gpu, function):
    """All at once, the products would take 68 and 106 MB. The second length is symbolic."""
    noise = np.random.default_rng(0).normal
    w, traced = noise(size=(8, 10_000)).astype("f4"), tf.function(function)
    for iterations in (53, 83):
        x = noise(size=(iterations * ROWS, 8)).astype("f4")
        with tf.device("/CPU:0"):
            expected = function(tf.constant(x), tf.constant(w))
        with tf.device(gpu):
            given = tf.identity(x), tf.identity(w)
            tf.config.experimental.reset_memory_stats(gpu[1:])
            before = tf.config.experimental.get_memory_info(gpu[1:])["current"]
            actual = traced(*given).numpy()
        assert tf.config.experimental.get_memory_info(gpu[1:])["peak"] - before < 1.5 * BUDGET
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)
