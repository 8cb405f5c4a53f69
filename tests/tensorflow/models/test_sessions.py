"""TF1 sessions: reference variables, their optimizers, and staging areas, against the CPU."""

from __future__ import annotations

import numpy as np
import pytest
import tensorflow as tf
from op_table.data import floats

from anygpu.tensorflow.subgraphs.placement import CLUSTER_OP

v1 = tf.compat.v1
pytestmark = pytest.mark.usefixtures("plugin")
both_ways = pytest.mark.parametrize("optimized", [True, False], ids=["clustered", "op by op"])
X, FIRST, SECOND = floats(5, 6), floats(6, 4), floats(4, 3)


def variable(initial, **options):
    return v1.Variable(initial, use_resource=False, **options)


def session(optimized=True):
    config = v1.ConfigProto(allow_soft_placement=False)
    config.graph_options.rewrite_options.disable_meta_optimizer = not optimized
    config.graph_options.rewrite_options.min_graph_nodes = -1
    return v1.Session(config=config)


def run_steps(build, device, optimized=True, steps=3):
    """Each step's fetches, then the variables; and the ops that the last step ran."""
    with tf.Graph().as_default():
        with tf.device(device):
            x = v1.placeholder_with_default(X, X.shape)
            fetches = build(x)
        options, metadata = v1.RunOptions(output_partition_graphs=True), v1.RunMetadata()
        with session(optimized) as running:
            running.run(v1.global_variables_initializer())
            results = [running.run(fetches, {x: X + k}, options, metadata) for k in range(steps)]
            results.append(running.run(v1.global_variables()))
    ops = [node.op for graph in metadata.partition_graphs for node in graph.node]
    return [x for x in tf.nest.flatten(results) if x is not None], ops


def assert_matches_the_cpu(build, device="/GPU:0", optimized=True):
    actual, ops = run_steps(build, device, optimized)
    for got, want in zip(actual, run_steps(build, "/CPU:0")[0], strict=True):
        np.testing.assert_allclose(got, want, rtol=2e-5, atol=2e-5)
    return ops


def training(optimizer, make=variable):
    def build(x):
        loss = tf.reduce_mean(tf.square(tf.tanh(x @ make(FIRST)) @ make(SECOND)))
        # The CPU must not update a variable before the other gradient has read it.
        step = optimizer().minimize(loss, gate_gradients=v1.train.Optimizer.GATE_GRAPH)
        return loss, tf.group(loss, step)

    return build


OPTIMIZERS = {
    "descent": lambda: v1.train.GradientDescentOptimizer(0.1),
    "momentum": lambda: v1.train.MomentumOptimizer(0.1, 0.9, use_nesterov=True),
    "adam": lambda: v1.train.AdamOptimizer(0.1),
    "rmsprop": lambda: v1.train.RMSPropOptimizer(0.1, momentum=0.5),
    "adagrad": lambda: v1.train.AdagradOptimizer(0.1),
    "proximal": lambda: v1.train.ProximalAdagradOptimizer(0.1, l1_regularization_strength=0.01),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_training_step_is_one_cluster(name, gpu):
    ops = assert_matches_the_cpu(training(OPTIMIZERS[name]), gpu)
    assert ops.count(CLUSTER_OP) == 1
    assert not [op for op in ops if op.startswith(("Apply", "Assign", "MatMul", "DeepCopy"))]


@pytest.mark.parametrize("name", ["descent", "adam"])
def test_training_works_without_graph_optimization(name):
    ops = assert_matches_the_cpu(training(OPTIMIZERS[name]), optimized=False)
    assert CLUSTER_OP not in ops


def test_one_cluster_takes_both_kinds_of_variable():
    def make(initial):
        return v1.Variable(initial, use_resource=initial is SECOND)

    assert assert_matches_the_cpu(training(OPTIMIZERS["momentum"], make)).count(CLUSTER_OP) == 1


@both_ways
def test_variables_may_stay_on_the_cpu(optimized):
    def make(initial):
        with tf.device("/CPU:0"):
            return variable(initial)

    assert "ApplyAdam" in assert_matches_the_cpu(
        training(OPTIMIZERS["adam"], make), optimized=optimized
    )


@both_ways
def test_a_use_sees_the_updates_that_it_waits_for(optimized):
    def build(x):
        total = variable(X)
        before = tf.sin(total)
        with tf.control_dependencies([before]):
            added = v1.assign_add(total, x)
        with tf.control_dependencies([added]):
            between = tf.cos(total) * 2
        with tf.control_dependencies([between]):
            last = v1.assign_sub(v1.assign(total, between + x), tf.exp(before))
        return before * 2, between * 2, last

    assert_matches_the_cpu(build, optimized=optimized)


@both_ways
def test_scatters_update_rows(optimized):
    def build(x):
        table = v1.scatter_add(variable(X), [4, 0, 4, 1, 2], x)
        table = v1.scatter_update(table, [3, 1], x[:2] * 2)
        return v1.scatter_nd_sub(table, [[0, 1], [2, 2]], x[0, :2]) * 2

    assert_matches_the_cpu(build, optimized=optimized)


def test_a_loop_updates_a_variable():
    def build(x):
        total = variable(X)

        def body(k):
            with tf.control_dependencies([v1.assign_add(total, x)]):
                return k + 1

        return v1.while_loop(lambda k: k < 3, body, [0])

    v1.disable_control_flow_v2()
    try:
        assert_matches_the_cpu(build)
    finally:
        v1.enable_control_flow_v2()


def test_an_update_that_is_sent_to_the_cpu_falls_back_visibly(fallbacks, setenv):
    setenv(ANYGPU_CPU_OPS="ResourceApplyFtrl")
    assert_matches_the_cpu(training(lambda: v1.train.FtrlOptimizer(0.1)))
    assert fallbacks() == {"ResourceApplyFtrl": 6}


def test_a_variable_can_be_fed():
    with tf.Graph().as_default(), tf.device("/GPU:0"):
        weights, total = variable(X), variable(X)
        step = v1.assign_add(total, tf.square(weights) * 2)
        with session() as running:
            running.run(total.initializer)
            np.testing.assert_allclose(running.run(step, {weights: X * 0 + 3}), X + 18)


def test_a_staging_area_delays_by_a_step():
    with tf.Graph().as_default(), tf.device("/GPU:0"):
        x, area = v1.placeholder(tf.float32), {"shared_name": "area"}
        put = tf.raw_ops.Stage(values=[x * 2], **area)
        got = tf.raw_ops.Unstage(dtypes=[tf.float32], **area)[0] + 1
        with session() as running:
            running.run(put, {x: X})
            np.testing.assert_array_equal(running.run([got, put], {x: -X})[0], X * 2 + 1)
            np.testing.assert_array_equal(running.run(got), 1 - X * 2)


@both_ways
def test_bad_updates_raise_what_the_cpu_raises(optimized):
    with tf.Graph().as_default(), tf.device("/GPU:0"):
        x, total = v1.placeholder(tf.float32), variable(X)
        add, replace = v1.assign_add(total, x * 2), v1.assign(total, x * 2)
        reshape = v1.assign(total, x * 2, validate_shape=False)
        with session(optimized) as running:
            with pytest.raises(tf.errors.FailedPreconditionError):
                running.run(add, {x: X})
            running.run(total.initializer)
            for update in add, replace:
                with pytest.raises(tf.errors.InvalidArgumentError):
                    running.run(update, {x: FIRST})
            np.testing.assert_array_equal(running.run(total), X)
            np.testing.assert_array_equal(running.run(reshape, {x: FIRST}), FIRST * 2)
