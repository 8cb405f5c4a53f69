"""Chains of dilated convolutions, which TensorFlow writes with `SpaceToBatchND`, at open sizes."""

from __future__ import annotations

import pytest
import tensorflow as tf
from against_cpu import assert_as_on_the_cpu, noise, with_gradients

SLOW = pytest.mark.slow
LARGEST_KERNEL = 100_000  # characters


def residual_chain(channels, rates, rank):
    filters = [noise(*[3] * rank, channels, channels) / channels for _ in rates]

    def function(x):
        for weights, rate in zip(filters, rates, strict=True):
            x = tf.nn.relu(x + tf.nn.convolution(x * 0.5, weights, 1, "SAME", dilations=rate))
        return x

    return function


@pytest.mark.parametrize(
    ("declared", "sides", "wrap"),
    [
        pytest.param([7, 7, 4], [(7, 7)] * 3, lambda x: x, id="batches"),
        pytest.param([None, 4], [(21,), (32,), (18,)], lambda x: x, id="lengths"),
        pytest.param([30, 30, 64], [(30, 30)] * 3, with_gradients, id="winograd", marks=SLOW),
        pytest.param(
            [None, None, 64], [(31, 30), (29, 32), (40, 27)], with_gradients, id="open", marks=SLOW
        ),
    ],
)
def test_all_sizes_share_one_small_program(gpu, programs, declared, sides, wrap):
    channels = declared[-1]
    function = wrap(residual_chain(channels, [2, 2, 4], len(sides[0])))

    def work():
        step = tf.function(function, [tf.TensorSpec([None, *declared])])
        return [step(noise(n, *x, channels)) for n, x in zip((3, 2, 4), sides, strict=True)]

    assert_as_on_the_cpu(gpu, work)
    (program,) = programs
    assert max(len(kernel.source) for kernel in program.kernels) < LARGEST_KERNEL


def test_a_length_whose_expression_doubles_with_each_layer():
    def function(x):
        for _ in range(24):
            x = tf.concat([x[:, ::2], x[:, 1::2]], 1)
        return x

    def work():
        step = tf.function(function, [tf.TensorSpec([2, None])])
        return step(noise(2, 11))

    assert_as_on_the_cpu("/GPU:1", work)
