"""Each patch finds its target in this TensorFlow and Keras, and still has its effect there."""

from __future__ import annotations

import inspect
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from against_cpu import assert_as_on_the_cpu, noise, with_gradients
from speed_patches import needs_speed_patches, without
from tensorflow.python.eager.polymorphic_function import tracing_compilation

import anygpu
from anygpu.kernels.profile import PROFILES
from anygpu.settings import settings
from anygpu.tensorflow.loading import startup
from anygpu.tensorflow.patches import required
from anygpu.tensorflow.patches.installing import Patches
from anygpu.tensorflow.patches.required import cudnn, gradients
from anygpu.tensorflow.patches.speed import catalog
from anygpu.tensorflow.patches.targets import TargetMoved, check_uses

X = np.arange(12, dtype=np.float32).reshape(3, 4)
pytestmark = pytest.mark.usefixtures("plugin")
each_required_patch = pytest.mark.parametrize(("name", "patch"), required.patches([], print))
each_speed_patch = pytest.mark.parametrize("patch", catalog.PATCHES, ids=lambda x: x.name)


@each_required_patch
def test_a_required_patch_finds_its_target(name, patch):
    pytest.importorskip(name)
    assert name not in startup.status.patches.failed


@each_required_patch
def test_a_required_patch_whose_target_is_gone_says_so(name, patch, capsys):
    patches = Patches()
    patches.apply_required(patch, types.ModuleType(name))
    assert patches.failed == [name]
    assert capsys.readouterr().err.startswith(f"anygpu: cannot adapt {name}")


@each_speed_patch
def test_the_switch_decides_whether_a_speed_patch_applies(patch):
    pytest.importorskip(patch.module)
    replaced = startup.status.patches.replaced.get(patch.name, [])
    assert bool(replaced) == settings().speed_patches
    for owner, name, _, ours in replaced:  # a later patch may have wrapped it
        assert inspect.unwrap(getattr(owner, name), stop=lambda x, ours=ours: x is ours) is ours


@each_speed_patch
def test_a_speed_patch_that_fails_steps_aside(patch):
    patches = Patches()
    patches.apply_speed(patch, types.ModuleType(patch.module))
    assert not patches.replaced
    assert [patch.name in x for x in patches.skipped] == [True]


def test_a_report_says_that_the_speed_patches_are_off():
    with anygpu.profile() as report:
        pass
    assert ("ANYGPU_SPEED_PATCHES" in repr(report)) != settings().speed_patches


def _recurrent_module(name, **contents):
    module = types.ModuleType(name)
    vars(module).update(contents)
    return module


class _Rewritten:
    def inner_loop(self):
        """Uses none of the names that Keras's does."""


@pytest.mark.parametrize(
    ("patch", "module", "message"),
    [
        (cudnn.layers_skip_cudnn, _recurrent_module("rnn.lstm", LSTM=_Rewritten), "use_cudnn"),
        (
            cudnn.legacy_layers_skip_cudnn,
            _recurrent_module("rnn.gru", standard_gru=len, gru_with_backend_selection=len),
            "no gru_lstm_utils",
        ),
        (
            gradients.loops_are_not_colocated,
            _recurrent_module("gradients", _maybe_colocate_with=_Rewritten.inner_loop),
            "_colocate_with_for_gradient",
        ),
    ],
)
def test_a_recurrent_patch_notices_a_rewritten_target(patch, module, message):
    with pytest.raises(TargetMoved, match=message):
        patch(module)


def test_a_function_that_no_longer_uses_a_name_has_moved():
    check_uses(lambda x: x.old, "old")
    with pytest.raises(TargetMoved, match="does not use old"):
        check_uses(lambda x: x.new, "old")


def test_jit_compile_runs_on_the_device(plugin):
    inner = tf.function(lambda x: x * x, jit_compile=True)
    for function in (inner, tf.function(lambda x: inner(x))):
        before = plugin.devices[0].launches
        np.testing.assert_array_equal(function(tf.constant(X)), X * X)
        assert plugin.devices[0].launches > before


