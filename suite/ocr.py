"""keras-ocr's two networks, with seeded weights, on tf-keras."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from catalog import Step


def _package() -> Any:
    """Its dependency imgaug reads a table that NumPy 2 has dropped."""
    np.sctypes = {
        kind: [np.dtype(f"{kind}{bits}").type for bits in (16, 32, 64)]
        for kind in ("int", "uint", "float")
    }
    import keras_ocr

    return keras_ocr


def detector() -> Step:
    optimizer = tf.keras.optimizers.SGD(1e-3)
    model = _package().detection.Detector(weights=None, optimizer=optimizer).model
    rng = np.random.default_rng(0)
    images, maps = rng.normal(size=(2, 128, 128, 3)), rng.uniform(size=(2, 64, 64, 2))
    return lambda: [model.predict_on_batch(images), model.train_on_batch(images, maps)]


def recogniser() -> Step:
    recognition = _package().recognition
    settings = recognition.DEFAULT_BUILD_PARAMS | {"dropout": 0}
    reader = recognition.Recognizer(recognition.DEFAULT_ALPHABET, None, settings)
    reader.compile(optimizer=tf.keras.optimizers.SGD(1e-5))
    rng, steps = np.random.default_rng(0), reader.model.output_shape[1]
    images, lengths = rng.uniform(size=(4, 31, 200, 1)), rng.integers(3, 10, (4, 1))
    labels = np.where(np.arange(steps) < lengths, rng.integers(0, 36, (4, steps)), -1)
    inputs = [images, labels, np.full((4, 1), steps), lengths]
    return lambda: [
        reader.prediction_model.predict_on_batch(images),
        reader.training_model.train_on_batch(inputs, np.zeros((4, 1))),
    ]
