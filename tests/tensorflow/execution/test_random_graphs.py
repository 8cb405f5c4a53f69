"""Random graphs of views, broadcasts, casts and reductions, against TensorFlow's CPU kernels.

Every value is a small whole number, so all types and all orders of a sum must agree exactly.
"""

from __future__ import annotations

import math
import random

import numpy as np
import pytest
import tensorflow as tf

from anygpu.ir import dtypes

TYPES = sorted(dtypes.ALL, key=str) + [dtypes.FLOAT32] * 5
SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 17, 19, 33]
MOST_ELEMENTS, STEPS = 3000, 24


def small(x):
    """Back to 0 to 4, so that a bfloat16 holds a sum of 16 products."""
    return x if x.dtype == tf.bool else tf.cast(tf.cast(x, tf.int64) % 5, x.dtype)


def sliced(pick, shape):
    def index(size):
        ends = [pick.choice([None, None, pick.randint(-size, size)]) for _ in range(2)]
        span = slice(*ends, pick.choice([1, 1, 1, 2, 3, -1, -2]))
        is_empty = not range(size)[span] and pick.random() < 0.9
        return (
            pick.randrange(size) if size and pick.random() < 0.1 else np.s_[:] if is_empty else span
        )

    at = tuple(map(index, shape))
    return lambda x, _: x[at]


def reshaped(pick, shape):
    rest, sizes = math.prod(shape), []
    for _ in range(pick.randrange(7)):
        sizes.append(pick.choice([k for k in range(1, 35) if rest % k == 0]))
        rest //= sizes[-1]
    sizes.insert(pick.randint(0, len(sizes)), rest)
    return lambda x, _: tf.reshape(x, sizes)


def like(y, x, shape):
    """The elements of `y`, repeated to fill a shape, in the type of `x`."""
    count = math.prod(shape)
    flat = tf.tile(tf.reshape(tf.cast(y, x.dtype), [-1]), [-(-count // max(math.prod(y.shape), 1))])
    return tf.reshape(flat[:count], shape)


def combined(pick, shape):
    other = [pick.choice([1, size, size]) if size != 1 else pick.choice([1, 3]) for size in shape]
    other = other[pick.randint(0, len(shape)) :]
    function = pick.choice(
        [
            tf.add,
            tf.multiply,
            tf.maximum,
            tf.less,
            tf.not_equal,
            lambda x, y: tf.math.squared_difference(x, y),
            lambda x, y: tf.where(tf.cast(y, tf.bool), x, y),
        ]
    )
    return lambda x, y: small(function(x, like(y, x, other)))


def reduced(pick, shape):
    axes, keep = pick.sample(range(len(shape)), pick.randint(0, min(len(shape), 2))), pick.random()
    count = math.prod(shape[k] for k in axes)
    function = pick.choice([tf.reduce_max, tf.reduce_min]) if count > 30 else tf.reduce_sum
    return lambda x, _: small(function(x, axes, keep < 0.5))


def multiplied(pick, shape):
    other = [pick.choice(SIZES), *shape[-1:]]
    wide = lambda x: tf.cast(x, tf.float32)  # noqa: E731
    return lambda x, y: small(tf.matmul(wide(x), wide(like(y, x, other)), transpose_b=True))


def moved(pick, shape):
    rank, axis = len(shape), pick.randrange(len(shape) or 1)
    order, dtype = pick.sample(range(rank), rank), pick.choice(TYPES)
    widths = [[pick.choice([0, 0, 1, 2]) for _ in range(2)] for _ in shape]
    times = [pick.choice([1, 1, 2]) for _ in shape]
    picks = [pick.randrange(shape[axis] or 1) for _ in range(3)] if shape else []
    return pick.choice(
        [
            lambda x, _: tf.transpose(x, order),
            lambda x, _: tf.transpose(x, order),
            lambda x, _: tf.cast(x, dtype),
            lambda x, _: tf.pad(x, widths),
            lambda x, _: tf.tile(x, times),
            lambda x, _: tf.reverse(x, [axis]),
            lambda x, _: tf.roll(x, 2, axis),
            lambda x, _: tf.gather(x, picks, axis=axis),
            lambda x, y: tf.concat([x, like(y, x, shape), x], axis),
            lambda x, y: tf.stack([like(y, x, shape), x], axis),
        ]
    )


MAKERS = [sliced, reshaped, combined, combined, combined, reduced, multiplied, moved, moved, moved]


def random_graph(seed):
    """The inputs, a function of them, and what the CPU gives. A step that it refuses is dropped."""
    pick, arrays, steps = random.Random(seed), [], []
    for rank in (pick.randrange(4), pick.randint(2, 4), pick.randint(3, 8)):
        shape = [pick.choice(SIZES if rank < 4 else SIZES[:6]) for _ in range(rank)]
        arrays.append(np.random.default_rng(seed).integers(0, 5, shape).astype(pick.choice(TYPES)))
    with tf.device("/CPU:0"):
        values = [tf.constant(x) for x in arrays]
        while len(steps) < STEPS:
            first = pick.randrange(len(values))
            first, second = pick.choice([first, len(values) - 1]), pick.randrange(len(values))
            step = pick.choice(MAKERS)(pick, values[first].shape.as_list())
            try:
                result = step(values[first], values[second])
            except (tf.errors.OpError, TypeError, ValueError):
                continue
            if result.shape.rank <= 8 and result.shape.num_elements() <= MOST_ELEMENTS:
                values.append(result)
                steps.append((step, first, second))
    used = {first for _, first, _ in steps}
    ends = [k for k in range(len(arrays), len(values)) if k not in used]

    def function(*inputs):
        results = list(inputs)
        for step, first, second in steps:
            results.append(step(results[first], results[second]))
        return [results[k] for k in ends]

    return arrays, function, [np.asarray(values[k].numpy()) for k in ends]


def check(seed, gpu, wrap):
    arrays, function, expected = random_graph(seed)
    with tf.device(gpu):
        actual = wrap(function)(*map(tf.constant, arrays))
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(np.asarray(got.numpy()), want, strict=True)


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(k, marks=pytest.mark.slow) for k in range(6, 30))]
)
def test_a_fused_graph_matches_the_cpu(seed, gpu):
    check(seed, gpu, lambda function: tf.function(function, autograph=False))