@pytest.mark.parametrize("wrap", [tf.function, lambda x: x], ids=["function", "eager"])
def test_a_grouped_convolution_that_is_put_on_the_cpu_has_a_gradient(wrap):
    both = with_gradients(lambda x, w: keras.ops.conv(x, w))
    given = [noise(1, 4, 4, 4), noise(2, 2, 2, 6)]
    assert_as_on_the_cpu("/GPU:0", lambda: wrap(both)(*map(tf.constant, given)))


def test_a_saved_model_from_stock_tensorflow_skips_xla(python, tmp_path):
    script = """
        import tensorflow as tf

        module = tf.Module()
        module.scale = tf.Variable(3.0)
        inner = tf.function(lambda x: x * module.scale, jit_compile=True)
        module.serve = tf.function(lambda x: inner(x) + 1, [tf.TensorSpec(None)], jit_compile=True)
        tf.saved_model.save(module, "saved")
    """
    python(script, ANYGPU_VISIBLE_DEVICES="-1")
    loaded = tf.saved_model.load(tmp_path / "saved")
    np.testing.assert_array_equal(loaded.serve(X), X * 3 + 1)
    (result,) = loaded.signatures["serving_default"](x=tf.constant(X)).values()
    np.testing.assert_array_equal(result, X * 3 + 1)


@needs_speed_patches
def test_a_repeated_call_does_not_look_for_its_trace(monkeypatch):
    function, a, b = tf.function(lambda a, b: a - b), tf.constant(X), tf.constant(X * 3)
    for _ in range(2):
        function(a, b)
    monkeypatch.setattr(tracing_compilation, "trace_function", None)
    np.testing.assert_array_equal(function(b, a), X * 2)


@needs_speed_patches
def test_remembered_traces_take_literals_and_a_tensor_twice(monkeypatch):
    function = tf.function(lambda a, b, swaps=False: b - a if swaps else a - b, autograph=False)
    a, b = tf.constant(X), tf.constant(X * 3)
    for _ in range(2):
        function(a, a), function(a, a, True), function(a, a, swaps=0)
    monkeypatch.setattr(tracing_compilation, "trace_function", None)
    results = function(b, a), function(b, a, True), function(b, a, swaps=0)
    np.testing.assert_array_equal(results, [X * 2, X * -2, X * 2])


@needs_speed_patches
def test_remembered_traces_take_arrays(monkeypatch):
    plain = tf.function(lambda pair: pair[0] - pair[1])
    typed = tf.function(lambda x: x * 2, [tf.TensorSpec(None, tf.float32)])
    for _ in range(3):
        assert plain((X.astype("float64"), X.astype("float64"))).dtype == tf.float64
        assert typed(X.astype("float64")).dtype == tf.float32
        plain((X, X))
    monkeypatch.setattr(tracing_compilation, "trace_function", None)
    np.testing.assert_array_equal(plain((X * 3, X)), X * 2)


@needs_speed_patches
def test_a_mean_is_reset_in_every_mode(monkeypatch):
    mean = keras.metrics.Mean()
    mean.update_state([1.0, 5.0])
    with keras.StatelessScope():
        mean.reset_state()
    assert mean.result() == 3
    for reset in (tf.function(mean.reset_state), mean.reset_state, mean.reset_state):
        reset()
        mean.update_state([7.0])
        assert (mean.total.numpy(), mean.count.numpy()) == (7, 1)
    monkeypatch.setattr(type(mean.total), "assign", None)
    mean.reset_state()
    assert mean.result() == 0


def test_remembered_traces_take_their_tensors_in_order():
    function = tf.function(lambda first, named: (first - 2 * named["a"], named["b"]))
    a, b, c = (tf.constant(X * k) for k in (1, 10, 100))
    calls = [
        (lambda: function(a, {"b": a, "a": a}), [-X, X]),
        (lambda: function(a, {"b": b, "a": c}), [-199 * X, 10 * X]),
        (lambda: function(c, {"a": a, "b": b}), [98 * X, 10 * X]),
        (lambda: function(named={"b": a, "a": b}, first=c), [80 * X, X]),
        (lambda: function(a[0], {"b": b[0], "a": c[0]}), [-199 * X[0], 10 * X[0]]),
    ]
    for call, expected in calls * 2:
        np.testing.assert_array_equal(call(), expected)


