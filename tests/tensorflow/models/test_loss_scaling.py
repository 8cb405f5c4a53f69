"""Mixed precision with a dynamic loss scale, against the CPU."""

from __future__ import annotations

import copy

import keras
import numpy as np
import pytest
import tensorflow as tf

from anygpu.compiler.program import compile_graph
from anygpu.kernels.profile import PROFILES
from anygpu.runtime.execution import preparing
from anygpu.tensorflow.graph import rewrite
from anygpu.tensorflow.subgraphs.placement import CLUSTER_OP

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.standard_normal((16, 8), np.float32), RANDOM.standard_normal((16, 4), np.float32)
WORDS = RANDOM.integers(0, 50, 16)
slow = pytest.mark.slow


@pytest.fixture
def graphs(plugin, monkeypatch):
    """Those in which the graph hook has formed clusters."""
    found, original = [], rewrite.form_clusters

    def recording(graph, *rest):
        changed = original(graph, *rest)
        if changed and "/Initializer/" not in graph.node[0].name:  # Keras 3.15 traces those
            found.append(graph)
        return changed

    monkeypatch.setattr(rewrite, "form_clusters", recording)
    yield found
    tf.random.set_seed(None)


def assert_one_cluster_that_the_host_does_not_read(graph):
    (cluster,) = [node for node in graph.node if node.op == CLUSTER_OP]
    assert not {"Switch", "Merge"} & {node.op for node in graph.node}
    assert tf.bool.as_datatype_enum not in cluster.attr["Thost"].list.type


def on_both(work, device="/GPU:0"):
    with tf.device("/CPU:0"):
        expected = tf.nest.flatten(work())
    with tf.device(device):
        actual = tf.nest.flatten(work())
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=4e-3, atol=1e-4)
    return actual


def dense(library):
    return [library.Input([8]), library.layers.Dense(4, dtype="mixed_float16")], X


def embedding(library):
    words = library.Input([], dtype="int64")
    return [words, library.layers.Embedding(50, 4, dtype="mixed_float16")], WORDS


@pytest.mark.parametrize(
    ("layers", "optimizer"),
    [
        (dense, keras.optimizers.Adam),
        pytest.param(embedding, keras.optimizers.SGD, marks=slow),
        pytest.param(embedding, keras.optimizers.Adam, marks=slow),
        pytest.param(dense, lambda: keras.optimizers.AdamW(clipnorm=1, use_ema=True), marks=slow),
        pytest.param(
            dense, lambda: keras.optimizers.SGD(gradient_accumulation_steps=2), marks=slow
        ),
    ],
    ids=["adam", "sparse sgd", "sparse adam", "clipped and averaged", "accumulated"],
)
def test_a_step_is_one_cluster_and_skips_what_the_cpu_skips(graphs, layers, optimizer):
    scales = []

    def train():
        keras.utils.set_random_seed(0)
        stack, x = layers(keras)
        model = keras.Sequential(stack)
        model.compile(keras.optimizers.LossScaleOptimizer(optimizer(), 2.0**22, 2), "mse")
        losses = []
        for _ in range(14):
            losses.append(model.train_on_batch(x, Y))
            scales.append(float(model.optimizer.dynamic_scale.numpy()))
        return losses, model.get_weights(), [v.numpy() for v in model.optimizer.variables]

    on_both(train)
    assert scales[:14] == scales[14:]
    assert {0.5, 1, 2} == set(np.divide(scales[1:14], scales[:13]))
    (graph,) = graphs
    assert_one_cluster_that_the_host_does_not_read(graph)


def residual_network(policy):
    """It has windows of odd and of whole vectors, a stride, and a width that is no power of two."""
    layers, images = keras.layers, keras.Input([12, 12, 3])

    def block(x, *shape, **options):
        x = layers.Conv2D(*shape, padding="same", dtype=policy, **options)(x)
        return layers.ReLU(dtype=policy)(layers.BatchNormalization(dtype=policy)(x))

    x = block(images, 24, 3, strides=2)
    x = layers.Add(dtype=policy)([x, block(block(x, 16, 1), 24, 3)])
    x = layers.GlobalAveragePooling2D(dtype=policy)(x)
    return keras.Model(images, layers.Dense(4, dtype=policy)(x))


