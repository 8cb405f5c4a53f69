"""The traces that stand in for an optimizer's eager update, against TensorFlow's CPU kernels."""

from __future__ import annotations

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from against_cpu import noise
from keras import optimizers
from speed_patches import needs_speed_patches, without

from anygpu.tensorflow.patches.speed import catalog

pytestmark = pytest.mark.usefixtures("plugin")
START = noise(3, 5)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def trained(make, between=lambda *_: None, gradient_of=tf.sin, steps=3):
    """Two variables of one shape share a trace, and must not share their slots."""
    optimizer, variables = make(), [keras.Variable(START), tf.Variable(START[::-1] * 2)]
    for step in range(steps):
        optimizer.apply([gradient_of(tf.convert_to_tensor(x)) for x in variables], variables)
        between(optimizer, step)
    return [x.numpy() for x in (*variables, *optimizer.variables)]


def assert_as_on_the_cpu(*arguments, **named):
    with tf.device("/CPU:0"), without("eager_updates"):
        expected = trained(*arguments, **named)
    assert np.abs(expected[0] - START).max() > 1e-4
    for got, want in zip(trained(*arguments, **named), expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)


@pytest.fixture
def traces(monkeypatch):
    """Gets an item for each trace that is made."""
    from anygpu.tensorflow.patches.speed import optimizers as patch

    made, original = [], patch._trace
    monkeypatch.setattr(patch, "_trace", lambda *x: made.append(original(*x)) or made[-1])
    return made


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Adam", {"amsgrad": True}),
        ("SGD", {"momentum": 0.5, "nesterov": True}),
        slow("RMSprop", {"momentum": 0.5, "centered": True}),
        slow("Adam", {"clipnorm": 0.5, "use_ema": True}),
        slow("Adam", {"gradient_accumulation_steps": 2}),
        slow("Nadam", {}),
        *(slow(rule.name, {}) for rule in catalog.TRACED_OPTIMIZERS.values()),
    ],
)
def test_an_optimizer(name, settings):
    assert_as_on_the_cpu(lambda: getattr(optimizers, name)(0.5, **settings))


def test_a_new_rate_or_setting_is_seen():
    def change(optimizer, step):
        optimizer.learning_rate, optimizer.momentum = 0.1 * (step + 2), 0.1 * (step + 1)

    assert_as_on_the_cpu(lambda: optimizers.SGD(0.1, 0.9), change, steps=7)
    schedule = optimizers.schedules.ExponentialDecay(0.5, 1, 0.5)
    assert_as_on_the_cpu(lambda: optimizers.SGD(schedule, 0.9))


@needs_speed_patches
def test_a_trace_serves_other_variables_and_optimizers_with_a_launch_each(plugin, traces):
    optimizer, variable, gradient = optimizers.SGD(0.1, 0.123), keras.Variable(START), tf.sin(START)
    trained(lambda: optimizers.SGD(0.2, 0.123))
    optimizer.build([variable])
    before = plugin.devices[0].launches
    optimizer.apply([gradient], [variable])
    assert len(traces) == 1 and plugin.devices[0].launches - before <= 3  # two count the step


@needs_speed_patches
def test_a_setting_that_keeps_changing_is_traced_only_a_few_times(traces):
    def change(optimizer, step):
        optimizer.momentum = 0.01 * (step + 1)

    trained(lambda: optimizers.SGD(0.1, 0.321), change, steps=8)
    assert len(traces) == 4


def test_a_scripts_python_runs_at_every_update(monkeypatch):
    calls = []

    def noting(function):
        return lambda *arguments: calls.append(tf.executing_eagerly()) or function(*arguments)

    def with_own_method():
        optimizer = optimizers.SGD(0.1)
        optimizer.assign_sub = noting(optimizer.assign_sub)
        return optimizer

    trained(type("SGD", (optimizers.SGD,), {"update_step": noting(optimizers.SGD.update_step)}))
    trained(with_own_method)
    monkeypatch.setattr(optimizers.SGD, "update_step", noting(optimizers.SGD.update_step))
    trained(optimizers.SGD)
    assert calls == [True] * 18


@pytest.mark.parametrize(
    "gradient_of",
    [
        lambda x: tf.IndexedSlices(x[:1], tf.constant([2]), tf.constant([3, 5])),
        lambda x: x[0],
        lambda x: tf.cast(x, tf.float64),
    ],
    ids=["sparse", "broadcast", "another type"],
)
def test_an_unusual_gradient(gradient_of):
    assert_as_on_the_cpu(lambda: optimizers.SGD(0.1, 0.9), gradient_of=gradient_of)


def test_an_earlier_read_keeps_its_value():
    variable = keras.Variable(START)
    read = tf.convert_to_tensor(variable)
    optimizers.SGD(1.0).apply([read], [variable])
    np.testing.assert_array_equal([read, variable], [START, 0 * START])


def test_a_trace_serves_each_device_and_keeps_no_variable(plugin):
    for ordinal in (1, 0):
        with tf.device(f"GPU:{ordinal}"):
            optimizer, variable = optimizers.SGD(1.0, 0.25), tf.Variable(START)
            optimizer.build([variable])
            before = plugin.devices[1 - ordinal].launches
            optimizer.apply([tf.constant(START)], [variable])
        assert plugin.devices[1 - ordinal].launches == before and not variable.numpy().any()
        kept = weakref.ref(variable)
        del optimizer, variable
        gc.collect()
        assert kept() is None
