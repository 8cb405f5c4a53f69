"""A step is compiled once, whatever the sizes of later batches."""

from __future__ import annotations

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from against_cpu import assert_as_on_the_cpu, noise, with_gradients
from speed_patches import needs_speed_patches

from anygpu.tensorflow.execution.rebuilds import History


@pytest.fixture
def again(plugin, monkeypatch):
    """Why any cluster was compiled again."""
    causes, tell = [], History._tell

    def listening(history, why, *rest):
        causes.extend([why] * bool(why and history._graph.is_cluster))
        tell(history, why, *rest)

    monkeypatch.setattr(History, "_tell", listening)
    return causes


def fitted(package, layers, optimizer, x, y, **options):
    model = package.Sequential(
        [package.Input(x.element_spec[0].shape[1:] if y is None else x.shape[1:]), *layers]
    )
    model.set_weights([noise(*weights.shape) for weights in model.weights])
    model.compile(optimizer, "mse")
    return model.fit(x, y, shuffle=False, verbose=0, **options).history, model.get_weights()


@pytest.mark.parametrize(
    "package", [pytest.param(keras, marks=needs_speed_patches), tf_keras], ids=["keras", "tf_keras"]
)
@pytest.mark.parametrize("source", ["arrays", pytest.param("dataset", marks=pytest.mark.slow)])
@pytest.mark.parametrize("rows", [21, pytest.param(17, marks=pytest.mark.slow)])
def test_short_last_batches_of_training_and_validation(again, package, source, rows):
    """The batch size is also the inputs' width."""

    def work():
        x, y = noise(rows, 8), noise(rows, 3)
        if source == "dataset":
            x, y = tf.data.Dataset.from_tensor_slices((x, y)).batch(8).prefetch(1), None
        given = (
            {"validation_data": x} if y is None else {"validation_data": (x, y), "batch_size": 8}
        )
        return fitted(package, [package.layers.Dense(3, "tanh")], "sgd", x, y, **given)

    assert_as_on_the_cpu("/GPU:0", work)
    assert again == []


def test_a_step_that_needs_its_batch_size_runs_until_the_short_batch(plugin):
    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = True

    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile("adam", lambda y, z: tf.reduce_sum(y - z) / z.shape[0])
    with tf.device("/CPU:0"):
        history = model.fit(np.ones((5, 2)), np.ones((5, 1)), 2, callbacks=[Stop()], verbose=0)
    assert history.history["loss"] == [1]


def test_a_size_that_depends_on_data(again, gpu):
    """Legacy optimizers update an embedding's distinct rows, and each step has another number."""

    def work():
        table = tf.Variable(noise(40, 4))

        @tf.function
        def step(tokens):
            rows, places = tf.unique(tokens)
            sums = tf.math.unsorted_segment_sum(tf.gather(table, tokens), places, tf.shape(rows)[0])
            table.scatter_sub(tf.IndexedSlices(sums / 8, rows))

        for distinct in (4, 9, 12, 2):
            step(tf.constant(np.arange(12) % distinct))
        return table

    assert_as_on_the_cpu(gpu, work)
    assert again == []


def test_a_length_that_the_graph_leaves_open(again, gpu):
    """At first it equals the batch size."""

    def work():
        weights = tf.Variable(noise(4, 4))
        specs = [tf.TensorSpec([None, None, 4]), tf.TensorSpec([None, None])]
        step = tf.function(lambda x, y: tf.reduce_sum((x @ weights) * y[..., None], 1), specs)
        return [step(noise(*sizes, 4), noise(*sizes)) for sizes in [(6, 6), (6, 19), (2, 40)]]

    assert_as_on_the_cpu(gpu, work)
    assert again == []


def test_an_images_sides_are_fixed_until_they_change(again, gpu):
    def work():
        spec = tf.TensorSpec([None, None, None, 3])
        step = tf.function(lambda x: tf.reduce_sum(tf.tanh(x) * 2, (1, 2)), [spec])
        return [step(noise(*x, 3)) for x in [(4, 6, 7), (3, 6, 7), (4, 9, 11), (4, 13, 5)]]

    assert_as_on_the_cpu(gpu, work)
    assert len(again) == 1


def test_a_batch_that_outgrows_its_program_gets_one_more(again):
    def work():
        step = tf.function(lambda x: tf.cos(x) * x + x, [tf.TensorSpec([None, 3])])
        return [step(noise(rows, 3)) for rows in (4, 3, 50, 700, 4)]

    assert_as_on_the_cpu("/GPU:0", work)
    assert again == ["an input changed from float32[4, 3] to float32[50, 3]"]


@pytest.mark.parametrize("device", [pytest.param("/GPU:0", marks=pytest.mark.slow), "/GPU:1"])
def test_attention_at_any_length_and_a_last_batch_of_one(again, device):
    def attend(x, mask):
        scores = tf.matmul(x, x, transpose_b=True) + tf.stop_gradient(mask)[:, None]
        return tf.nn.softmax(scores) @ x

    def work():
        specs = [tf.TensorSpec([None, None, 8]), tf.TensorSpec([None, None])]
        step = tf.function(with_gradients(attend), specs)
        sizes = [(4, 20), (4, 70), (4, 2), (4, 9), (1, 33)]
        return [step(noise(*x, 8), noise(*x)) for x in sizes]

    assert_as_on_the_cpu(device, work)
    assert again == []


def test_the_summed_axes_of_a_broadcast_where_they_matter(plugin):
    """They are read, or the sum drops its axes or is of another tensor."""

    @tf.function(input_signature=[tf.TensorSpec([None, 1]), tf.TensorSpec([None, 3])])
    def sums(x, y):
        (axes, _), (others, _) = (
            tf.raw_ops.BroadcastGradientArgs(s0=tf.shape(x + 1), s1=tf.shape(z)) for z in (y, y[:1])
        )
        wider = tf.reduce_sum(tf.concat([y, y], 0), others, keepdims=True)
        return axes, tf.reduce_sum(y, axes), wider, tf.reduce_sum(x * y, axes, keepdims=True)

    for rows in (3, 2, 1):
        inputs = noise(rows, 1), noise(rows, 3)
        assert_as_on_the_cpu("/GPU:0", lambda inputs=inputs: sums(*inputs))
