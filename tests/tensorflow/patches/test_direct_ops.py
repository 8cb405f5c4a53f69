"""Eager ops that run directly, against the same ops in the functions that TensorFlow would make."""

from __future__ import annotations

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from speed_patches import needs_speed_patches
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context

pytestmark = [pytest.mark.usefixtures("plugin"), needs_speed_patches]
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@contextlib.contextmanager
def wrapped():
    pywrap_tfe.TFE_ContextSetRunEagerOpAsFunction(context.context()._handle, True)
    try:
        yield
    finally:
        pywrap_tfe.TFE_ContextSetRunEagerOpAsFunction(context.context()._handle, False)


def is_wrapped():
    with pytest.raises(tf.errors.InvalidArgumentError) as caught:
        tf.reshape(X, [5])
    return "__wrapped__" in caught.value.message


def on(device, work, *arguments):
    with tf.device(device):
        return work(*arguments)


def seeded():
    tf.random.set_seed(1)
    draws = [tf.random.uniform([3], seed=seed) for seed in (None, 2, 2)]
    tf.random.set_seed(None)
    return draws


def list_from_the_cpu():
    items = on("CPU:0", lambda: tf.raw_ops.TensorListFromTensor(tensor=X, element_shape=[3]))
    return tf.raw_ops.TensorListStack(
        input_handle=items, element_shape=[3], element_dtype="float32"
    )


def table():
    entries = tf.lookup.KeyValueTensorInitializer(np.int64([1, 2]), np.float32([5, 7]))
    return tf.lookup.StaticHashTable(entries, -1).lookup(tf.constant(np.int64([2, 3]))) * 2


def prefetched():
    rows = tf.data.Dataset.from_tensor_slices(X)
    return [x * 2 for x in rows.apply(tf.data.experimental.prefetch_to_device("GPU:0"))]


def branch():
    first, second = (tf.function(f).get_concrete_function(X) for f in (tf.sin, tf.negative))
    return tf.raw_ops.If(
        cond=False, input=[X], Tout=["float32"], then_branch=first, else_branch=second
    )


WORK = {
    "from the CPU": lambda: on("CPU:0", tf.constant, X) * 2,
    "to the CPU": lambda: on("CPU:0", tf.multiply, tf.constant(X) * 2, 3),
    "between devices": lambda: on("GPU:1", tf.identity, tf.constant(X) * 2),
    "int32 from the device": lambda: tf.reshape(X, tf.cast(tf.constant([3.0, 2.0]), tf.int32)),
    "int32 to a function": lambda: tf.function(tf.ones)(tf.cast(tf.constant([3.0]), tf.int32)),
    "int32 to the device": lambda: tf.gather(X, tf.shape(X)[:1] - 1),
    "an int32 variable": lambda: tf.Variable([1, 2]).assign_add([3, 4]) + 0,
    "a variable on the CPU": lambda: on("CPU:0", tf.Variable, X).assign_add(tf.constant(X)) * 2,
    "a variable elsewhere": lambda: on("CPU:0", tf.gather, tf.Variable(X), [1]),
    "strings": lambda: tf.strings.to_number(tf.identity(tf.strings.as_string(X))),
    "Python": lambda: tf.py_function(lambda x: x * float(x[1, 1]), [X], tf.float32),
    "an optional": lambda: tf.experimental.Optional.from_value(tf.constant(X)).get_value(),
    "ragged": lambda: tf.ragged.constant([[1.0], [2.0, 3.0]]).flat_values * 2,
    **{x.__name__: x for x in (seeded, list_from_the_cpu, table, prefetched, branch)},
}


def test_ops_are_direct():
    assert not is_wrapped()
    with wrapped():
        assert is_wrapped()


@pytest.mark.parametrize("name", WORK)
def test_results_have_the_same_values_and_devices(name):
    def results():
        return [(x.device, x.dtype, x.numpy().tolist()) for x in tf.nest.flatten(WORK[name]())]

    with wrapped():
        expected = results()
    assert results() == expected
