"""Each model of `keras.applications`, with random weights and small images.

In float32, batch norm over so few values amplifies rounding until some ReLUs take the other side,
which moves the gradients by percents. In float64 none does, so there every weight must agree.
"""

from __future__ import annotations

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.linalg import norm

pytestmark = pytest.mark.slow
MODELS = [name for name, x in vars(keras.applications).items() if inspect.isfunction(x)]
SIDES = {"Inception": 107, "Xception": 71}


@pytest.fixture
def float64():
    floatx, policy = keras.config.floatx(), keras.config.dtype_policy()
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    yield
    keras.config.set_floatx(floatx)
    keras.config.set_dtype_policy(policy)


def trained(name, device):
    """The loss, each variable's change in one step, and the logits after it."""
    side = next((size for start, size in SIDES.items() if name.startswith(start)), 64)
    images = np.random.default_rng(0).uniform(0, 255, (4, side, side, 3))
    images = images.astype(keras.config.floatx())
    keras.utils.set_random_seed(1)
    with tf.device(device):
        options = {"weights": None, "include_top": False, "pooling": "avg"}
        body = getattr(keras.applications, name)(input_shape=images.shape[1:], **options)
        model = keras.Model(body.input, keras.layers.Dense(5)(body.output))
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.SGD(0.01, global_clipnorm=1), loss)
        before, first = model.get_weights(), model.train_on_batch(images, np.arange(4))
        changes = [(x, x.numpy() - old) for x, old in zip(model.weights, before, strict=True)]
        return first, changes, model.predict_on_batch(images)


def both(plugin, name):
    """Pairs of ours and the CPU's."""
    expected, launches = trained(name, "/CPU:0"), plugin.devices[0].launches
    actual = trained(name, "/GPU:0")
    assert plugin.devices[0].launches > launches
    return zip(actual, expected, strict=True)


@pytest.mark.parametrize("name", MODELS)
def test_every_weight_in_float64(plugin, float64, name):
    losses, changes, (logits, expected) = both(plugin, name)
    np.testing.assert_allclose(*losses, rtol=1e-6)
    for (variable, ours), (_, change) in zip(*changes, strict=True):
        # The floor is for a gradient that is 0 in theory, as that of a bias before a batch norm.
        assert norm(ours - change) <= 1e-6 * norm(change) + 1e-12, variable.path
    np.testing.assert_allclose(logits, expected, atol=1e-6 * np.abs(expected).max())


@pytest.mark.parametrize("name", MODELS)
def test_the_whole_in_float32(plugin, name):
    """Some schedules, such as Winograd's, exist only for this type."""
    losses, changes, (logits, expected) = both(plugin, name)
    np.testing.assert_allclose(*losses, rtol=1e-3)
    ours, change = (np.concatenate([y.ravel() for x, y in side if x.trainable]) for side in changes)
    assert norm(ours - change) < 0.1 * norm(change)
    np.testing.assert_allclose(logits, expected, atol=0.02 * np.abs(expected).max())
