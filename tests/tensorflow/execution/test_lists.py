"""Eager ops on lists of tensors, against TensorFlow's CPU kernels."""

import numpy as np
import pytest
import tensorflow as tf

from anygpu.runtime.counters import counters

OPS = {
    "stack": lambda xs, axis: [tf.stack(xs, axis)],
    "concat": lambda xs, axis: [tf.concat(xs, axis)],
    "add_n": lambda xs, _: [tf.add_n(xs)],
    "unstack": lambda xs, axis: tf.unstack(tf.stack(xs, axis), axis=axis),
    "split": lambda xs, axis: tf.split(tf.concat(xs, axis), len(xs), axis),
}


def tensors(shapes, dtype=np.float32):
    random = np.random.default_rng(len(shapes))
    return [random.uniform(0, 100, shape).astype(dtype) for shape in shapes]


def agree(gpu, function, arrays, *more):
    results = []
    for device in (gpu, "/CPU:0"):
        with tf.device(device):
            results.append([x.numpy() for x in function(list(map(tf.constant, arrays)), *more)])
    for ours, stock in zip(*results, strict=True):
        np.testing.assert_array_equal(ours, stock, strict=True)


@pytest.mark.parametrize("name", OPS)
def test_a_longer_list_or_another_shape_builds_nothing(gpu, name):
    def whole_numbers(shapes):  # whose sums are exact in any order
        return [x.round() for x in tensors(shapes)]

    agree(gpu, OPS[name], whole_numbers([(3,)] * 2), 0)
    before = counters.kernels_built, counters.kernels_loaded
    cases = [
        ((1,), 0),
        ((37,), -1),
        ((5, 1, 33), 1),
        ((3, 7, 2), -1),
        ((3, 9000), 1),
        ((70, 130), 0),
    ]
    for count, (shape, axis) in zip((70, 16, 15, 8, 3, 9), cases, strict=True):
        agree(gpu, OPS[name], whole_numbers([shape] * count), axis)
    assert (counters.kernels_built, counters.kernels_loaded) == before


@pytest.mark.parametrize("dtype", [np.float32, np.bool_, np.float16, np.complex64])
def test_pieces_of_any_length_and_type(gpu, dtype):
    lengths = np.random.default_rng(0).integers(0, 40, 90).tolist()
    lengths[:2] = 0, 5

    def joined_and_split(xs):
        whole = tf.concat(xs, 1)
        return [whole, *tf.split(whole, [0, -1, *lengths[2:]], 1)]

    arrays = tensors([(3, n, 2) for n in lengths])
    agree(gpu, joined_and_split, [(x - x * (x < 50)).astype(dtype) for x in arrays])


def test_a_tensor_may_be_in_a_list_twice_and_a_sum_keeps_its_sign(gpu):
    agree(gpu, lambda xs: [tf.stack(xs * 9), 1 / tf.add_n(xs * 9)], [np.float32(-0.0)])
