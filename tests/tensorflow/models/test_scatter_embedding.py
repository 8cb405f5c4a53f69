"""Training an embedding, whose gradient is slices with repeated indices."""

from __future__ import annotations

import importlib

import numpy as np
import pytest
import tensorflow as tf
from speed_patches import without

from anygpu.runtime.counters import counters
from anygpu.settings import settings
from anygpu.tensorflow.graph import rewrite
from anygpu.tensorflow.subgraphs.placement import CLUSTER_OP

INDICES = [[4, 0, 4, 2, 0, 4], [1, 1, 4, 0, 5, 1], [2, 2, 2, 2, 2, 2]]


def stepped(optimizer):
    random = np.random.default_rng(0)
    table = tf.Variable(random.standard_normal((7, 3), np.float32))
    for indices in INDICES:
        values = tf.constant(random.standard_normal((6, 3), np.float32))
        gradient = tf.IndexedSlices(values, tf.constant(indices), tf.constant([7, 3]))
        optimizer.apply_gradients([(gradient, table)])
    return table.numpy()


@pytest.mark.parametrize(
    ("package", "patch", "name", "options"),
    [
        ("keras", "sparse_rmsprop", "RMSprop", {}),
        ("keras", "sparse_rmsprop", "RMSprop", {"momentum": 0.5, "centered": True}),
        *(
            ("tf_keras", "legacy_sparse_gradients", name, options)
            for name, options in [
                ("Adadelta", {}),
                ("Adagrad", {}),
                ("Adam", {"amsgrad": True}),
                ("AdamW", {}),
                ("Nadam", {}),
                ("RMSprop", {"momentum": 0.5, "centered": True}),
                ("SGD", {"momentum": 0.5, "nesterov": True}),
            ]
        ),
    ],
)
def test_a_patched_step_equals_the_stock_one(package, patch, name, options, plugin):
    optimizer = getattr(pytest.importorskip(package).optimizers, name)
    with tf.device("/GPU:0"):
        actual = stepped(optimizer(0.1, **options))
    with without(patch), tf.device("/CPU:0"):
        expected = stepped(optimizer(0.1, **options))
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, rtol=3e-6, atol=3e-6)


def training_step(package, optimizer, loss):
    keras = importlib.import_module(package)
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input([None], dtype="int32"),
            layers.Embedding(50, 8, mask_zero=True),
            layers.GlobalAveragePooling1D(),
            layers.BatchNormalization(),
            # tf_keras draws from a stateful op, which stays outside clusters.
            layers.Dropout(0.25 if package == "keras" else 0.0),
            layers.Dense(1, "sigmoid") if loss.startswith("binary") else layers.Dense(2, "softmax"),
        ]
    )
    random = np.random.default_rng(0)
    for weight in model.trainable_weights:
        weight.assign(random.standard_normal(tuple(weight.shape), np.float32))
    model.compile(optimizer, loss, metrics=["accuracy"], jit_compile=False)
    model.optimizer.build(model.trainable_weights)
    specs = [tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([None], tf.int32)]
    return model, tf.function(lambda x, y: model.train_step((x, y)), specs, autograph=False)


def batch(rows, length):
    random = np.random.default_rng(rows)
    words = random.integers(1, 50, (rows, length), np.int32)
    words[np.arange(length) >= random.integers(1, length + 1, (rows, 1))] = 0
    return words, random.integers(0, 2, rows, np.int32)


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
@pytest.mark.parametrize(
    ("optimizer", "loss"),
    [
        ("adam", "binary_crossentropy"),
        ("sgd", "sparse_categorical_crossentropy"),
        ("rmsprop", "binary_crossentropy"),
        ("adamw", "sparse_categorical_crossentropy"),
    ],
)
def test_a_step_is_one_cluster_for_any_batch(package, optimizer, loss, gpu, monkeypatch):
    pytest.importorskip(package)
    batches = [batch(*sizes) for sizes in [(6, 11), (9, 13), (7, 17), (10, 5)]]
    with tf.device("/CPU:0"):
        reference, step = training_step(package, optimizer, loss)
        expected = [float(step(*x)["loss"]) for x in batches]

    original, clusters = rewrite.form_clusters, []

    def counting(graph, *arguments):
        changed = original(graph, *arguments)
        clusters.extend(node.name for node in graph.node if changed and node.op == CLUSTER_OP)
        return changed

    with tf.device(gpu):
        model, step = training_step(package, optimizer, loss)
        step.get_concrete_function()
        monkeypatch.setattr(rewrite, "form_clusters", counting)
        losses = [float(step(*x)["loss"]) for x in batches[:2]]
        programs = counters.programs
        losses += [float(step(*x)["loss"]) for x in batches[2:]]
    if settings().speed_patches:  # otherwise `Unique` or a branch ends a cluster
        assert len(clusters) == 1, clusters
        assert counters.programs == programs
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    np.testing.assert_allclose(model.get_weights()[0], reference.get_weights()[0], atol=1e-5)
