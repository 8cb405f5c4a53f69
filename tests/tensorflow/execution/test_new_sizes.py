"""An eager op builds nothing for a new size, and keeps its bits when it proves hot."""

from __future__ import annotations

import sys

import numpy as np
import pytest
import tensorflow as tf
from against_cpu import assert_as_on_the_cpu, noise

from anygpu.caching import LruCache
from anygpu.runtime.counters import counters
from anygpu.tensorflow.execution import hot

WIDTH, HEADS = 32, 2


@pytest.fixture(autouse=True)
def no_op_has_run(plugin, monkeypatch):
    monkeypatch.setattr(plugin, "_op_planners", LruCache(512))
    monkeypatch.setattr(hot, "HOT", 1 << 34)
    tf.random.set_seed(0)  # which makes TensorFlow forget its kernels
    yield
    plugin.preparer.background.wait()


def encoder(length, batch=2):
    tokens = np.arange(batch * length).reshape(batch, length) % 50
    x = tf.gather(noise(50, WIDTH), tokens) + tf.constant(noise(600, WIDTH))[:length]
    heads = tf.transpose(
        tf.reshape(x @ noise(WIDTH, WIDTH), [batch, length, HEADS, -1]), [0, 2, 1, 3]
    )
    mixed = tf.nn.softmax(tf.matmul(heads, heads, transpose_b=True)) @ heads
    return tf.reduce_mean(mixed, -1), tf.reduce_max(mixed, 2)


@pytest.mark.parametrize(
    "first",
    [16, pytest.param(2, marks=pytest.mark.slow), pytest.param(300, marks=pytest.mark.slow)],
)
def test_an_encoder_builds_nothing_at_a_new_length(gpu, first):
    """The first length may equal a head's width, the batch size or an axis."""
    assert_as_on_the_cpu(gpu, lambda: encoder(first))
    programs = counters.programs
    for length, batch in [(7, 2), (2, 3), (32, 2), (129, 2), (400, 2)]:
        assert_as_on_the_cpu(gpu, lambda length=length, batch=batch: encoder(length, batch))
    assert counters.programs == programs


@pytest.mark.parametrize("method", ["nearest", pytest.param("bilinear", marks=pytest.mark.slow)])
def test_images_of_any_size_are_resized_by_one_program(method):
    programs = counters.programs
    for sides in [(15, 9), (2, 3), (9, 28), (333, 46), (5, 2049)]:
        image = noise(1, *sides, 3)
        assert_as_on_the_cpu("/GPU:0", lambda x=image: tf.image.resize(x, [14, 41], method))
    assert counters.programs == programs + 1


def test_a_sort_serves_all_shorter_rows(gpu):
    def largest(length):
        return lambda: tf.math.top_k(noise(3, length).round(1), min(length, 100))

    assert_as_on_the_cpu(gpu, largest(1100))
    programs = counters.programs
    for length in (1024, 256, 100, 31):
        assert_as_on_the_cpu(gpu, largest(length))
    assert counters.programs == programs


def product(m, k, n, dtype=tf.float32, **options):
    a = noise(*((k, m) if options.get("transpose_a") else (m, k)))
    b = noise(*((n, k) if options.get("transpose_b") else (k, n)))
    with tf.device("/CPU:0"):
        a, b = tf.cast(np.maximum(a, 0), dtype), tf.cast(b, dtype)
    return lambda: tf.matmul(a, b, **options)


def convolution(side):
    return lambda: tf.nn.conv2d(noise(2, side, side, 24), noise(5, 5, 24, 8), 2, "SAME")


def underflow(side):
    a, b = np.zeros((side, 40), np.float32), np.full((40, 8 * side), 1e-30, np.float32)
    a[:, 7] = -1e-30
    return lambda: tf.matmul(a, b)


_SLOW = {
    "few results": (product(3, 3, 3), product(20, 3001, 9)),
    "few rows": (product(300, 30, 30), product(3, 700, 600)),
    "a gradient": (product(9, 9, 9, transpose_a=True), product(200, 601, 1100, transpose_a=True)),
    "halves": (product(5, 5, 5, tf.float16), product(256, 328, 512, tf.float16)),
    "odd halves": (product(5, 5, 5, tf.float16), product(1100, 45, 1500, tf.float16)),
    "underflow": (underflow(2), underflow(150)),
    "a convolution": (convolution(10), convolution(64)),
    "a map": (lambda: tf.tanh(noise(3, 5)), lambda: tf.tanh(noise(64, 100))),
    "a transpose": (lambda: tf.transpose(noise(3, 5)), lambda: tf.transpose(noise(300, 200))),
    "a sum": (lambda: tf.reduce_sum(noise(3, 5), 0), lambda: tf.reduce_sum(noise(300, 64), 0)),
}
HOT = [pytest.param(product(3, 3, 3), product(140, 300, 1100), id="a product")]
HOT += [pytest.param(*pair, id=name, marks=pytest.mark.slow) for name, pair in _SLOW.items()]


@pytest.mark.parametrize(("first", "later"), HOT)
def test_hot_sizes_get_a_program_with_the_same_bits(plugin, gpu, monkeypatch, first, later):
    monkeypatch.setattr(hot, "_LEAST_EFFORT", hot.HOT // 32)

    def running():
        return list(plugin._replayed.values())[-1].binding.executable

    with tf.device(gpu):
        first()
        programs, before = counters.programs, later().numpy().tobytes()
        general = running()
        for _ in range(40):
            assert later().numpy().tobytes() == before
            plugin.preparer.background.wait()
        plans = counters.plans
        for _ in range(5):
            later()
    assert (counters.programs, counters.plans) == (programs + 1, plans)
    assert running() is not general


def test_a_kernel_that_is_made_again_has_used_no_lease(plugin):
    tf.negative(noise(3, 5))
    programs = counters.programs
    for _ in range(20):
        tf.random.set_seed(0)
        tf.negative(noise(3, 5))
    plugin.preparer.background.wait()
    assert counters.programs == programs


def test_an_op_runs_on_when_its_hot_program_fails_to_build(plugin, monkeypatch):
    monkeypatch.setattr(hot, "_LEAST_EFFORT", hot.HOT // 2)
    attempts, x = [], noise(3, 5)
    with tf.device("/GPU:0"):
        tf.negative(x)
        monkeypatch.setattr(plugin.preparer, "prepare", lambda *_: attempts.append(1) or 1 / 0)
        for _ in range(30):
            np.testing.assert_array_equal(tf.negative(x), -x)
            plugin.preparer.background.wait()
    assert len(attempts) == hot._MOST_PROGRAMS


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_fork_and_the_exit_wait_for_a_hot_program(python):
    script = """
        import os, signal, sys, time
        import tensorflow as tf
        from anygpu.tensorflow.loading.startup import plugin

        def heat(a, b):
            while not plugin.preparer.background._is_busy.locked():
                a @ b

        heat(tf.ones((200, 300)), tf.ones((300, 1200)))
        time.sleep(0.1)
        if not (child := os.fork()):
            signal.alarm(20)
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        heat(tf.ones((2000, 300)), tf.ones((300, 8)))
    """
    assert python(script, ANYGPU_CACHE_LIMIT=0, ANYGPU_LOG="builds").stderr.count("is hot") == 2
