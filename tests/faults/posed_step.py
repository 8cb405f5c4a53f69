"""TensorFlow on a posed card. Each check needs the card that its test names."""

from __future__ import annotations

import os

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.client import device_lib

from anygpu.tensorflow.loading.startup import plugin
from faults import run_checks
from faults.cards import MIB
from faults.layer import driver


def filled(mebibytes):
    return tf.fill([mebibytes * MIB], tf.constant(1, tf.int8))


def check_a_small_card_is_used_well():
    """Of 2 GiB, with a largest allocation of 498.8 MiB."""
    assert filled(480)[-1] == 1
    with pytest.raises(tf.errors.ResourceExhaustedError, match="the largest allocation"):
        filled(499)
    held = [filled(85) for _ in range(12)]
    assert tf.config.experimental.get_memory_info("GPU:0")["current"] // MIB == 1020
    assert plugin.devices[0].reserved <= 1.15 * 1020 * MIB
    with pytest.raises(tf.errors.ResourceExhaustedError, match="other tensors or programs"):
        held += [filled(400), filled(400)]
    assert not driver.spilled_bytes and held[0][-1] == 1
    assert device_lib.list_local_devices()[-1].memory_limit == (2048 - 384) * MIB


def check_an_apu_has_more_than_its_share():
    held = [filled(200) for _ in range(4)]
    assert all(x[-1] == 1 for x in held) and driver.host_bytes and not driver.spilled_bytes


def check_small_work_shares_flushes_and_receipts():
    def counts(number):
        flushes, reads = driver.flushes, driver.reads
        table, index = tf.constant(np.arange(4.0)), tf.constant(np.int64(number % 4))
        assert float(tf.gather(table, index)) == number % 4
        return driver.flushes - flushes, driver.reads - reads

    counts(0)
    # One flush for the uploads and launches, and one for the value, the error record and a receipt.
    assert min(map(counts, range(8))) == (2, 3)


def check_a_reset_reaches_no_checkpoint():
    variable = tf.Variable([1.0, 2.0])
    checkpoint = tf.train.Checkpoint(variable=variable)
    step = tf.function(lambda: variable.assign_add(variable))
    step()
    checkpoint.write("before")
    driver.is_reset = True
    with pytest.raises(tf.errors.OpError, match="the device is lost"):
        step()
        checkpoint.write("after")
    assert not os.path.exists("after.index")
    saved = tf.train.load_variable("before", "variable/.ATTRIBUTES/VARIABLE_VALUE")
    np.testing.assert_array_equal(saved, [2, 4])


def check_a_hang_ends_an_upload():
    """TensorFlow only polls for the end of a large one."""
    large = np.ones(MIB, np.float32)
    assert tf.constant(large)[-1] == 1
    with tf.device("CPU:0"):
        on_cpu = tf.constant(large)
    driver.is_reset = True
    with tf.device("GPU:0"), pytest.raises(tf.errors.OpError, match="the device is lost"):
        tf.identity(on_cpu).numpy()


if __name__ == "__main__":
    run_checks(globals())
