"""The work that `eager.py` times.

A case returns a function, which gives how often it did the work, and a result that it has read from
the device. So no work is left in a queue.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

Case = Callable[[], tuple[int, float]]
_REPEATS = 200
_NUMBERS = np.linspace(0, 1, 16, dtype=np.float32)


def _repeated(work: Callable[[], object]) -> Case:
    def run() -> tuple[int, float]:
        for _ in range(_REPEATS):
            result = work()
        return _REPEATS, float(np.sum(np.asarray(result)))

    return run


def op() -> Case:
    a, b = tf.constant(_NUMBERS), tf.constant(_NUMBERS + 1)
    return _repeated(lambda: a * b)


def constant() -> Case:
    return _repeated(lambda: tf.constant(_NUMBERS))


def read() -> Case:
    x = tf.constant(_NUMBERS)
    return _repeated(lambda: float(tf.reduce_sum(x)))


def function() -> Case:
    weights, x = tf.Variable(np.outer(_NUMBERS, _NUMBERS)), tf.constant(_NUMBERS[None])
    layer = tf.function(lambda x: tf.tanh(x @ weights + 1))
    return _repeated(lambda: layer(x))


def stack() -> Case:
    """No length comes twice, so whatever a new one costs is in every call."""
    items = [tf.constant(_NUMBERS)]

    def run() -> tuple[int, float]:
        for _ in range(50):
            items.append(items[-1] + 1)
            stacked = tf.stack(items)
        return 50, float(stacked[-1, -1])

    return run


class _CartPole:
    """The pole and cart of Barto, Sutton and Anderson (1983), in Euler steps of 20 ms."""

    def __init__(self, random: np.random.Generator) -> None:
        self.state = random.uniform(-0.05, 0.05, 4).astype(np.float32)

    def push(self, is_rightward: bool) -> bool:
        """Returns whether the pole still stands."""
        _, speed, angle, spin = self.state.tolist()
        sine, cosine = math.sin(angle), math.cos(angle)
        thrust = ((10 if is_rightward else -10) + 0.05 * spin**2 * sine) / 1.1
        turning = (9.8 * sine - cosine * thrust) / (0.5 * (4 / 3 - 0.1 * cosine**2 / 1.1))
        rates = [speed, thrust - 0.05 * turning * cosine / 1.1, spin, turning]
        self.state = self.state + 0.02 * np.array(rates, np.float32)
        return abs(self.state[0]) < 2.4 and abs(self.state[2]) < math.radians(12)


def actor_critic() -> Case:
    """An eager call of the model for each step, and a tape and an update for each episode."""
    random, inputs = np.random.default_rng(0), keras.Input((4,))
    hidden = keras.layers.Dense(128, "relu")(inputs)
    heads = keras.layers.Dense(2, "softmax")(hidden), keras.layers.Dense(1)(hidden)
    model = keras.Model(inputs, heads)
    model.set_weights([random.normal(0, 0.1, x.shape) for x in model.weights])
    optimizer, huber = keras.optimizers.Adam(1e-3), keras.losses.Huber()

    def episode() -> tuple[int, float]:
        world, steps, stands = _CartPole(random), [], True
        with tf.GradientTape() as tape:
            while stands and len(steps) < 200:
                chances, value = model(tf.expand_dims(tf.convert_to_tensor(world.state), 0))
                action = int(random.random() < np.squeeze(chances)[1])
                steps.append((tf.math.log(chances[0, action]), value[0, 0]))
                stands = world.push(bool(action))
            returns = np.cumsum(0.99 ** np.arange(len(steps)))[::-1]
            returns = ((returns - returns.mean()) / returns.std()).tolist()
            loss = 0
            for (log_chance, value), gained in zip(steps, returns, strict=True):
                loss += -log_chance * (gained - value)
                loss += huber(tf.expand_dims(value, 0), tf.expand_dims(gained, 0))
        weights = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return len(steps), float(loss)

    return episode
