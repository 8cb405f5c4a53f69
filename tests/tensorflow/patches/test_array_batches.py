"""Batches that are sliced from arrays, against those of Keras's dataset. No kernel is built."""

from __future__ import annotations

import keras
import numpy as np
import pytest
import tensorflow as tf
from against_cpu import noise
from speed_patches import needs_speed_patches, without

pytestmark = pytest.mark.usefixtures("plugin")
X, LABELS = noise(7, 2), np.arange(7)


class Recorder(keras.Model):
    def __init__(self):
        super().__init__()
        self.compile(run_eagerly=True)
        vars(self)["seen"] = []

    def note(self, data):
        self.seen.append(repr(tf.nest.map_structure(lambda x: (x.dtype, x.numpy().tolist()), data)))
        return {}

    train_step = test_step = note

    def predict_step(self, data):
        return self.note(data) or tf.nest.flatten(data)[0]


def fitting(*data, **options):
    return lambda model: model.fit(*data, **{"batch_size": 3, "epochs": 2, **options}, verbose=0)


def overwritten_meanwhile(model):
    x = X.copy()
    erase = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: x.fill(0))
    fitting(x, callbacks=[erase])(model)


RUNS = {
    "shuffled": fitting(X, LABELS),
    "in order": fitting(X, LABELS, shuffle=False),
    "within batches": fitting(X, LABELS, shuffle="batch"),
    "types": fitting([X.astype("float64"), X > 0], [LABELS.astype(x) for x in ("u1", "i4", "f2")]),
    "named": fitting({"b": X, "a": LABELS}),
    "weights": fitting(X, LABELS % 2, class_weight={0: 1.0, 1: 3.0}),
    "validation": fitting(X, LABELS, validation_split=0.3),
    "fewer steps": fitting(X, steps_per_epoch=2, epochs=3),
    "more steps": fitting(X, steps_per_epoch=5),
    "one batch": fitting(X[::-2], batch_size=99),
    "overwritten": overwritten_meanwhile,
    "evaluate": lambda model: model.evaluate(X, LABELS, 2, 0, X[:, 0]),
    "predict": lambda model: model.predict(X, 4, verbose=0),
}


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@pytest.mark.parametrize("name", RUNS)
def test_the_batches_are_those_of_the_dataset(name):
    def seen():
        keras.utils.set_random_seed(3)
        with tf.device("/CPU:0"):
            RUNS[name](model := Recorder())
        tf.random.set_seed(None)
        return model.seen

    with without("array_batches"):
        expected = seen()
    assert expected and seen() == expected


@needs_speed_patches
def test_small_batches_of_arrays_need_no_dataset(monkeypatch):
    monkeypatch.setattr(tf.data.Dataset, "range", None)
    model = Recorder()
    for name in ("in order", "evaluate", "predict"):
        RUNS[name](model)
    assert len(model.seen) == 6 + 4 + 2


def test_a_scripts_own_step_function_gets_a_datasets_iterator():
    model, sums = Recorder(), []
    take = tf.function(lambda batches: tf.reduce_sum(next(batches)[1]))
    model.train_function = lambda batches: sums.append(int(take(batches))) or {}
    with tf.device("/CPU:0"):
        RUNS["in order"](model)
    assert sums == [3, 12, 6] * 2
