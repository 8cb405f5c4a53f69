"""Ops that order or select elements, within functions and gradients."""

from __future__ import annotations

import keras
import numpy as np
import pytest
import tensorflow as tf
from against_cpu import assert_as_on_the_cpu, noise, with_gradients

from anygpu.runtime.counters import counters

GPU = "/GPU:1"


def test_no_program_is_compiled_for_a_count(plugin, programs):
    def check(count):
        flags = np.random.default_rng(count).permutation(97) < count
        with tf.device(GPU):
            np.testing.assert_array_equal(tf.where(flags.astype(np.int8)), np.argwhere(flags))

    check(30)
    assert len(programs) == 2
    for count in range(31, 50):
        check(count)
    assert len(programs) == 2


def test_counts_that_repeat_are_not_planned_again(plugin):
    def check(seed):
        flags = np.random.default_rng(seed).permutation(97) < 20
        with tf.device(GPU):
            np.testing.assert_array_equal(tf.where(flags.astype(np.int8)), np.argwhere(flags))
        return counters.plans

    assert check(0) == check(1)


def test_a_function_goes_on_with_the_sizes_that_data_gives(plugin):
    @tf.function
    @with_gradients
    def both(x):
        low, high = tf.dynamic_partition(x, tf.cast(x[:, 0] > 0, tf.int32), 2)
        return tf.boolean_mask(x, x[:, 1] > 0) * 2, low + 1, tf.reduce_mean(high, 0)

    assert_as_on_the_cpu(GPU, lambda: both(tf.constant(noise(100, 3))))


def test_integers_are_stitched_by_indices_that_are_data(plugin):
    @tf.function
    def inverse(x):
        return tf.cast(tf.dynamic_stitch([tf.argsort(x)], [tf.range(100)]), x.dtype) + x

    assert_as_on_the_cpu(GPU, lambda: inverse(tf.constant(noise(100))))


def test_the_causal_mask_of_keras_is_never_stored(plugin, programs):
    layer = keras.layers.MultiHeadAttention(1, 2)

    @tf.function(input_signature=[tf.TensorSpec([1, None, None])])
    def masked(x):
        return tf.where(layer._compute_causal_mask(x), x, 0.0)

    with tf.device(GPU):
        np.testing.assert_array_equal(masked(noise(1, 70, 70)), np.tril(noise(1, 70, 70)))
    assert [len(program.kernels) for program in programs] == [1]


@pytest.mark.slow
def test_long_rows_and_their_gradients(gpu):
    @tf.function
    @with_gradients
    def both(x):
        ordered = tf.sort(x)
        found = tf.searchsorted(ordered, x[:, :50])
        return ordered, found, tf.math.top_k(x, 3000), tf.math.cumprod(1 + x[:, :99] / 9, 1)

    assert_as_on_the_cpu(gpu, lambda: both(tf.constant(noise(2, 70_001))), 1e-4)
