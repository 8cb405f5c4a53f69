"""Files that are written with anygpu load in stock TensorFlow, and the reverse."""

from __future__ import annotations

import keras
import numpy as np
import tensorflow as tf
from against_cpu import noise

X, Y = noise(8, 5, 3), noise(8, 2)

# It runs here and in a stock process. Each side reads what the other wrote.
EXCHANGE = """
import pathlib, sys
import keras, numpy as np, tensorflow as tf

def write(model, x, folder):
    folder.mkdir()
    model.save(folder / "model.keras")
    tf.train.Checkpoint(model=model).write(str(folder / "checkpoint"))
    model.export(folder / "saved", verbose=False)
    np.savez(folder / "truth", x, model.predict_on_batch(x), *model.get_weights())

def read(folder):
    x, y, *weights = np.load(folder / "truth.npz").values()
    model = keras.saving.load_model(folder / "model.keras")
    np.testing.assert_equal(model.get_weights(), weights)
    model.set_weights([np.zeros_like(w) for w in weights])
    status = tf.train.Checkpoint(model=model).read(str(folder / "checkpoint"))
    status.assert_existing_objects_matched()
    np.testing.assert_equal(model.get_weights(), weights)
    for call in (model.predict_on_batch, keras.layers.TFSMLayer(str(folder / "saved"))):
        np.testing.assert_allclose(call(x), y, atol=1e-5)
    return model, x

if __name__ == "__main__":
    assert not tf.config.list_physical_devices("GPU")
    model, x = read(pathlib.Path("ours"))
    model.set_weights([w * 0.5 for w in model.get_weights()])
    write(model, x, pathlib.Path("stock"))
"""


def test_files_pass_both_ways(plugin, python, tmp_path):
    exchange = {"__name__": "exchange"}
    exec(EXCHANGE, exchange)
    with tf.device("/GPU:0"):
        parts = [keras.layers.LSTM(4), keras.layers.BatchNormalization(), keras.layers.Dense(2)]
        model = keras.Sequential([keras.Input(X.shape[1:]), *parts])
        model.compile("adam", "mse")
        model.train_on_batch(X, Y)
        exchange["write"](model, X, tmp_path / "ours")
    assert b"nygpu" not in (tmp_path / "ours/saved/saved_model.pb").read_bytes().lower()
    python(EXCHANGE, ANYGPU_VISIBLE_DEVICES=-1)
    before = plugin.devices[0].launches
    exchange["read"](tmp_path / "stock")
    assert plugin.devices[0].launches > before


def test_prefetch_to_device(gpu):
    batches = tf.data.Dataset.from_tensor_slices((X, Y)).batch(3)
    ahead = list(batches.apply(tf.data.experimental.prefetch_to_device(gpu)))
    assert all(x.backing_device.endswith(gpu[1:]) for pair in ahead for x in pair)
    np.testing.assert_array_equal(np.concatenate([x for x, _ in ahead]), X)
    with tf.device(gpu):
        total = tf.function(lambda data: data.reduce(0.0, lambda s, x: s + tf.reduce_sum(x[1])))
        np.testing.assert_allclose(total(batches), Y.sum(), rtol=1e-5)


def test_fit_takes_a_dataset_that_is_prefetched_to_the_device(plugin):
    def loss(data):
        model = keras.Sequential(
            [keras.layers.Flatten(), keras.layers.Dense(2, None, False, "ones")]
        )
        model.compile("sgd", "mse")
        return model.fit(data, verbose=0, shuffle=False).history["loss"]

    batches = tf.data.Dataset.from_tensor_slices((X, Y)).batch(4)
    with tf.device("/CPU:0"):
        expected = loss(batches)
    ahead = batches.apply(tf.data.experimental.prefetch_to_device("/GPU:0"))
    np.testing.assert_allclose(loss(ahead), expected, rtol=1e-5)
