"""Keras on a driver that fails. It needs four devices."""

from __future__ import annotations

import itertools
import os
import signal
import tempfile
import threading
import time
from collections import Counter

import keras
import numpy as np
import pytest
import tensorflow as tf

from anygpu.runtime.devices.info import profile_for
from anygpu.runtime.native import lib
from anygpu.settings import settings
from anygpu.tensorflow.loading.startup import plugin
from faults import layer, run_checks
from faults.layer import driver

X = np.linspace(-1, 1, 48, dtype=np.float32).reshape(8, 6)
Y = X[:, :2] * 2
WIDE = 3000  # units, so that a step is several launches
UNOPENED, *USABLE = range(len(plugin.infos))
unused = iter(USABLE)

os.environ["ANYGPU_CACHE_DIR"] = tempfile.mkdtemp(dir=os.curdir)  # so that kernels are built
settings.cache_clear()
for k, info in enumerate(plugin.infos):
    plugin.infos[k], plugin.profiles[k] = layer.as_gpu(info), profile_for(info, "minimal")
with layer.failing("clCreateContext", code=layer.NOT_AVAILABLE):
    tf.config.list_logical_devices()


def new_model(units=4):
    model = keras.Sequential([keras.Input([6]), *map(keras.layers.Dense, (units, 2))])
    model.set_weights(
        [np.random.default_rng(0).normal(0, 0.3, x.shape).astype("f") for x in model.weights]
    )
    model.compile(keras.optimizers.SGD(1e-3), "mse")
    return model


def names_it(error, ordinal, *words):
    for word in (plugin.infos[ordinal].name, *words):
        assert word in error.message, error.message


def refuses_all(ordinal):
    for work in (lambda: tf.constant(X) + 1, lambda: tf.zeros([3, 5])):
        with tf.device(f"GPU:{ordinal}"), pytest.raises(tf.errors.OpError, match="must restart"):
            work().numpy()


def check_a_device_that_does_not_open():
    with tf.device(f"GPU:{UNOPENED}"), pytest.raises(tf.errors.OpError) as caught:
        (tf.constant(X) + 1).numpy()
    names_it(caught.value, UNOPENED, "NOT_AVAILABLE")


def check_every_call_of_a_training_step():
    ordinal = next(unused)
    device = plugin.devices[ordinal]

    def step():
        model.reset_metrics()
        model.set_weights(start)
        return [float(model.train_on_batch(X, Y)), *model.get_weights()]

    def survives(**fault):
        results = error = None
        with layer.failing(**fault) as failure:
            try:
                results = step()
            except tf.errors.OpError as caught:
                error = caught
        if error is None:
            np.testing.assert_equal(results, expected, failure.hit)
            assert not failure.hit or fault == {**layer.KINDS["refused"], "skip": fault["skip"]}
        else:
            names_it(error, ordinal, f"GPU:{ordinal}", f"({failure.code})")
        outcome = "lost" if lib.ag_device_loss(device.native) else "raised" if error else "right"
        if outcome == "lost":
            refuses_all(ordinal)
            layer.revive(device)
        elif error:
            assert isinstance(error, tf.errors.ResourceExhaustedError)
        return failure.hit and (failure.hit, outcome)

    with tf.device("CPU:0"):
        model = new_model(WIDE)
        start = model.get_weights()
        reference = step()
    with tf.device(f"GPU:{ordinal}"):
        model, hits = new_model(WIDE), Counter()
        expected = [step(), step()][1]
        for got, want in zip(expected, reference, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
        for fault in layer.KINDS.values():
            walk = (survives(skip=skip, **fault) for skip in itertools.count())
            hits.update(itertools.takewhile(bool, walk))
    print(f"{hits.total()} faults in a step: {dict(hits)}")
    for call in ("NDRangeKernel", "ReadBuffer", "WriteBuffer"):
        assert hits[f"clEnqueue{call}", "raised"] and hits[f"clEnqueue{call}", "lost"]


def check_a_build_that_fails_can_be_tried_again():
    ordinal, function = next(unused), tf.function(lambda x: x * 7 - 1)
    with tf.device(f"GPU:{ordinal}"):
        x = tf.constant(X)
        for work in (function, tf.negative):
            refusal = layer.failing("clBuild", times=layer.FOR_GOOD, code=layer.BUILD_FAILURE)
            with refusal, pytest.raises(tf.errors.OpError) as caught:
                work(x)
            names_it(caught.value, ordinal, "BUILD_PROGRAM_FAILURE")
        np.testing.assert_allclose([function(x), -x], [X * 7 - 1, -X], atol=1e-6)


def check_a_device_that_is_lost_while_memory_grows():
    ordinal = next(unused)
    gone = layer.failing(**layer.KINDS["gone"])
    with tf.device(f"GPU:{ordinal}"), gone as failure, pytest.raises(tf.errors.OpError) as caught:
        tf.constant(X)
    assert failure.hit == "clCreateBuffer"
    names_it(caught.value, ordinal, "OUT_OF_RESOURCES", "must restart")
    refuses_all(ordinal)
    with tf.device(f"GPU:{USABLE[0]}"):
        good = tf.constant(X)
    with tf.device(f"GPU:{ordinal}"), pytest.raises(tf.errors.InternalError, match="must restart"):
        tf.identity(good)
    np.testing.assert_array_equal(good, X)


def check_an_allocation_that_the_driver_refuses():
    ordinal = USABLE[0]
    with tf.device(f"GPU:{ordinal}"):
        variable = tf.Variable(1.0)
        step = tf.function(lambda n: tf.fill([n], variable.assign_add(1.0)))
        driver.budget, driver.is_lazy = driver.own_bytes, True
        with pytest.raises(tf.errors.ResourceExhaustedError) as caught:
            step(tf.constant(1 << 22))
        driver.budget = 2**62
        names_it(caught.value, ordinal, "No variable has changed")
        assert step(tf.constant(1 << 22)).numpy()[-1] == 2


def press_control_c(is_time, work):
    """Returns how long the KeyboardInterrupt took."""
    pressed = []

    def press():
        while not is_time():
            time.sleep(0.01)
        pressed.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=press, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        work()
    return time.monotonic() - pressed[0]


def can_be_saved(model):
    model.save("interrupted.keras")
    loaded = keras.saving.load_model("interrupted.keras", compile=False)
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())
    assert np.isfinite(model.train_on_batch(X, Y))


