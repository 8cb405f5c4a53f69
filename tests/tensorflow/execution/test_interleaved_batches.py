"""Chains of dilated convolutions, which TensorFlow writes with `SpaceToBatchND`, at open sizes."""

from __future__ import annotations

import pytest
import tensorflow as tf
from against_cpu import assert_as_on_the_cpu, noise, with_gradients

LARGEST_KERNEL = 100_000  # characters


def residual_chain(channels, rates, rank=2):
    filters = [noise(*[3] * rank, channels, channels) / channels for _ in rates]

    def function(x):
        for weights, rate in zip(filters, rates, strict=True):
            x = tf.nn.relu(x + tf.nn.convolution(x * 0.5, weights, 1, "SAME", dilations=rate))
        return x

    return function


@pytest.mark.parametrize(
    ("channels", "side", "wrap"),
    [(4, 7, lambda x: x), pytest.param(64, 30, with_gradients, marks=pytest.mark.slow)],
    ids=["direct", "winograd"],
)
def test_any_batch_size_shares_one_small_program(gpu, programs, channels, side, wrap):
    def work():
        spec = tf.TensorSpec([None, side, side, channels])
        step = tf.function(wrap(residual_chain(channels, [2, 2, 4])), [spec])
        return [step(noise(rows, side, side, channels)) for rows in (3, 2, 4)]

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
