"""The traces that stand in for eager recurrent layers, against the same layers run op by op.

A trace is chosen in the same way for any device, so these run on the CPU and build no kernels.
"""

from __future__ import annotations

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from against_cpu import noise
from keras import layers
from speed_patches import needs_speed_patches, without

from anygpu.tensorflow.patches.speed import traced

X = noise(2, 3, 4)
MASK = np.array([[True, False, True], [True, True, False]])


@pytest.fixture(autouse=True)
def on_the_cpu(plugin):
    with tf.device("/CPU:0"):
        yield


@pytest.fixture
def traces(monkeypatch):
    """Gets an item for each trace that is begun."""
    made, original = [], traced._Trace
    monkeypatch.setattr(traced, "_Trace", lambda *x: made.append(original(*x)) or made[-1])
    return made


def built(layer, shape=X.shape):
    layer.build(shape)
    for k, variable in enumerate(layer.trainable_variables):
        variable.assign(np.random.default_rng(k).normal(0, 0.5, variable.shape))
    return layer


def assert_as_op_by_op(work, patch="eager_rnn", tolerance=1e-5):
    actual = tf.nest.flatten(work())
    with without(patch):
        expected = tf.nest.flatten(work())
    assert [x is None for x in actual] == [x is None for x in expected]
    assert any(np.any(x) for x in expected if x is not None)
    for got, want in zip(actual, expected, strict=True):
        if want is not None:
            assert np.asarray(got).dtype == np.asarray(want).dtype
            np.testing.assert_allclose(np.float64(got), np.float64(want), atol=tolerance)


def with_gradients(layer, *others, **named):
    x = tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch([x, *others])
        y = layer(x, **named)
        loss = tf.reduce_sum(tf.sin(y))
    return y, tape.gradient(loss, [x, *others, *(w.value for w in layer.weights)])


def setting(path, value):
    *owners, name = path.split(".")
    return lambda layer: setattr(functools.reduce(getattr, owners, layer), name, value)


def replace_the_kernel(layer):
    layer.cell._tracker.unlock()
    layer.cell.kernel = keras.Variable(noise(*layer.cell.kernel.shape))


def swap_the_kernels(layer):
    layer.cell.kernel, layer.cell.recurrent_kernel = layer.cell.recurrent_kernel, layer.cell.kernel


def replace_the_cell(layer):
    layer._tracker.unlock()
    layer.cell = built(layers.LSTMCell(4, activation="relu"), X.shape[::2])


def stack():
    return layers.RNN([layers.SimpleRNNCell(4), layers.SimpleRNNCell(4)])


CHANGES = {
    "use_bias": (lambda: layers.LSTM(4), setting("cell.use_bias", False)),
    "activation": (lambda: layers.GRU(4), setting("cell.activation", tf.nn.relu)),
    "activation layer": (
        lambda: layers.SimpleRNN(4),
        lambda layer: vars(layer.cell).update(activation=layers.LeakyReLU(0.5)),
    ),
    "reset_after": (lambda: layers.GRU(4, use_bias=False), setting("cell.reset_after", False)),
    "direction": (lambda: layers.SimpleRNN(4), setting("go_backwards", True)),
    "dtype policy": (lambda: layers.SimpleRNN(4), setting("cell.dtype_policy", "mixed_bfloat16")),
    "no bias": (lambda: layers.SimpleRNN(4), setting("cell.bias", None)),
    "an array": (lambda: layers.SimpleRNN(4), setting("cell.bias", noise(4))),
    "new weight": (lambda: layers.SimpleRNN(4), replace_the_kernel),
    "swapped weights": (lambda: layers.SimpleRNN(4), swap_the_kernels),
    "new cell": (lambda: layers.LSTM(4), replace_the_cell),
    "inner cell": (stack, lambda layer: setattr(layer.cell.cells[1], "activation", tf.sigmoid)),
    "order of cells": (stack, lambda layer: layer.cell.cells.reverse()),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_the_first_call_is_seen(name):
    make, change = CHANGES[name]
    layer = built(make())
    before = layer(X)
    change(layer)
    assert_as_op_by_op(lambda: layer(X), tolerance=2**-7 if name == "dtype policy" else 1e-5)
    assert np.abs(layer(X) - before).max() > 1e-4


@needs_speed_patches
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: layers.LSTM(4, dropout=0.5, recurrent_dropout=0.5), X.shape),
        (lambda: layers.GRU(4, stateful=True, dtype="mixed_float16"), X.shape),
        (stack, X.shape),
        (lambda: layers.ConvLSTM1D(2, 2), (2, 3, 4, 1)),
    ],
)
def test_a_built_in_cell_is_traced_once(make, shape, traces):
    layer = built(make(), shape)
    for _ in range(3):
        layer(noise(*shape), training=True)
        layer.trainable_variables[0].assign_add(layer.trainable_variables[0])
    assert [x._is_traceable and x._forward.experimental_get_tracing_count() for x in traces] == [1]


