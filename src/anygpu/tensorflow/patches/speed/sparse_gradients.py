"""Optimizer steps for an embedding's gradient, in forms whose sizes do not depend on data.

`Unique` and `Where` would each end a plan, and make the host wait in the middle of a step.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from anygpu.tensorflow.patches.speed.catalog import ADDITIVE_OPTIMIZERS
from anygpu.tensorflow.patches.targets import Replacement, replacing


def divide_without_a_branch(module: Any) -> Iterator[Replacement]:
    """Keras 3 divides slices by a tensor under a `cond`, to find the rows that give 0 / 0.

    With a positive epsilon RMSprop has none.
    """
    optimizer = module.RMSprop
    original = optimizer.update_step

    @functools.wraps(original)
    def update_step(self: Any, gradient: Any, variable: Any, learning_rate: Any) -> None:
        is_sparse = isinstance(gradient, tf.IndexedSlices)
        if not (is_sparse and isinstance(self.epsilon, float) and self.epsilon > 0):
            original(self, gradient, variable, learning_rate)
            return
        slot, rho = self._get_variable_index(variable), self.rho
        rate, values = (tf.cast(x, variable.dtype) for x in (learning_rate, gradient.values))

        def slices(values: Any) -> Any:
            return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)

        def decayed(average: Any, factor: Any, added: Any) -> Any:
            result = factor * tf.convert_to_tensor(average) + tf.convert_to_tensor(slices(added))
            self.assign(average, result)
            return result

        spread = decayed(self._velocities[slot], rho, (1 - rho) * tf.square(values))
        if self.centered:
            spread -= tf.square(decayed(self._average_gradients[slot], rho, (1 - rho) * values))
        change = rate * values / tf.sqrt(tf.gather(spread, gradient.indices) + self.epsilon)
        if self.momentum > 0:
            self.assign_sub(variable, decayed(self._momentums[slot], self.momentum, change))
        else:
            self.assign_sub(variable, slices(change))

    yield replacing(optimizer, "update_step", update_step)


def sum_duplicates_in_place(module: Any) -> Iterator[Replacement]:
    """tf_keras drops repeated indices. Here the first of each gets the sum, and the rest zeros."""
    optimizer = module._BaseOptimizer
    original = optimizer._deduplicate_sparse_grad

    def summed(gradient: Any) -> Any:
        indices, count = gradient.indices, tf.size(gradient.indices)
        # Counted from 1, since a gather that may ignore an index out of range gives 0 for it.
        positions = tf.range(1, count + 1)
        first = tf.math.unsorted_segment_min(positions, indices, gradient.dense_shape[0])
        values = tf.math.unsorted_segment_sum(gradient.values, tf.gather(first, indices) - 1, count)
        return tf.IndexedSlices(values, indices, gradient.dense_shape)

    @functools.wraps(original)
    def deduplicate(self: Any, grads: Any) -> Any:
        # `functools.wraps` would give a script's own method the `__module__` of a known one.
        if getattr(self.update_step, "__globals__", {}).get("__name__") not in ADDITIVE_OPTIMIZERS:
            return original(self, grads)
        return [
            summed(x)
            if isinstance(x, tf.IndexedSlices) and x.dense_shape is not None
            else original(self, [x])[0]
            for x in grads
        ]

    yield replacing(optimizer, "_deduplicate_sparse_grad", deduplicate)
