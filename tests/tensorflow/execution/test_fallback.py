"""Ops without a lowering: counted when they run on the CPU, and refused by ANYGPU_STRICT."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

from anygpu.tensorflow.lowerings.registry import LOWERINGS

X = np.linspace(0.1, 2, 12, dtype=np.float32).reshape(3, 4)


def spence(x):
    """The dilogarithm is rare enough in models to stay without a lowering."""
    return tf.math.special.spence(x * 0.5) + 1


def in_a_loop(x):
    return tf.while_loop(lambda k, _: k < 3, lambda k, x: (k + 1, spence(x)), (0, x))[1]


def without_grappler(x):
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    try:
        return tf.function(spence)(x)
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})


# Each with the number of times that it runs the op.
CALLS = {
    "eager": (spence, 1),
    "function": (lambda x: tf.function(spence)(x), 1),
    "jit_compile": (lambda x: tf.function(spence, jit_compile=True)(x), 1),
    "loop": (lambda x: tf.function(in_a_loop)(x), 3),
    "disable_meta_optimizer": (without_grappler, 1),
}


@pytest.mark.parametrize("name", CALLS)
def test_strict_raises(plugin, name):
    with pytest.raises(tf.errors.UnimplementedError, match=r"ANYGPU_STRICT.*Spence.*no lowering"):
        CALLS[name][0](tf.constant(X)).numpy()


@pytest.mark.parametrize("name", CALLS)
def test_the_fallback_is_right_and_counted(fallbacks, name):
    call, runs = CALLS[name]
    with tf.device("/CPU:0"):
        expected = (in_a_loop if name == "loop" else spence)(tf.constant(X))
    np.testing.assert_array_equal(call(tf.constant(X)), expected)
    assert fallbacks() == {"Spence": runs}


def test_strict_allows_what_the_user_puts_on_the_cpu(plugin):
    @tf.function
    def function(x):
        with tf.device("/CPU:0"):
            y = spence(x)
        return y * 2

    with tf.device("/CPU:0"):
        expected = spence(X) * 2
    np.testing.assert_array_equal(function(tf.constant(X)), expected)


def test_strict_allows_strings_input_pipelines_and_factorisations(plugin):
    assert tf.strings.to_number(tf.as_string(tf.constant(1.5) * 2)) == 3
    assert next(iter(tf.data.Dataset.from_tensors(2.0).map(spence))) == 1
    np.testing.assert_allclose(tf.matmul(*tf.linalg.qr(X)), X, atol=1e-6)


def refuse(op, monkeypatch):
    """Every op of these kinds has a lowering."""
    monkeypatch.setitem(LOWERINGS, op, replace(LOWERINGS[op], applies=lambda _: False))


def power_sign(variable, momentum):
    tf.raw_ops.ResourceApplyPowerSign(
        var=variable.handle,
        m=momentum.handle,
        lr=0.5,
        logbase=1.0,
        sign_decay=0.5,
        beta=0.5,
        grad=X,
    )


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "loop"])
def test_the_fallback_updates_device_variables(fallbacks, monkeypatch, traced):
    refuse("ResourceApplyPowerSign", monkeypatch)

    def train(variables):
        for _ in tf.range(3):
            power_sign(*variables)
            variables[0].assign_add(X)

    def trained(device):
        with tf.device(device):
            variables = tf.Variable(X), tf.Variable(-X)
            before = variables[0].read_value()
            (tf.function(train) if traced else train)(variables)
        assert variables[0].device.endswith(device[1:])
        return [x.numpy() for x in (before, *variables)]

    np.testing.assert_array_equal(trained("/GPU:0"), trained("/CPU:0"))
    assert fallbacks() == {"ResourceApplyPowerSign": 3}


def test_a_refused_update_changes_no_variable(plugin, monkeypatch):
    refuse("ResourceApplyPowerSign", monkeypatch)
    variable, momentum = tf.Variable(X), tf.Variable(X)
    with pytest.raises(tf.errors.UnimplementedError, match="ResourceApplyPowerSign"):
        power_sign(variable, momentum)
    np.testing.assert_array_equal(variable.numpy(), X)


def test_a_seeded_random_op_advances_in_the_fallback(fallbacks, monkeypatch):
    refuse("RandomPoissonV2", monkeypatch)

    def draws(device):
        tf.random.set_seed(3)
        with tf.device(device):
            return [tf.random.poisson([9], 5.0, seed=4).numpy() for _ in range(2)]

    try:
        np.testing.assert_array_equal(draws("/GPU:0"), draws("/CPU:0"))
    finally:
        tf.random.set_seed(None)
    assert fallbacks() == {"RandomPoissonV2": 2}
