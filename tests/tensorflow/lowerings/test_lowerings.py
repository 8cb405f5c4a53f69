"""The lowerings, evaluated in NumPy, against TensorFlow's CPU kernels."""

from __future__ import annotations

import keras
import numpy as np
import pytest
import tensorflow as tf
from op_runs.evaluated import check_lowered, computed, lowered
from op_table import BAD_ROWS, ROWS
from op_table.complex_numbers import COMPLEX_ROWS

from anygpu.ir import checks
from anygpu.ir.compose import parameter
from anygpu.ir.graph import Invalid
from anygpu.ir.symbolic.sizes import Scope
from anygpu.ir.symbolic.valuation import Valuation
from anygpu.tensorflow.api.nodes import Operation, source_of
from anygpu.tensorflow.api.status import StatusError
from anygpu.tensorflow.lowerings.lower import lower, obstacle
from anygpu.tensorflow.lowerings.registry import COMPLEX_LOWERINGS, LOWERINGS, Variable

# The functions of test_ops.py have concrete sizes.
sizes = pytest.mark.parametrize(
    "symbolic", [pytest.param(False, marks=pytest.mark.slow), True], ids=["concrete", "symbolic"]
)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with tf.device("/CPU:0"):
        yield


@sizes
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.id)
def test_lowering_matches_the_cpu(row, symbolic):
    check_lowered(row, row.run(), symbolic)


@sizes
@pytest.mark.parametrize("row", BAD_ROWS, ids=lambda row: row.id)
def test_lowering_rejects_what_the_cpu_rejects(row, symbolic):
    with pytest.raises(tf.errors.OpError):
        row.run()
    with pytest.raises((Invalid, StatusError)):
        lowered(row, symbolic)


def test_every_lowering_has_a_row():
    assert {row.op for row in ROWS} == set(LOWERINGS)
    assert {row.op for row in COMPLEX_ROWS} == set(COMPLEX_LOWERINGS)


def assert_serves_any_batch(function, *arrays):
    """Lower a whole graph with a symbolic batch, and check its guards and its results."""
    scope, given, values = Scope(), {}, {}
    batch = scope.symbol(len(arrays[0]))
    specs = [tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in arrays]
    concrete = tf.function(function, autograph=False).get_concrete_function(*specs)
    graph = concrete.graph

    def fed(array, shape):
        value = parameter("x", shape, array.dtype)
        given[value.node] = array
        return value

    for tensor, array in zip(graph.inputs, arrays, strict=False):
        values[tensor.op.name] = [fed(array, [batch, *array.shape[1:]])]
    names = {id(outer): inner.op.name for outer, inner in graph.captures}
    for variable in graph.variables:
        initial = np.asarray(variable.numpy())
        values[names.pop(id(variable.handle))] = [Variable(fed(initial, initial.shape))]
    for outer, inner in graph.captures:
        if id(outer) in names:
            values[inner.op.name] = [fed(np.asarray(outer), list(outer.shape))]
    for op in graph.get_operations():
        if op.name not in values:
            operation = Operation(op.node_def)
            assert obstacle(operation, has_float64=True) is None, op.type
            inputs = [values[name][k] for name, k in map(source_of, op.node_def.input) if k >= 0]
            with checks.collecting():
                values[op.name] = lower(operation, inputs)

    for other in (2, 64, 1001):
        assert Valuation([other]).satisfies(scope.guards.values())
    results = [values[x.op.name][x.value_index] for x in graph.outputs]
    results += [values[inner.op.name][0].value for inner in variable_inputs(graph)]
    actual = computed(results, given)
    expected = [*tf.nest.flatten(concrete(*map(tf.constant, arrays))), *graph.variables]
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want.numpy(), rtol=1e-5, atol=1e-5)


def variable_inputs(graph):
    inner = {id(outer): inner for outer, inner in graph.captures}
    return [inner[id(variable.handle)] for variable in graph.variables]


