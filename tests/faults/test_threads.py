"""Many threads on one device, and the caches that they share."""

from __future__ import annotations

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import tensorflow as tf

from anygpu.caching import LruCache
from anygpu.runtime.counters import counters
from anygpu.tensorflow.execution import planner

THREADS, TURNS = 8, 12


def test_eight_threads_predict_and_update_shared_variables(gpu):
    random = np.random.default_rng(0)
    weights = random.integers(-3, 4, [5, 3]).astype(np.float32)
    with tf.device(gpu):
        model = keras.Sequential([keras.Input([5]), keras.layers.Dense(3, "relu", use_bias=False)])
        model.set_weights([weights])
        total, mirror = tf.Variable(np.zeros(3, "f")), tf.Variable(np.zeros(3, "f"))
    start = threading.Barrier(THREADS)

    @tf.function(input_signature=[tf.TensorSpec([None, 3])])
    def add(y):
        sums = tf.reduce_sum(y, 0)
        return total.assign_add(sums) + mirror.assign_sub(sums)

    def work(rows):
        start.wait()
        with tf.device(gpu):
            np.testing.assert_array_equal(
                model.predict(rows, verbose=0), np.maximum(rows @ weights, 0)
            )
            for count in range(2, TURNS):
                y = model.predict_on_batch(rows[:count])
                np.testing.assert_array_equal(y, np.maximum(rows[:count] @ weights, 0))
                np.testing.assert_array_equal(add(y), 0, "a step updates both variables at once")

    inputs = random.integers(-3, 4, [THREADS, TURNS, 5]).astype(np.float32)
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(work, inputs))
    outputs = np.maximum(inputs @ weights, 0)
    np.testing.assert_array_equal(total, sum(outputs[:, :n].sum((0, 1)) for n in range(2, TURNS)))


def test_plans_are_bounded_and_evicted_under_running_threads(plugin):
    function = tf.function(lambda x: x * 2 + 1, input_signature=[tf.TensorSpec([None])])
    sizes, held = range(2, 1502), len(plugin._replayed)

    def is_right(size):
        return (function(np.full(size, size, np.float32)).numpy() == 2 * size + 1).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, sizes))
    assert len(plugin._replayed) - held < 1200
    plans = counters.plans
    assert all(map(is_right, sizes[:100]))
    assert counters.plans > plans


def test_a_plan_outlives_the_program_that_its_planner_forgot(plugin, monkeypatch):
    monkeypatch.setattr(planner, "_MOST_FAMILIES", 1)
    monkeypatch.setattr(plugin.devices[0].builder, "_recent", LruCache(0))
    function = tf.function(lambda x: x * 3 - 2, input_signature=[tf.TensorSpec(None)])
    inputs, known = [np.ones([7] * rank, np.float32) for rank in (1, 2)], set(plugin._replayed)
    for x in inputs * 2:
        np.testing.assert_array_equal(function(x), x)
        gc.collect()
    programs = [
        weakref.ref(x.binding.executable) for k, x in plugin._replayed.items() if k not in known
    ]
    del function
    gc.collect()
    tf.function(lambda x: x * 3 - x)(inputs[0])  # what is gone is noticed at the next plan
    gc.collect()
    assert sum(program() is None for program in programs) == 1, "the planner keeps one"