def test_of_overlapping_traces_the_remembered_one_is_tensorflows_choice():
    def results():
        traces = []
        function = tf.function(lambda x: traces.append(x.shape) or len(traces))
        for shape in ([2, None, None], [None, 3, None], [None, None, 4]):
            function.get_concrete_function(tf.TensorSpec(shape))
            yield [int(function(tf.zeros([2, 3, 4]))) for _ in range(3)]

    with without("trace_lookup"):
        expected = list(results())
    assert list(results()) == expected


def test_remembered_traces_keep_tapes_and_device_scopes():
    variable = tf.Variable(3.0)
    function, x = tf.function(lambda x: x * x * variable), tf.constant(2.0)
    for device in ("GPU:0", "GPU:0", "GPU:1", "CPU:0"):
        with tf.device(device), tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        assert y.device.endswith(device)
        assert tape.gradient(y, [x, variable]) == [12, 4]


def test_remembered_traces_keep_the_graph_seed():
    function = tf.function(lambda x: x + tf.random.uniform([4], seed=1))
    draws = []
    for seed in (5, 5):
        tf.random.set_seed(seed)
        draws.append([function(tf.zeros(4)).numpy() for _ in range(3)])
    tf.random.set_seed(None)
    np.testing.assert_array_equal(*draws)


@pytest.fixture
def model():
    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(4)])
    model.compile("sgd", "mse")
    return model


@needs_speed_patches
def test_keras_takes_batches_without_an_optional(model, monkeypatch):
    monkeypatch.setattr(type(iter(tf.data.Dataset.range(1))), "get_next_as_optional", None)
    model.fit(
        tf.data.Dataset.from_tensor_slices((X, X)).batch(2), epochs=2, verbose=0, shuffle=False
    )
    assert model.optimizer.iterations == 4


def test_a_dataset_of_unknown_length_ends_its_epochs(model):
    dataset = tf.data.Dataset.from_tensor_slices((X, X)).filter(lambda *_: True).batch(2)
    model.fit(dataset, epochs=2, verbose=0, shuffle=False)
    assert model.optimizer.iterations == 4


@needs_speed_patches
def test_batch_logs_are_fetched_only_for_a_reader(model, monkeypatch):
    fetches, read = [], []
    utilities = keras.src.utils.python_utils
    original = utilities.pythonify_logs
    monkeypatch.setattr(utilities, "pythonify_logs", lambda x: fetches.append(x) or original(x))

    def count(batch_size, *callbacks):
        fetches.clear()
        model.fit(X / 99, X, batch_size, callbacks=list(callbacks), verbose=0)
        return sum(map(bool, fetches))

    assert count(1) == count(3)
    reader = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: read.append(logs))
    assert count(1, reader) == count(1) + 3
    assert [type(logs["loss"]) for logs in read] == [float] * 3


def test_tf32_follows_the_switch_and_starts_off(plugin, monkeypatch):
    """The same function and the same op run before, while and after it is on."""
    options, x = tf.config.experimental, np.full((32, 32), 1 + 2**-13, np.float32)
    with tf.device("/GPU:1"):
        a, b, traced = tf.constant(x), tf.eye(32), tf.function(tf.matmul)
        monkeypatch.setattr(plugin.devices[1], "profile", PROFILES["sm86"])

        def results():
            return {float(f(a, b)[0, 0]) for f in (tf.matmul, traced)}

        assert not options.tensor_float_32_execution_enabled() and results() == {1 + 2**-13}
        options.enable_tensor_float_32_execution(True)
        try:
            assert options.tensor_float_32_execution_enabled() and results() == {1}
        finally:
            options.enable_tensor_float_32_execution(False)
        assert results() == {1 + 2**-13}
