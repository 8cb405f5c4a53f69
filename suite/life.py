"""The rest of a model's life. Run as a script, this loads what was saved, without anygpu."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from catalog import Step

_INPUTS = np.random.default_rng(0).normal(size=(64, 24, 8)).astype("float32")
_LABELS = np.arange(64) % 3


class _Stop(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        if epoch == 2:
            raise InterruptedError


def _new_model() -> keras.Model:
    stack = [layers.Conv1D(16, 3), layers.LSTM(16), layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((24, 8), 16), *stack])
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def _fit(model: keras.Model, folder: Path, *others: keras.callbacks.Callback) -> list[float]:
    callbacks = [
        keras.callbacks.BackupAndRestore(folder / "backup"),
        keras.callbacks.TensorBoard(folder / "logs", histogram_freq=1),
        *others,
    ]
    return model.fit(_INPUTS, _LABELS, 16, 4, 0, callbacks, shuffle=False).history["loss"]


def _logged_losses(folder: Path) -> list[np.ndarray]:
    files = sorted((folder / "logs" / "train").glob("events.*"))
    events = (x for file in files for x in tf.compat.v1.train.summary_iterator(str(file)))
    values = (x for event in events for x in event.summary.value)
    return [tf.make_ndarray(x.tensor) for x in values if x.tag == "epoch_loss"]


def save_and_load() -> Step:
    """Stopping, resuming and exporting happen once, so they count towards the start. A step is a
    further `fit` with its checkpoints and logs."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with contextlib.suppress(InterruptedError):
            _fit(_new_model(), folder, _Stop())
        resumed = _fit(model := _new_model(), folder)
        model.save(folder / "model.keras")
        model.export(folder / "exported", verbose=False)
        lite = tf.lite.TFLiteConverter.from_keras_model(model).convert()
        (folder / "model.tflite").write_bytes(lite)
        stock = os.environ | {"ANYGPU_VISIBLE_DEVICES": "-1"}  # then no op of ours is defined
        subprocess.run([sys.executable, __file__, folder], env=stock, check=True)
        results = [resumed, _logged_losses(folder), np.load(folder / "predictions.npy")]

    def step() -> object:
        with tempfile.TemporaryDirectory() as name:
            return results, _fit(model, Path(name))

    return step


def _predict(folder: Path) -> None:
    batch, exported = _INPUTS[:16], tf.saved_model.load(folder / "exported")
    lite = tf.lite.Interpreter(str(folder / "model.tflite"))
    lite.allocate_tensors()
    lite.set_tensor(lite.get_input_details()[0]["index"], batch)
    lite.invoke()
    predictions = [
        keras.saving.load_model(folder / "model.keras")(batch),
        exported.serve(batch),
        lite.get_tensor(lite.get_output_details()[0]["index"]),
    ]
    np.save(folder / "predictions.npy", predictions)


if __name__ == "__main__":
    _predict(Path(sys.argv[1]))
