"""Constants on their way to the device, and small results on their way back."""

from __future__ import annotations

import numpy as np
import pytest
import tensorflow as tf
from speed_patches import needs_speed_patches, without
from tensorflow.python.eager import context

from anygpu.tensorflow.api.nodes import NUMERIC_TYPES

pytestmark = pytest.mark.usefixtures("plugin")
TYPES = [tf.as_dtype(x) for x in sorted(NUMERIC_TYPES)]
SHAPES = [(), (1,), (3,), (0, 2), (2, 1, 3), (300, 301)]


@pytest.mark.parametrize("dtype", TYPES, ids=lambda x: x.name)
def test_a_constant_comes_back_as_from_the_cpu(gpu, dtype):
    for shape in SHAPES:
        given = (np.arange(np.prod(shape)).reshape(shape) % 7 + 1).astype(dtype.as_numpy_dtype)
        with tf.device("/CPU:0"):
            expected = tf.constant(given).numpy()
        with tf.device(gpu):
            tensor = tf.constant(given)
        assert dtype == tf.int32 or tensor.backing_device.endswith(gpu[1:])
        for actual in (tensor.numpy(), tensor.numpy()):
            assert type(actual) is type(expected)
            np.testing.assert_array_equal(actual, expected, strict=True)
        with tf.device("/CPU:0"):  # TensorFlow's own copy
            np.testing.assert_array_equal(tf.identity(tensor).numpy(), expected, strict=True)


def test_changing_an_array_changes_no_tensor():
    given = np.ones(4, np.float32)
    tensor = tf.constant(given)
    given[:] = 2
    tensor.numpy()[:] = 3
    tensor.__array__().shape = (2, 2)
    assert tensor.numpy().tolist() == [1] * 4


@needs_speed_patches
def test_a_small_tensor_is_read_by_one_op_that_no_tape_sees(monkeypatch):
    from anygpu.tensorflow.patches.speed import reads

    ops, execute = [], reads.pywrap_tfe.TFE_Py_Execute
    with tf.GradientTape() as tape:
        tape.watch(x := tf.constant(3.0))
        y = x * x
        with monkeypatch.context() as patch:
            patch.setattr(
                reads.pywrap_tfe, "TFE_Py_Execute", lambda *a: ops.append(a[2]) or execute(*a)
            )
            assert (float(y), int(y), bool(y), f"{y:.1f}") == (9, 9, True, "9.0")
    assert ops == [reads.READ_OP] and tape.gradient(y, x) == 6


def test_a_read_raises_a_failed_check_as_tensorflows_own_does():
    def failures():
        table = tf.constant([1.0, 2.0, 3.0])
        tf.gather(table, tf.constant([0], tf.int64))  # the first call would wait for its check
        spoiled = tf.gather(table, tf.constant([7], tf.int64))
        for _ in range(2):
            with pytest.raises(tf.errors.InvalidArgumentError) as caught:
                spoiled.numpy()
            yield caught.value.message[caught.value.message.index("[anygpu") :].partition("]")[0]
        assert table.numpy().tolist() == [1, 2, 3]

    with without("small_reads"):
        expected = list(failures())
    assert list(failures()) == expected


def test_reads_in_asynchronous_mode_and_while_tracing():
    x = tf.constant([1.0, 2.0])
    with context.execution_mode(context.ASYNC):
        assert (x * 2).numpy().tolist() == [2, 4]
    y = x * 3
    assert tf.function(lambda: x + float(y.numpy()[1]))().numpy().tolist() == [7, 8]
