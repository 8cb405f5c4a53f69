"""Training on several devices. With TF_CONFIG set, this is one worker of several.
With SPLIT set, the devices are the halves of one card."""

from __future__ import annotations

import os

import keras
import numpy as np
import tensorflow as tf

from anygpu.tensorflow.loading.startup import plugin
from faults import run_checks

if "SPLIT" in os.environ:
    halves = [tf.config.LogicalDeviceConfiguration(256)] * 2
    tf.config.set_logical_device_configuration(*tf.config.list_physical_devices("GPU"), halves)
IS_WORKER = "TF_CONFIG" in os.environ
STRATEGY = (
    tf.distribute.MultiWorkerMirroredStrategy if IS_WORKER else tf.distribute.MirroredStrategy
)()
BATCH, STEPS = 8, 3


def convolutional():
    layers = [keras.layers.Conv2D(4, 3, activation="relu"), keras.layers.Flatten()]
    return [keras.Input([5, 5, 2]), *layers, keras.layers.Dense(2)]


def recurrent():
    return [keras.Input([5, 3]), keras.layers.LSTM(4), keras.layers.Dense(2)]


def trained(layers, strategy):
    random = np.random.default_rng(0)
    with strategy.scope():
        model = keras.Sequential(layers())
        model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse")
    model.set_weights([random.normal(0, 0.3, x.shape) for x in model.weights])
    shapes = (model.input_shape, model.output_shape)
    x, y = (random.normal(size=[BATCH * STEPS, *x[1:]]).astype(np.float32) for x in shapes)
    batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(BATCH)
    if IS_WORKER:  # Keras 3's `fit` cannot take this strategy's batches, on any device
        step = tf.function(lambda batch: strategy.run(model.train_step, [batch]))
        for batch in strategy.experimental_distribute_dataset(batches):
            step(batch)
    else:
        model.fit(batches, verbose=0, shuffle=False)
    return model.get_weights()


def matches_one_device(layers, strategy):
    with tf.device("CPU:0"):
        expected = trained(layers, tf.distribute.get_strategy())
    before = [x.launches for x in plugin.devices.values()]
    for got, want in zip(trained(layers, strategy), expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-6)
    assert all(x.launches > n + STEPS for x, n in zip(plugin.devices.values(), before, strict=True))


def check_every_device_is_a_replica():
    assert STRATEGY.num_replicas_in_sync == len(plugin.infos) * (1 + IS_WORKER)


def check_collectives():
    count = STRATEGY.num_replicas_in_sync

    def exchange():
        replica = tf.distribute.get_replica_context()
        x = tf.range(1001.0) * tf.cast(replica.replica_id_in_sync_group + 1, tf.float32)
        return [*(replica.all_reduce(op, x) for op in ("SUM", "MEAN")), replica.all_gather(x, 0)]

    rows = np.outer(np.arange(1, count + 1), np.arange(1001))
    for results in STRATEGY.experimental_local_results(
        tf.function(lambda: STRATEGY.run(exchange))()
    ):
        np.testing.assert_equal(
            [x.numpy() for x in results], [rows.sum(0), rows.mean(0), rows.ravel()]
        )


def check_a_convolutional_model():
    matches_one_device(convolutional, STRATEGY)


def check_a_recurrent_model():
    matches_one_device(recurrent, STRATEGY)


def check_scripts_that_name_their_reduction():
    for kind in (
        () if IS_WORKER else (tf.distribute.NcclAllReduce, tf.distribute.HierarchicalCopyAllReduce)
    ):
        strategy = tf.distribute.MirroredStrategy(cross_device_ops=kind())
        matches_one_device(convolutional, strategy)


if __name__ == "__main__":
    run_checks(globals())
