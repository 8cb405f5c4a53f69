"""Finding a wrong result with ANYGPU_CHECK and ANYGPU_CPU_OPS, and how much is said."""

from __future__ import annotations

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

from anygpu.runtime.counters import counters
from anygpu.tensorflow.diagnostics.checking import difference
from anygpu.tensorflow.lowerings import switches

BROKEN = """
import dataclasses
import tensorflow as tf
from anygpu.tensorflow.lowerings.registry import LOWERINGS

LOWERINGS["Tanh"] = dataclasses.replace(LOWERINGS["Tanh"], function=lambda x, **_: x)
weights, x = tf.Variable([1.0, 2.0]), tf.constant([0.0, 3.0])

@tf.function
def right(x):
    weights.assign_add(tf.exp(x))
    return tf.while_loop(lambda k, _: k < 3, lambda k, y: (k + 1, y * x + 1), (0, x))[1], tf.size(x)

@tf.function
def wrong(x):
    weights.assign(tf.tanh(x, name="squash") * 2)

assert right(x)[0].numpy().tolist() == [1, 94] and weights[0] == 2
wrong(x), wrong(x)
noisy = tf.function(lambda x: tf.random.normal([2]) * x)
assert (noisy(x) != noisy(x))[1]
print(weights[1].numpy())
"""


def checks(ended):
    return [x for x in ended.stderr.splitlines() if x.startswith("anygpu: check")]


def test_the_check_finds_the_wrong_cluster(python):
    ended = python(BROKEN, ANYGPU_CHECK=1)
    found, summary = checks(ended)
    assert "the result mul:0 differs in 1 of 2 elements; at [1] it is 6.0, and 1.99" in found
    assert "ANYGPU_CHECK=ops" in found
    assert re.search(r"[1-9]\d* agreed, 2 differed, 0 skipped", summary)
    assert float(ended.stdout) == 6, "the check changes no result"


WITHOUT_A_CPU_KERNEL = """
import dataclasses
import tensorflow as tf
from op_table import ROWS
from anygpu.tensorflow.lowerings.lower import draws_random
from anygpu.tensorflow.lowerings.registry import DEVICE_ONLY
from op_runs.evaluated import operation_of

rows = {x.op: x for x in reversed(ROWS)}.values()
for row in (x for x in rows if DEVICE_ONLY.fullmatch(x.op) or draws_random(operation_of(x))):
    row.run()
    print(row.op)
tf.random.stateless_parameterized_truncated_normal([9], [1, 2])
tf.where(tf.random.uniform([9]) > 0.5)
rnn = next(x for x in rows if x.op == "CudnnRNNV3")
dataclasses.replace(rnn, attributes={**rnn.attributes, "dropout": 0.5}).run()
"""

WRONGLY_COMPILED = """
from dataclasses import replace
import tensorflow as tf
from anygpu.compiler import program
from anygpu.ir.graph import function_of
from anygpu.ir.loops import LoopNode

def rule(x):
    if isinstance(x, LoopNode):
        return replace(x, loop=replace(x.loop, body=x.loop.body.rewrite(rule)))
    return replace(x, function="exp") if function_of(x) in ("tanh", "sin") else x

optimize = program.optimize
program.optimize = lambda graph, profile: optimize(graph.rewrite(rule), profile)
tf.random.normal([9])
x = tf.zeros([1, 1, 2])
tf.raw_ops.CudnnRNN(input=x, input_h=x, input_c=0.0, params=tf.ones([12]), rnn_mode="rnn_tanh")
"""


@pytest.mark.slow
def test_random_ops_and_those_without_a_cpu_kernel_agree(python):
    ended = python(WITHOUT_A_CPU_KERNEL, ANYGPU_CHECK=1, PYTHONPATH=Path(__file__).parents[2])
    assert {"RandomGamma", "Multinomial", "CudnnRNNBackpropV3"} < set(ended.stdout.split())
    (summary,) = checks(ended)
    assert int(re.search(r"(\d+) agreed, 0 differed, 0 skipped", summary)[1]) > 30