def test_frozen_weights_and_a_tensor_that_takes_a_weights_place():
    layer, scale = built(layers.SimpleRNN(4)), tf.constant(0.5)
    with_gradients(layer)
    kernel = layer.cell.recurrent_kernel
    layer.cell.kernel.trainable = False

    def scaled(x):
        layer.cell.recurrent_kernel = kernel * scale
        return layer(x)

    scaled.weights = layer.weights
    assert_as_op_by_op(lambda: with_gradients(scaled, scale))


def test_a_gradient_has_the_settings_and_weights_of_its_own_call():
    def work():
        layer = built(layers.SimpleRNN(4))
        with tf.GradientTape() as tape:
            y = layer(X)
        layer.cell.activation = keras.activations.relu
        layer.cell.recurrent_kernel.assign(noise(4, 4))
        return tape.gradient(y, layer.trainable_variables)

    assert_as_op_by_op(work)


def test_a_scripts_python_runs_in_every_iteration(monkeypatch):
    calls = []

    def noting(function):
        @functools.wraps(function)
        def noted(*arguments, **named):
            calls.append(tf.executing_eagerly())
            return function(*arguments, **named)

        return noted

    class Own(layers.SimpleRNNCell):
        call = noting(layers.SimpleRNNCell.call)

    def check(layer):
        calls.clear()
        layer(X), layer(X)
        assert calls == [True] * 2 * (X.shape[1] + 1)  # Keras first tries one iteration

    check(built(layers.RNN(Own(4))))
    check(built(layers.SimpleRNN(4, activation=noting(keras.activations.tanh))))
    first, second = built(layers.SimpleRNN(4)), built(layers.SimpleRNN(4))
    first(X), second(X)
    first.cell.call = noting(first.cell.call)
    check(first)
    monkeypatch.setattr(layers.SimpleRNNCell, "call", noting(layers.SimpleRNNCell.call))
    check(second)


@needs_speed_patches
def test_a_random_activation_is_not_drawn_again_for_the_gradient(traces):
    built(layers.SimpleRNN(4, activation=tf.random.shuffle))(X)
    assert [x._is_traceable for x in traces] == [False]


@needs_speed_patches
def test_a_script_that_debugs_sees_each_op(traces):
    layer = built(layers.SimpleRNN(4))
    tf.config.run_functions_eagerly(True)
    try:
        layer(X)
    finally:
        tf.config.run_functions_eagerly(False)
    assert not traces


def forward_mode(layer, x):
    with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
        y = layer(x)
    return accumulator.jvp(y)


def forward_mode_by_a_weight(layer, x):
    weight = tf.nest.flatten(layer.trainable_weights)[1]
    weight = weight if isinstance(weight, tf.Variable) else weight.value
    with tf.autodiff.ForwardAccumulator(weight, tf.ones(weight.shape)) as accumulator:
        y = layer(x)
    return accumulator.jvp(y)


def forward_over_backward(layer, x):
    """The tangent reaches only the layer's gradient, by way of the loss."""
    scale = tf.constant(2.0)
    with tf.autodiff.ForwardAccumulator(scale, 1.0 * scale) as accumulator:
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.sin(scale * layer(x))
        gradient = tape.gradient(loss, x)
    return accumulator.jvp(gradient)


def backward_over_backward(layer, x):
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, mask=tf.constant(MASK))
        penalty = tape.gradient(y, x) ** 2
    return outer.gradient(penalty, x)


def jacobian(layer, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x)
    return tape.jacobian(y, x)


DERIVATIVES = [
    *(forward_mode, forward_mode_by_a_weight, forward_over_backward, backward_over_backward),
    pytest.param(jacobian, marks=pytest.mark.slow),
]


@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_a_derivative(derivative):
    layer = built(layers.SimpleRNN(4))
    assert_as_op_by_op(lambda: derivative(layer, tf.constant(X)))


def test_tf_keras():
    layer = built(pytest.importorskip("tf_keras").layers.GRU(4))

    def work():
        layer.go_backwards = False
        first = layer(tf.constant(X))
        layer.go_backwards = True
        return first, layer(tf.constant(X)), [f(layer, tf.constant(X)) for f in DERIVATIVES[:3]]

    assert_as_op_by_op(work, "legacy_eager_gru")
