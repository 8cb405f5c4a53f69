"""`anygpu.profile()`: the figures of a block, beside what is counted in other ways."""

from __future__ import annotations

import json
import threading
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import anygpu
from anygpu.runtime.native import ffi, lib
from anygpu.runtime.timeline import timeline


def causes(report):
    return [x.cause for x in report.rebuilds if x.name.startswith("the function")]


def test_a_block_counts_its_own_launches_and_bytes(plugin, gpu):
    number, values = int(gpu[-1]), np.ones((64, 64), "float32")
    with tf.device(gpu):
        tf.exp(values).numpy()
        before = plugin.devices[number].launches
        with anygpu.profile() as report:
            for _ in range(3):
                tf.exp(values).numpy()
        launches = plugin.devices[number].launches - before
        tf.exp(values)
    assert report.launches == report.devices[number].launches == launches == 3
    assert [(x.source, x.launches) for x in report.kernels] == [("Exp", 3)]
    moved = {x.direction: x.bytes for x in report.copies}
    assert moved == dict.fromkeys(["to the device", "to the host"], 3 * values.nbytes)
    assert (report.single_ops, report.compiled_steps, report.build_seconds) == (3, 0, 0)
    assert 0 < report.times["kernels"] < report.seconds
    assert sum(report.times.values()) == pytest.approx(report.seconds)
    assert "x3  Exp" in repr(report)
    assert json.loads(json.dumps(report.as_dict()))["launches"] == 3


def test_kernels_are_named_for_the_layers_of_their_own_model(plugin):
    def sources(name):
        dense = keras.layers.Dense(64, "tanh", name=name)
        dense.build((None, 64))
        x, call = tf.ones((64, 64)), tf.function(dense)
        with anygpu.profile() as report:
            call(x)
        assert report.compiled_steps == 1
        return [x for x in report.kernels if "MatMul" in x.ops], report.build_seconds

    sources("first")
    (*_, kernel), build_seconds = sources("second")
    assert build_seconds == 0, "the two share a program"
    assert kernel.source in ("second/MatMul", "second_1/MatMul")  # Keras 3.15 numbers the scope


def test_a_loop_keeps_its_name_and_tracing_is_no_steady_time(plugin):
    @tf.function
    def loop(x):
        time.sleep(0.5)
        body = lambda k, y: (k + 1, tf.sin(y) * x)  # noqa: E731
        return tf.while_loop(lambda k, _: k < 9, body, (0, x), name="turns")[1]

    x = tf.ones((2, 3))
    with anygpu.profile() as report:
        tf.exp(x)
        loop(x)
        time.sleep(0.25)
        loop(x)
    assert [x.source for x in report.kernels if "While" in x.ops] == ["turns"]
    assert 0.25 <= report.steady_seconds <= report.seconds - 0.5


def test_the_peak_is_the_blocks_own(plugin):
    tf.fill([8 << 20], 1.0)
    held = tf.config.experimental.get_memory_info("GPU:0")["current"]
    with anygpu.profile() as report:
        tf.fill([1 << 20], 1.0)
    assert 4 << 20 <= report.devices[0].peak_bytes <= held + (5 << 20)
    assert tf.config.experimental.get_memory_info("GPU:0")["peak"] >= 32 << 20


def test_fallbacks_have_reasons_and_counts_and_blocks_nest(fallbacks):
    x = tf.ones(3)
    with anygpu.profile() as outer:
        tf.linalg.qr(tf.eye(2))
        with pytest.raises(ZeroDivisionError), anygpu.profile() as inner:
            thread = threading.Thread(target=lambda: [tf.linalg.qr([x]) for _ in range(2)])
            thread.start()
            thread.join()
            raise ZeroDivisionError
    listed = [[(x.op, x.reason, x.count) for x in report.fallbacks] for report in (inner, outer)]
    assert listed == [[("Qr", "anygpu has no lowering for it", count)] for count in (2, 3)]
    assert not timeline.is_on()


def test_a_rebuild_names_the_input_that_changed(plugin):
    function = tf.function(lambda x: tf.sin(x) * x - x, input_signature=[tf.TensorSpec([None, 5])])
    inputs = [tf.ones((rows, 5)) for rows in (3, 3, 2, 7, 9, 11)]
    with anygpu.profile() as report:
        for x in inputs:
            function(x)
    assert causes(report) == ["an input changed from float32[3, 5] to float32[7, 5]"]


def test_a_rebuild_names_the_python_number_that_changed(plugin):
    function, x = tf.function(lambda x, rate: tf.cos(x) * rate - x), tf.ones(4)
    with anygpu.profile() as report:
        for rate in (0.5, 0.25, 0.125):
            function(x, rate)
    assert causes(report) == ["TensorFlow traced it again, and a constant changed from 0.5 to 0.25"]


def test_a_new_trace_is_a_rebuild_and_a_new_function_is_not(plugin):
    weights = tf.Variable(tf.ones((3, 13)))

    @tf.function
    def step(x):
        y = tf.tanh(tf.exp(x * weights) + x)
        return tf.abs(y) if x.shape[0] == 1 else y

    with anygpu.profile() as report:
        step(tf.ones((3, 13)))
        step(tf.ones((1, 13)))
        tf.function(lambda: tf.sqrt(weights) / 3)()
    cause = "TensorFlow traced it again, for float32[1, 13] in place of float32[3, 13]"
    assert causes(report) == [cause]


def test_the_log_explains_each_compilation(plugin, setenv, capsys):
    setenv(ANYGPU_LOG="builds")
    function = tf.function(lambda x: tf.sinh(x) + x, input_signature=[tf.TensorSpec([None])])
    function([1.0, 2.0]), function([1.0] * 5)
    first, second = [x for x in capsys.readouterr().err.splitlines() if "the function" in x]
    assert "again" not in first
    assert second.endswith("again: an input changed from float32[2] to float32[5]")


def test_nothing_is_recorded_while_no_report_is_asked_for(plugin):
    step, x = tf.function(lambda x: tf.exp(x) * x), tf.ones(3)
    with anygpu.profile():
        step(x)
    for thread in threading.enumerate():
        if thread.name == "anygpu":
            thread.join(60)
            assert not thread.is_alive()
    step(x).numpy()
    assert lib.ag_timeline_take(ffi.new("ag_record[8]"), 8, ffi.new("uint64_t *")) == 0