@slow
@pytest.mark.parametrize(
    ("profile", "policy"),
    [
        *(
            (x, "float16")
            for x in ("sm75", "sm86", "gfx803", "gfx1030", "gfx1100", "gfx1201", "dg2")
        ),
        ("sm86", "bfloat16"),
    ],
)
def test_losses_are_the_cpus_on_each_matrix_unit(plugin, graphs, monkeypatch, profile, policy):
    with tf.device("/GPU:1"):
        tf.zeros(2) + 1  # opens it
    device, programs = copy.copy(plugin.devices[1]), []
    device.profile = PROFILES[profile]
    monkeypatch.setitem(plugin.devices, 1, device)
    monkeypatch.setattr(
        preparing, "compile_graph", lambda *x: programs.append(compile_graph(*x)) or programs[-1]
    )
    images = np.random.default_rng(1).standard_normal((16, 12, 12, 3), np.float32)

    def losses(name):
        with tf.device(name):
            keras.utils.set_random_seed(0)
            model = residual_network(f"mixed_{policy}")
            model.compile(keras.optimizers.SGD(0.1), "mse")
            return [model.train_on_batch(images, Y, return_dict=True)["loss"] for _ in range(6)]

    expected = losses("/CPU:0")
    np.testing.assert_allclose(losses("/GPU:1"), expected, 2**-9 if policy == "float16" else 2**-6)
    assert expected[-1] < 0.9 * expected[0]
    assert_one_cluster_that_the_host_does_not_read(graphs[-1])
    sections = [x for program in programs for kernel in program.kernels for x in kernel.sections]
    units = {x.on_matrix_unit for x in sections if x.multiply_adds}
    assert units == {device.profile.matrix is not None}


@slow
@pytest.mark.parametrize("kind", ["SGD", "legacy.Adam"])
def test_so_is_a_step_of_tf_keras(graphs, kind):
    legacy = pytest.importorskip("tf_keras")

    def train():
        stack, x = dense(legacy)
        model = legacy.Sequential(stack)
        model.set_weights([X[:8, :4] / 4, Y[0]])
        inner = legacy.optimizers.SGD() if kind == "SGD" else legacy.optimizers.legacy.Adam()
        model.compile(legacy.mixed_precision.LossScaleOptimizer(inner, True, 2.0**22, 2), "mse")
        losses = [model.train_on_batch(x, Y) for _ in range(14)]
        return losses, model.get_weights(), model.optimizer.loss_scale.numpy()

    on_both(train)
    (graph,) = graphs
    assert_one_cluster_that_the_host_does_not_read(graph)


def test_a_skipped_scatter_changes_nothing_and_raises_nothing(graphs):
    def work():
        table, seen = tf.Variable(X), []

        @tf.function
        def update(rows, indices):
            if tf.reduce_all(tf.math.is_finite(rows)):
                table.scatter_add(tf.IndexedSlices(rows, indices))

        for first, indices in ((1, [3, 3]), (np.nan, [2, 99]), (2, [0, 15])):
            update(tf.constant([[first] * 8, X[0]], tf.float32), tf.constant(indices, tf.int64))
            seen.append(table.numpy())
        return seen

    first, second, third = on_both(work)
    assert (first == second).all() and (third != second).any()
    assert_one_cluster_that_the_host_does_not_read(graphs[-1])


def test_a_costly_branch_still_runs_only_when_it_is_taken(graphs):
    with tf.device("/GPU:0"):
        weights = tf.Variable(X[:8])

        @tf.function
        def repair(x):
            if not tf.reduce_all(tf.math.is_finite(x)):
                weights.assign(weights @ weights)

        repair(tf.constant(X))
    assert [node.op for node in graphs[-1].node].count(CLUSTER_OP) == 2
