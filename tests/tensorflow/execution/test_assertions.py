"""Assertions on data: they stay in the step's one cluster, and fail as they do on the CPU."""

from __future__ import annotations

import re

import numpy as np
import pytest
import tensorflow as tf

from anygpu.runtime.counters import counters

GOOD = np.arange(1, 13, dtype=np.float32).reshape(3, 4)


def spoiled(*values):
    bad = GOOD.copy()
    bad.flat[1 : 1 + len(values)] = values
    return bad


def several(y):
    tf.debugging.assert_less(y, 1e3, "first")
    with tf.control_dependencies([tf.debugging.assert_positive(y, "second")]):
        return tf.debugging.check_numerics(tf.sqrt(y - 1), "third")


def mixed_data(y):
    data = ["seen", y, y > 3, tf.cast(y, tf.int64), tf.cast(y, tf.float16), tf.reduce_min(y), y[:0]]
    tf.Assert(tf.reduce_min(y) > 0, data, summarize=5)


CHECKS = {
    "numerics": (
        lambda y: tf.debugging.check_numerics(y, "the activations"),
        [spoiled(np.nan), spoiled(-np.inf), spoiled(np.inf, np.nan)],
    ),
    "half numerics": (
        lambda y: tf.raw_ops.CheckNumericsV2(tensor=tf.cast(y, tf.float16), message="half"),
        [spoiled(1e6), spoiled(-1e6, np.nan)],
    ),
    "mixed data": (mixed_data, [spoiled(-2.5), spoiled(-7)[:2]]),
    "text only": (lambda y: tf.Assert(tf.reduce_min(y) > 0, ["no", "data"]), [spoiled(0)]),
    "several": (several, [spoiled(1e4), spoiled(-1), spoiled(0.25)]),
}


def complaint(step, x):
    with pytest.raises(tf.errors.InvalidArgumentError) as caught:
        step(x)
        tf.test.experimental.sync_devices()
    return re.search(r"assertion failed.*|\w[\w ]* : Tensor had.*", caught.value.message)[0]


def stepper(device, check):
    with tf.device(device):
        weights = tf.Variable(np.ones(4, np.float32))

    @tf.function(input_signature=[tf.TensorSpec([None, 4])])
    def step(x):
        with tf.device(device):
            y = x * weights
            check(y)
            weights.assign_add(tf.reduce_sum(y, 0) / 64)

    return step, weights


def assert_fails_as_on_the_cpu(gpu, name):
    check, inputs = CHECKS[name]
    (step, weights), programs = stepper(gpu, check), counters.programs
    for x in inputs:
        assert complaint(step, x) == complaint(stepper("/CPU:0", check)[0], x)
        np.testing.assert_array_equal(weights, 1, "a step that fails updates nothing")
    step(GOOD)
    np.testing.assert_array_equal(weights, 1 + GOOD.sum(0) / 64)
    assert counters.programs - programs == 1


@pytest.mark.parametrize("name", CHECKS)
def test_an_assertion_stays_in_its_cluster(plugin, name):
    assert_fails_as_on_the_cpu("/GPU:1" if name in ("numerics", "mixed data") else "/GPU:0", name)
