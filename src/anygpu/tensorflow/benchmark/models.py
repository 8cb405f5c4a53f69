"""The four models whose training steps the GPU schedules are held to.

A child process traces them with TensorFlow. It builds and runs no kernel.
"""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from anygpu.analysis.errors import AnalysisError
from anygpu.runtime import step_file
from anygpu.runtime.devices import children
from anygpu.runtime.step_file import SavedStep


class Model(NamedTuple):
    batch: int
    train: Callable[[Any, int], None]  # for a few steps, given Keras and the batch size


def _sparse(keras: Any) -> Any:
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def _resnet50(keras: Any, batch: int) -> None:
    model = keras.applications.ResNet50(weights=None, classifier_activation=None)
    model.compile("sgd", _sparse(keras))
    model.train_on_batch(np.zeros((batch, 224, 224, 3), "float32"), np.zeros(batch, "int32"))


def _wide_mlp(keras: Any, batch: int) -> None:
    hidden = [keras.layers.Dense(4096, "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input([784]), *hidden, keras.layers.Dense(10)])
    model.compile("adam", _sparse(keras))
    model.train_on_batch(np.zeros((batch, 784), "float32"), np.zeros(batch, "int32"))


def _text_lstm(keras: Any, batch: int) -> None:
    """The second length makes the step symbolic, as padding to each batch's longest text does."""
    layers, words = keras.layers, keras.Input([None], dtype="int64")
    x = layers.Bidirectional(layers.LSTM(64))(layers.Embedding(1000, 64, mask_zero=True)(words))
    model = keras.Model(words, layers.Dense(1)(layers.Dense(64, "relu")(x)))
    model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
    for length in (250, 350):
        model.train_on_batch(np.ones((batch, length), "int64"), np.zeros(batch, "float32"))


def _transformer(keras: Any, batch: int) -> None:
    layers, words = keras.layers, keras.Input([128], dtype="int32")
    x = layers.Embedding(2000, 256)(words)
    for _ in range(2):
        normal = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(4, 64)(normal, normal, use_causal_mask=True)
        x += layers.Dense(256)(layers.Dense(1024, "gelu")(layers.LayerNormalization()(x)))
    model = keras.Model(words, layers.Dense(2000)(x))
    model.compile("adamw", _sparse(keras))
    model.train_on_batch(*np.zeros((2, batch, 128), "int32"))


MODELS = {
    "resnet50": Model(32, _resnet50),
    "wide_mlp": Model(1024, _wide_mlp),
    "text_lstm": Model(64, _text_lstm),
    "transformer": Model(16, _transformer),
}


def traced(names: Sequence[str]) -> dict[str, SavedStep]:
    program = "from anygpu.tensorflow.benchmark.models import save; save(*sys.argv[1:])"
    variables = {k: v for k, v in os.environ.items() if k != "ANYGPU_PROFILE"}
    variables |= {"ANYGPU_VISIBLE_DEVICES": "cpu", "KERAS_BACKEND": "tensorflow"}
    with tempfile.TemporaryDirectory() as folder:
        command = [*children.python_command(program), folder, *names]
        child = subprocess.run(command, env=variables, capture_output=True, text=True)
        if child.returncode:
            last = " ".join(child.stderr.strip().splitlines()[-1:])
            raise AnalysisError(f"tracing needs TensorFlow and the OpenCL CPU device: {last}")
        return {name: step_file.read(Path(folder, name + step_file.SUFFIX)) for name in names}


def save(folder: str, *names: str) -> None:
    """In the child."""
    import keras

    from anygpu.tensorflow import steps

    for name in names:
        with steps.only_tracing() as found:
            MODELS[name].train(keras, MODELS[name].batch)
        if not found:
            raise SystemExit(f"no step of {name} reached the device")
        step_file.write(Path(folder, name + step_file.SUFFIX), found[-1])
