"""Keras models, SavedModels and TensorFlow 1 sessions on the device, against the CPU."""

from __future__ import annotations

import keras
import numpy as np
import pytest
import tensorflow as tf

from anygpu.runtime.counters import counters
from anygpu.tensorflow.graph import rewrite
from anygpu.tensorflow.subgraphs.placement import CLUSTER_OP

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.standard_normal((70, 20), np.float32), RANDOM.integers(0, 3, 70)


def dense_model(optimizer="adam", **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [keras.Input([20]), keras.layers.Dense(40, "relu"), keras.layers.Dense(3, "softmax")]
    )
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"], **options)
    return model


def assert_matches_the_cpu(gpu, work):
    with tf.device("/CPU:0"):
        expected = tf.nest.flatten(work())
    with tf.device(gpu):
        actual = tf.nest.flatten(work())
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)


@pytest.fixture(autouse=True)
def no_seed_is_left_behind():
    yield
    tf.random.set_seed(None)


@pytest.fixture
def clustered(monkeypatch):
    """The graphs in which the graph hook has formed clusters."""
    graphs, original = [], rewrite.form_clusters

    def recording(graph, *rest):
        if changed := original(graph, *rest):
            graphs.append(graph)
        return changed

    monkeypatch.setattr(rewrite, "form_clusters", recording)
    return graphs


@pytest.mark.parametrize("optimizer", ["sgd", "rmsprop", "adam"])
def test_a_training_step_is_one_cluster(gpu, optimizer, clustered):
    def train():
        model = dense_model(optimizer)
        history = model.fit(X, Y, batch_size=35, epochs=2, verbose=0, shuffle=False).history
        return history, model.get_weights()

    assert_matches_the_cpu(gpu, train)
    (graph,) = clustered
    ops = [node.op for node in graph.node if "GPU" in node.device]
    assert ops.count(CLUSTER_OP) == 1
    assert set(ops) <= {CLUSTER_OP, "_Arg", "_Retval", "Const", "Identity", "NoOp"}


@pytest.mark.parametrize(
    "options",
    [{}, {"jit_compile": True}, {"steps_per_execution": 2}, {"run_eagerly": True}],
    ids=str,
)
def test_fit_evaluate_and_predict(plugin, options):
    def work():
        model = dense_model(**options)
        history = model.fit(
            X, Y, epochs=2, verbose=0, shuffle=False, validation_data=(X[:9], Y[:9])
        )
        return history.history, model.evaluate(X, Y, verbose=0), model.predict(X, verbose=0)

    before = plugin.devices[0].launches
    assert_matches_the_cpu("/GPU:0", work)
    assert plugin.devices[0].launches > before


@pytest.mark.parametrize("name", ["glorot_uniform", "he_normal", "orthogonal", "random_normal"])
def test_an_initializer_gives_the_values_of_the_cpu(gpu, name):
    assert_matches_the_cpu(gpu, lambda: type(keras.initializers.get(name))(seed=7)((19, 33)))


def test_batch_sizes_share_a_program(plugin):
    weights = tf.Variable(X[:20])
    function = tf.function(lambda x: tf.nn.relu(x @ weights) + 0.375)
    for rows in (40, 50):
        function(tf.constant(X[:rows]))
    before = counters.programs
    for rows in (41, 47, 53, 60):
        expected = np.maximum(X[:rows] @ X[:20], 0) + 0.375
        np.testing.assert_allclose(function(tf.constant(X[:rows])), expected, rtol=1e-5, atol=1e-5)
    assert counters.programs == before


def test_a_gradient_tape(gpu):
    def gradients():
        weights = tf.Variable(X[:20, :3])
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(Y, X @ weights))
        return loss, tape.gradient(loss, weights)

    assert_matches_the_cpu(gpu, gradients)


def test_a_keras_file_and_an_export(plugin, tmp_path):
    model = dense_model("sgd")
    expected = model.predict(X, verbose=0)
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "exported", verbose=False)
    np.testing.assert_allclose(keras.saving.load_model(tmp_path / "model.keras")(X), expected, 1e-5)
    exported = tf.saved_model.load(tmp_path / "exported")
    np.testing.assert_allclose(exported.serve(X), expected, 1e-5)


@pytest.mark.parametrize("use_resource", [True, False], ids=["resource", "reference"])
def test_a_session_trains(plugin, use_resource):
    v1 = tf.compat.v1

    def train(device):
        with tf.Graph().as_default(), tf.device(device):
            x = v1.placeholder(tf.float32, [None, 20])
            weights = v1.Variable(X[:20, :3], use_resource=use_resource)
            hidden = tf.tanh(x @ weights)
            loss = tf.reduce_mean(hidden**2)
            step = v1.train.AdamOptimizer(0.1).minimize(loss)
            with v1.Session(config=v1.ConfigProto(allow_soft_placement=True)) as session:
                session.run(v1.global_variables_initializer())
                losses = [session.run([loss, step], {x: X[:rows]})[0] for rows in (70, 70, 9)]
                fed = session.run(loss, {hidden: X[:, :3]})
                return [*losses, fed, *session.run(weights).ravel()]

    before = plugin.devices[0].launches
    np.testing.assert_allclose(train("/GPU:0"), train("/CPU:0"), rtol=1e-5, atol=1e-5)
    assert plugin.devices[0].launches > before


def test_a_session_finds_a_variable_that_has_no_value(plugin):
    with tf.Graph().as_default(), tf.device("/GPU:0"):
        weights = tf.compat.v1.Variable(X, use_resource=True)
        doubled = weights * 2 + tf.compat.v1.placeholder_with_default(0.0, [])
        with tf.compat.v1.Session() as session:
            with pytest.raises(tf.errors.FailedPreconditionError, match="uninitialized"):
                session.run(doubled)
            session.run(weights.initializer)
            np.testing.assert_array_equal(session.run(doubled), X * 2)
