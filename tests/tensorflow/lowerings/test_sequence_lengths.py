"""Sequence lengths are data: they select no plan, and each call checks them."""

from __future__ import annotations

import numpy as np
import pytest
import tensorflow as tf

from anygpu.runtime.counters import counters


def reverse(x, lengths):
    return tf.reverse_sequence(x, lengths, seq_axis=1)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [(reverse, np.int32), (reverse, np.int64), (tf.function(reverse, autograph=False), np.int32)],
)
@pytest.mark.parametrize("bad", [4, -1])
def test_each_call_checks_its_lengths_with_one_plan(function, dtype, bad, plugin):
    with tf.device("/GPU:0"):
        x = tf.constant([[1.0, 2, 3], [4, 5, 6]])
        good, other, wrong = (tf.constant(np.array(n, dtype)) for n in ([3, 0], [2, 3], [3, bad]))
        assert function(x, good).numpy().tolist() == [[3, 2, 1], [4, 5, 6]]
        plans = counters.plans
        with pytest.raises(tf.errors.InvalidArgumentError, match=rf"seq_lengths\[1\] is {bad}, "):
            function(x, wrong).numpy()
        assert function(x, other).numpy().tolist() == [[2, 1, 3], [6, 5, 4]]
    assert counters.plans == plans


def test_lengths_that_the_device_computes_are_checked(gpu):
    function = tf.function(lambda x, n: reverse(x, tf.cast(n, tf.int32)), autograph=False)
    with tf.device(gpu), pytest.raises(tf.errors.InvalidArgumentError, match="is 9"):
        function(tf.constant([[1.0, 2, 3], [4, 5, 6]]), tf.constant([9.0, -9.0])).numpy()
