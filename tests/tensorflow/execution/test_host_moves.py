"""Slices and stacks of int32 tensors, which the shim repeats without Python, against NumPy."""

from __future__ import annotations

import numpy as np
import pytest
import tensorflow as tf

from anygpu.tensorflow.execution import fallback

pytestmark = pytest.mark.usefixtures("plugin")
# Each takes the library and a tensor of shape [3, 4, 5].
WORK = {
    "an element": lambda _, x: x[1, -1, 2],
    "another": lambda _, x: x[2, 0, 2],
    "all": lambda _, x: x[...],
    "steps": lambda _, x: x[::-1, None, 1:, ::2],
    "nothing": lambda _, x: x[:, 2:2],
    "scalars": lambda m, x: m.stack([x[0, 0, 0], x[0, 0, 1], x[0, 0, 0]]),
    "rows": lambda m, x: m.stack([x[2], x[0]]),
    "columns": lambda m, x: m.stack([x[0], x[1]], -1),
    "empty": lambda m, x: m.stack([x[:0], x[:0]], 1),
    "parts": lambda m, x: tf.unstack(x, axis=1) if m is tf else list(x.swapaxes(0, 1)),
}


def numbers(seed, *shape):
    return np.random.default_rng(seed).integers(-(2**31), 2**31, shape, np.int32)


@pytest.mark.parametrize("name", WORK)
def test_a_plan_serves_other_values(name, monkeypatch):
    monkeypatch.setattr(fallback, "run", None)
    for x in (numbers(0, 3, 4, 5), numbers(1, 3, 4, 5)):
        actual = np.array(WORK[name](tf, tf.constant(x)))
        np.testing.assert_array_equal(actual, WORK[name](np, x), strict=True)


@pytest.mark.parametrize("shape", [(40, 30), (300, 300)], ids=["many moves", "many elements"])
def test_large_work_goes_to_the_cpus_kernel(shape):
    x = numbers(0, *shape)
    np.testing.assert_array_equal(tf.constant(x)[:, ::2], x[:, ::2])


def test_indices_of_64_bits():
    x = numbers(0, 5)
    for k in range(5):
        assert tf.constant(x)[tf.constant(k, tf.int64)] == x[k]


def test_bad_input_raises_each_time():
    x = tf.constant([1, 2, 3])
    for _ in range(2):
        with pytest.raises(tf.errors.InvalidArgumentError, match="out of bounds"):
            x[3]
        with pytest.raises(tf.errors.InvalidArgumentError, match="Shapes of all inputs"):
            tf.raw_ops.Pack(values=[x, x[:2]])
