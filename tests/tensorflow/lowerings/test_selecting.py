"""Ops that order or select elements, within functions and gradients."""

from __future__ import annotations

import keras
import numpy as np
import pytest
import tensorflow as tf
from against_cpu import assert_as_on_the_cpu, noise, with_gradients

import anygpu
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


@pytest.mark.parametrize(
    ("read", "shape", "is_clustered"),
    [
        (tf.reduce_max, [None], True),
        (lambda at: [tf.reduce_min(at, 0), tf.reduce_min(at, -2, keepdims=True)], [None], True),
        (lambda at: tf.reduce_max(at, 1), [None], False),
        (lambda at: [tf.reduce_max(at), tf.reduce_min(at)], [None], False),
        (lambda at: [tf.reduce_max(at), at], [None], False),
        (lambda at: tf.reduce_max(at, 0), [None, 1], False),
    ],
    ids=["last", "first", "each", "both", "fetched", "matrix"],
)
def test_an_extreme_position_needs_no_count(plugin, read, shape, is_clustered):
    function = tf.function(lambda x: read(tf.where(x)), [tf.TensorSpec(shape)])
    for values in ([0, 2, 0, np.nan, -0.0], [0, 0, 0], [], [0.5]):
        x = np.array(values, np.float32).reshape(-1, *shape[1:])
        with tf.device("/CPU:0"):
            expected = read(tf.where(x))
        with tf.device(GPU), anygpu.profile() as report:
            actual = function(x)
        tf.nest.map_structure(np.testing.assert_array_equal, actual, expected)
    assert any("Where" in x.ops for x in report.kernels) != is_clustered


def test_the_last_position_in_a_loop_that_data_ends(plugin):
    @tf.function
    def cleared(x):
        while tf.reduce_sum(x) > 5:
            x *= tf.cast(tf.range(6, dtype=tf.int64) < tf.reduce_max(tf.where(x > 0)), x.dtype)
        return x

    with tf.device(GPU):
        result = cleared(tf.constant([1.0, 0, 3, 4, 0, 2]))
    np.testing.assert_array_equal(result, [1, 0, 3, 0, 0, 0])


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