@pytest.mark.slow
def test_the_check_finds_wrong_random_numbers_and_a_wrong_rnn(python, tmp_path):
    *found, _ = checks(python(WRONGLY_COMPILED, ANYGPU_CHECK=1, ANYGPU_CACHE_DIR=tmp_path))
    assert [line.split()[3] for line in found] == ["RandomStandardNormal", "CudnnRNN"]


@pytest.mark.slow
def test_the_check_finds_the_wrong_op(python):
    found, _ = checks(python(BROKEN, ANYGPU_CHECK="ops"))
    assert "the result squash:0 differs" in found
    assert found.endswith("ANYGPU_CPU_OPS=Tanh sends it to the CPU")


def test_the_wrong_op_can_be_sent_to_the_cpu(python):
    ended = python(BROKEN, ANYGPU_CPU_OPS='"tanh", Matmull', ANYGPU_STRICT=None)
    assert float(ended.stdout) == pytest.approx(2 * np.tanh(3))
    assert ended.stderr.count("Tanh falls back to the CPU: ANYGPU_CPU_OPS names it") == 1
    assert "matches 'matmull'; the nearest are MatMul" in ended.stderr


@pytest.mark.parametrize(
    ("value", "sent"), [("Conv*;exp", {"Conv2D", "Exp"}), ("*", {"Conv2D", "Exp", "Expm1"})]
)
def test_patterns_of_ops(setenv, value, sent):
    setenv(ANYGPU_CPU_OPS=value)
    assert set(filter(switches.is_sent_to_cpu, ["Conv2D", "Exp", "Expm1", "CudnnRNNV3"])) == sent


@pytest.mark.parametrize(
    ("actual", "expected", "dtype", "found"),
    [
        ([1000.5, 0.3], [1000, 0], "float32", ""),
        ([1000, 2], [1000, 0], "float32", "at [1] it is 2.0"),
        ([1.00001], [1], "float64", "differs in 1 of 1 element"),
        ([1.02], [1], ml_dtypes.bfloat16, ""),
        ([np.nan, np.inf], [np.nan, np.inf], "float16", ""),
        ([np.nan, 1], [1, np.inf], "float32", "differs in 2 of 2"),
        ([1j], [-1j], "complex64", "differs"),
        ([2**60 + 1], [2**60], "int64", "differs"),
        (True, False, "bool", "it is True"),
        ([], [], "float32", ""),
        ([[1]], [1], "int32", "has the shape [1, 1]"),
    ],
)
def test_what_counts_as_a_difference(actual, expected, dtype, found):
    said = difference(np.array(actual, dtype), np.array(expected, dtype))
    assert found in said
    assert bool(said) == bool(found)


def test_a_cheap_fallback_is_warned_of_only_once_it_repeats(fallbacks, monkeypatch, capsys):
    monkeypatch.setattr(counters, "warned", set())
    x = tf.constant([[2.0]])
    tf.linalg.sqrtm(x)
    assert fallbacks() == {"MatrixSquareRoot": 1}
    assert not capsys.readouterr().err
    for _ in range(50):
        tf.linalg.sqrtm(x)
    (line,) = capsys.readouterr().err.splitlines()
    assert re.match(r"anygpu: MatrixSquareRoot falls back .* no lowering .*`anygpu run", line)


@pytest.mark.parametrize(
    ("level", "factor", "shown"),
    [
        ("silent", 3, []),
        ("normal", 4, []),
        ("Builds", 5, ["compiled"]),
        ("launches", 6, ["compiled", "work-items"]),
        ("source", 7, ["compiled", "work-items", "__kernel"]),
    ],
)
def test_the_levels_of_the_log(plugin, setenv, capsys, level, factor, shown):
    def function(x):
        for _ in range(factor):
            x = tf.math.softsign(x) * x
        return x

    setenv(ANYGPU_LOG=level)
    tf.function(function)(tf.constant([1.0, 2.0]))
    said = capsys.readouterr().err
    assert [x for x in ("compiled", "work-items", "__kernel") if x in said] == shown