def check_control_c_stops_a_build_that_never_ends():
    with tf.device(f"GPU:{USABLE[0]}"):
        model, x = new_model(5), tf.constant(X)
        model.optimizer.build(model.trainable_variables)
        hold = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda *_: setattr(driver, "holds_builds", True)
        )
        with tf.Graph().as_default(), tf.device(f"GPU:{USABLE[0]}"):
            fed = tf.compat.v1.placeholder(tf.float32)
            session, fetched = tf.compat.v1.Session(), tf.sin(fed) * 3
        works = {
            "fit": lambda: model.fit(X, Y, verbose=0, callbacks=[hold]),
            "an eager op": lambda: tf.cos(x),
            "a session": lambda: session.run(fetched, {fed: X}),
        }
        for name, work in works.items():
            try:
                seconds = press_control_c(lambda: driver.holds_builds and driver.builds_held, work)
            finally:
                driver.holds_builds = False
            print(f"Ctrl-C in a build for {name}: {seconds:.2f} s")
            while driver.builds_held:
                time.sleep(0.01)
            driver.holds_builds = True
        driver.holds_builds = False
        np.testing.assert_allclose(tf.cos(x), np.cos(X), rtol=1e-5)
        np.testing.assert_allclose(works["a session"](), np.sin(X) * 3, rtol=1e-5)
        can_be_saved(model)


def check_control_c_stops_a_step_of_hours():
    class Slow(keras.layers.Layer):
        def call(self, x):  # its state is too large for one kernel to take all the iterations
            def iteration(k, state):
                return k + 1, state - tf.reduce_mean(state)

            return tf.while_loop(lambda k, _: k < 10**7, iteration, (0, tf.tile(x, [1, 1000])))[1][
                :, :6
            ]

    with tf.device(f"GPU:{USABLE[0]}"):
        model = new_model()
        slow = keras.Sequential([keras.Input([6]), Slow(), model])
        slow.compile("sgd", "mse")
        device = plugin.devices[USABLE[0]]
        before, driver.item_nanoseconds = device.launches, 100
        seconds = press_control_c(
            lambda: device.launches > before + 50, lambda: slow.fit(X, Y, verbose=0)
        )
        driver.item_nanoseconds = 0
        print(f"Ctrl-C in a step: {seconds:.2f} s")
        assert int(slow.optimizer.iterations) == 0
        np.testing.assert_equal(model.get_weights(), new_model().get_weights())
        can_be_saved(model)


def check_a_step_that_has_begun_to_update_finishes():
    def step():
        first, second = variables
        first.assign_add(tf.ones_like(first))
        count = tf.size(tf.unique(first[:2]).y)  # it is 1, and splits the step in two clusters
        second.assign_add(tf.ones_like(second) * tf.cast(count, tf.float32))

    with tf.device(f"GPU:{USABLE[0]}"):
        variables = [tf.Variable(np.zeros(300_000, "f")) for _ in range(2)]
        device, function = plugin.devices[USABLE[0]], tf.function(step, autograph=False)
        for count in (1, 2):
            before, driver.item_nanoseconds = device.launches, 3000
            press_control_c(lambda before=before: device.launches > before, function)
            driver.item_nanoseconds = 0
            assert [set(x.numpy()) for x in variables] == [{count}] * 2


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
    run_checks(globals())