SHAPE_ARITHMETIC = {
    "mean": lambda x: tf.reduce_mean(x),
    "mean of rows": lambda x: tf.reduce_mean(x, 0),
    "sum and max": lambda x: tf.reduce_sum(x, -1) * tf.reduce_max(x, 1),
    "broadcast": lambda x: x / tf.reduce_sum(x * x, 0, keepdims=True),
    "flatten": lambda x: tf.reshape(x, [tf.size(x) // 2, -1]),
    "infer the batch": lambda x: tf.reshape(x, [-1, 3, 2]),
    "halve": lambda x: x[: tf.shape(x)[0] // 2],
    "remainder": lambda x: x * tf.cast(tf.shape(x)[0] % 4, x.dtype),
    "slice": lambda x: x[1:, ::2],
    "range": lambda x: x * tf.cast(tf.range(tf.shape(x)[0]), x.dtype)[:, None],
    "concat": lambda x: tf.concat([x, tf.ones(tf.shape(x))], 0),
    "tile": lambda x: tf.tile(x, tf.tile([2], [tf.rank(x)])),
    "select": lambda x: x * tf.ones(tf.where(tf.shape(x) > 0, tf.shape(x), 1)),
    "all equal": lambda x: x * tf.cast(tf.reduce_all(tf.shape(x) == tf.shape(-x)), x.dtype),
}


def with_gradient(function):
    def both(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.sin(function(x))
        return y, tape.gradient(y, x)

    return both


@pytest.mark.parametrize("name", SHAPE_ARITHMETIC)
def test_shape_arithmetic_keeps_the_batch_symbolic(name):
    x = np.random.default_rng(0).random((7, 6), np.float32)
    assert_serves_any_batch(with_gradient(SHAPE_ARITHMETIC[name]), x)


@pytest.mark.parametrize(
    ("optimizer", "loss", "activation"),
    [
        ("sgd", "mse", "relu"),
        ("rmsprop", "mae", "gelu"),
        ("adam", "sparse_categorical_crossentropy", "silu"),
        ("adamw", "categorical_crossentropy", "mish"),
        ({"class_name": "SGD", "config": {"momentum": 0.9}}, "binary_crossentropy", "hard_sigmoid"),
    ],
)
def test_a_keras_training_step_lowers_for_any_batch(optimizer, loss, activation):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input([6]),
            layers.Dense(5, activation, use_bias=False),
            layers.BatchNormalization(),
            layers.Dropout(0.25),
            layers.LayerNormalization(),
            layers.Dense(3, "sigmoid" if loss.startswith("binary") else "softmax"),
        ]
    )
    model.compile(optimizer, loss, metrics=["accuracy"], jit_compile=False)
    random = np.random.default_rng(0)
    x, labels = random.standard_normal((7, 6), np.float32), random.integers(0, 3, 7)
    y = labels if loss.startswith("sparse") else np.eye(3, dtype=np.float32)[labels]
    assert_serves_any_batch(lambda x, y: model.train_step((x, y)), x, y)


ACTIVATIONS = """celu elu exponential gelu glu hard_shrink hard_sigmoid hard_silu hard_tanh
    leaky_relu log_sigmoid log_softmax mish relu relu6 selu sigmoid silu soft_shrink softmax
    softplus softsign squareplus tanh tanh_shrink"""
INITIALIZERS = "glorot_uniform he_normal identity ones random_normal truncated_normal"


@pytest.mark.parametrize("name", ACTIVATIONS.split())
def test_a_keras_activation_lowers_for_any_batch(name):
    x = np.random.default_rng(0).standard_normal((7, 6), np.float32)
    assert_serves_any_batch(with_gradient(getattr(keras.activations, name)), x)


@pytest.mark.parametrize("name", INITIALIZERS.split())
def test_a_keras_initializer_lowers(name):
    initializer = keras.initializers.get(name)
    assert_serves_any_batch(lambda x: x @ initializer((6, 5)), np.eye(6, dtype=np.float32))
