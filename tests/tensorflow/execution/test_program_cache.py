"""A program from the disk cache does what a compiled one does, and is used only where right."""

import json
import struct

import numpy as np
import pytest
import tensorflow as tf

from anygpu.caching import LruCache
from anygpu.runtime import cache
from anygpu.runtime.counters import counters
from anygpu.runtime.measuring import tuning

X = np.arange(-6, 18, dtype=np.float32).reshape(6, 4)
SIGNED_NAN = struct.unpack("f", bytes([0, 0, 0xC0, 0xFF]))[0]
ROWS = [tf.TensorSpec([None, 4])]


@pytest.fixture
def anew(plugin, monkeypatch, setenv, tmp_path):
    """Runs a function as a new process would. Gives its results, and how many programs it loaded
    and compiled."""
    setenv(ANYGPU_CACHE_DIR=tmp_path, ANYGPU_CACHE_LIMIT=None)
    monkeypatch.delattr(plugin.preparer, "key")

    def run(function, *inputs, device="/GPU:0"):
        monkeypatch.setattr(plugin, "_cluster_planners", LruCache(32))
        monkeypatch.setattr(plugin, "_op_planners", LruCache(32))
        made, loaded = counters.programs, counters.programs_loaded
        with tf.device(device):
            traced = tf.function(lambda x: function(x), ROWS, autograph=False)
            results = [traced(x).numpy() for x in inputs]
        loaded = counters.programs_loaded - loaded
        return results, loaded, counters.programs - made - loaded

    return run


def mixing_rows(x):
    return tf.while_loop(
        lambda k, _: k < 5, lambda k, y: (k + 1, y / 2 + tf.reduce_max(y, 0)), (0, x)
    )[1]


FUNCTIONS = {
    "guards": lambda x: x[2:5] * 2,
    "repeat": mixing_rows,
    "known results": lambda x: tf.shape(x * 2) + 1,
    "sizes from data": lambda x: tf.cast(tf.where(x > 0), tf.float32) + 1,
    "odd literals": lambda x: tf.bitcast(
        tf.gather([SIGNED_NAN, -0.0, np.inf, 0.1] * 16, tf.cast(x + 6, tf.int64)), tf.uint32
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_second_run_compiles_nothing(anew, gpu, name):
    inputs = [X, X[:5], X[:3], X[:4]]
    expected = anew(FUNCTIONS[name], *inputs, device="/CPU:0")[0]
    _, loaded, compiled = anew(FUNCTIONS[name], *inputs, device=gpu)
    assert compiled and not loaded
    results, *counts = anew(FUNCTIONS[name], *inputs, device=gpu)
    assert counts == [compiled, 0]
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


def gathered(x):
    return tf.gather(x, tf.cast(x[:, 3], tf.int64)) + 1


def test_a_loaded_program_words_its_error(anew):
    anew(gathered, np.zeros_like(X))
    before = counters.programs_loaded
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"is -3, but must be in \[0, 6\)"):
        anew(gathered, X)
    assert counters.programs_loaded == before + 1


def test_what_changes_a_program_changes_its_key(anew, setenv):
    anew(gathered, np.zeros_like(X))
    assert anew(gathered, np.zeros_like(X), device="/GPU:1")[1] == 0
    setenv(ANYGPU_OUT_OF_RANGE="ignore")
    np.testing.assert_array_equal(anew(gathered, X + 99)[0][0], np.ones_like(X))
    for factors in ([0.5, 1, 1, 1], [0.25, 1, 1, 1], 3.0, 5.0):
        (result,), *_ = anew(lambda x, factors=factors: x * factors + x, X)
        np.testing.assert_array_equal(result, X * factors + X)


def test_a_damaged_entry_is_compiled_again(anew, tmp_path):
    anew(gathered, np.zeros_like(X))
    (entry,) = tmp_path.glob("programs/*")
    entry.write_bytes(entry.read_bytes()[:-9])
    assert anew(gathered, np.zeros_like(X))[1:] == (0, 1)
    assert anew(gathered, np.zeros_like(X))[1:] == (1, 0)
    assert cache.clear()[0] and not entry.exists()


def test_tuning_outdates_only_the_programs_that_it_concerns(anew, plugin, monkeypatch):
    keys, schedule = [], tuning.choices._key
    monkeypatch.setattr(tuning.choices, "_key", lambda *x: keys.append(schedule(*x)) or keys[-1])
    x = np.tile(X, (8, 1))

    def squared(x):
        gram = tf.matmul(x, x, transpose_b=True)
        return gram @ gram

    anew(squared, x), anew(gathered, np.zeros_like(X))
    choice = [1 << 15, 1]
    cache.write(tuning._file(plugin.devices[0]), json.dumps({keys[0]: [choice] * 2}).encode())
    assert anew(gathered, np.zeros_like(X))[1:] == (1, 0)
    assert anew(squared, x)[1:] == (0, 1)
    assert anew(squared, x)[1:] == (1, 0)


def test_another_process_trains_to_the_same_bits_without_compiling(python, tmp_path):
    script = """
        import tensorflow as tf
        from anygpu.runtime.counters import counters
        tf.random.set_seed(1)
        weights = tf.Variable([[1.0, 2.0], [3.0, 4.0]])
        step = tf.function(lambda: weights.assign_sub(tf.nn.dropout(weights, 0.5) / 7))
        print([step().numpy().tobytes() for _ in range(3)])
        print(counters.programs - counters.programs_loaded)
    """
    first, second = (python(script, ANYGPU_CACHE_DIR=tmp_path).stdout.splitlines() for _ in "12")
    assert first[0] == second[0]
    assert first[1] != "0" and second[1] == "0"
