"""Data on which the CPU hangs, and float64 on a device without it."""

from __future__ import annotations

import dataclasses

import numpy as np
import pytest
import tensorflow as tf


def test_samplers_end_whatever_their_parameters(gpu):
    odd = np.float32([np.nan, np.inf, -np.inf, -1, 0, 2e-38, 1e-30, 0.5, 3e38])
    first, second = (x.ravel() for x in np.meshgrid(odd, odd))
    seed, shape = [1, 2], [4, len(first)]

    @tf.function(autograph=False)
    def draw(a, b):
        return (
            tf.random.stateless_gamma(shape, seed, a),
            tf.random.stateless_poisson(shape, seed, a, tf.float32),
            tf.random.stateless_binomial(shape, seed, a, b, tf.float32),
        )

    def between(a, b):
        return tf.random.stateless_parameterized_truncated_normal(shape, seed, 0.0, 1.0, a, b)

    with tf.device(gpu):
        counts = [x.numpy() for x in draw(tf.constant(first), tf.constant(second))]
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"minvals.0. is nan"):
            between(first, second).numpy()
        is_range = (first < second) & (np.isfinite(first) | np.isfinite(second))
        low, high = np.where(is_range, first, 0), np.where(is_range, second, 1)
        normal = between(low, high).numpy()
    assert not (np.array(counts) < 0).any()
    assert ((normal >= low) & (normal <= high)).all()


def test_check_numerics_raises_the_message(gpu):
    function = tf.function(lambda x: tf.debugging.check_numerics(tf.math.log(x), "my loss") + 1)
    with tf.device(gpu):
        assert function(tf.constant([1.0])) == 1
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"my loss.*NaN"):
            function(tf.constant([-1.0])).numpy()


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "function"])
def test_without_float64_it_falls_back_unrounded(plugin, fallbacks, monkeypatch, traced):
    profile = dataclasses.replace(plugin.profiles[1], fp64=False)
    monkeypatch.setattr(plugin, "profiles", [plugin.profiles[0], profile])
    monkeypatch.setattr(plugin.devices[1], "profile", profile)
    fine = np.array([1 + 2.0**-40, 3])

    def step(x):
        variable.assign_sub(x)
        return tf.math.squared_difference(x, tf.constant(1, tf.float64))

    with tf.device("/GPU:1"):
        variable = tf.Variable(3 * fine)
        result = (tf.function(step) if traced else step)(tf.constant(fine))
    assert result.numpy().tolist() == [2.0**-80, 4]
    assert variable.numpy().tolist() == (2 * fine).tolist()
    assert fallbacks() == {"AssignSubVariableOp": 1, "SquaredDifference": 1}
