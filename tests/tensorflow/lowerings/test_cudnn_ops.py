"""The fused recurrent ops on the device: gradients, dropout, bad input, and Keras's use of them."""

from __future__ import annotations

import importlib

import numpy as np
import pytest
import tensorflow as tf
from op_table.cudnn_reference import Rnn
from op_table.recurrent import lstm_inputs

from anygpu.ir import checks
from anygpu.ir.compose import parameter
from anygpu.ir.dtypes import FLOAT32, INT32
from anygpu.ir.graph import in_order
from anygpu.ir.symbolic.sizes import Scope
from anygpu.ir.symbolic.valuation import Valuation
from anygpu.runtime.counters import counters
from anygpu.tensorflow.graph import rewrite
from anygpu.tensorflow.lowerings.recurrent.cudnn import backward_v3, forward_v3
from anygpu.tensorflow.subgraphs.placement import CLUSTER_OP

MODES = ["lstm", "gru", "rnn_tanh", "rnn_relu"]
NAMES = ("input", "input_h", "input_c", "params")


def forward(rnn, arguments, lengths, **more):
    return tf.raw_ops.CudnnRNNV3(
        **dict(zip(NAMES, arguments, strict=True)),
        sequence_lengths=lengths,
        **rnn.attributes("num_proj", "time_major"),
        **more,
    )


def differentiated(rnn, arguments, seeds, lengths, traced=False, **more):
    """What `Rnn.results` gives."""

    def run(arguments, seeds, lengths):
        with tf.GradientTape() as tape:
            tape.watch(arguments)
            outputs = list(forward(rnn, arguments, lengths, **more)[:3])
        return outputs + tape.gradient(outputs, arguments, seeds)

    tensors = [[tf.constant(x) for x in arrays] for arrays in (arguments, seeds)]
    function = tf.function(run, autograph=False) if traced else run
    return [np.asarray(x.numpy()) for x in function(*tensors, tf.constant(lengths, tf.int32))]


def assert_close(actual, expected, limit=3e-6):
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, limit, limit, strict=True)


@pytest.mark.parametrize("mode", MODES)
def test_both_ways_in_one_cluster_whatever_the_padding_holds(mode, gpu, monkeypatch):
    rnn, lengths = Rnn(mode, direction="bidirectional"), [3, 0, 2]
    arguments, seeds = rnn.arguments(3, 3), rnn.seeds(3, 3)
    expected = rnn.results(arguments, seeds, lengths)
    for sequence in (arguments[0], seeds[0]):
        sequence[np.arange(3)[:, None] >= lengths] = np.nan
    original, ops = rewrite.form_clusters, []

    def recording(graph, *others):
        changed = original(graph, *others)
        ops.extend(node.op for node in graph.node if changed)
        return changed

    monkeypatch.setattr(rewrite, "form_clusters", recording)
    with tf.device(gpu):
        assert_close(differentiated(rnn, arguments, seeds, lengths, traced=True), expected)
    assert [op for op in ops if op == CLUSTER_OP or "Cudnn" in op] == [CLUSTER_OP]


@pytest.mark.parametrize(("dtype", "limit"), [(np.float16, 2e-3), (np.float64, 1e-13)])
def test_other_types(dtype, limit, plugin):
    rnn = Rnn("lstm")
    arguments, seeds = rnn.arguments(3, 2, dtype), rnn.seeds(3, 2, dtype)
    with tf.device("/GPU:0"):
        actual = differentiated(rnn, arguments, seeds, [3, 1])
    assert_close(actual, rnn.results(arguments, seeds, [3, 1]), limit)


@pytest.mark.parametrize("mode", MODES)
def test_batch_and_time_stay_symbolic_and_a_cluster_packs_no_reserve(mode):
    rnn, scope = Rnn(mode, 2, "bidirectional"), Scope()
    steps, batch = scope.symbol(11), scope.symbol(13)
    state = (4, batch, rnn.units)
    shapes = [(steps, batch, rnn.inputs), state, state, (sum(rnn.sizes()),)]
    inputs = [*(parameter("x", x, FLOAT32) for x in shapes), parameter("n", [batch], INT32)]
    with checks.collecting():
        outputs = forward_v3(None, *inputs, dropout=0.0, is_training=True, **rnn.attributes())
        gradients = backward_v3(*inputs, *outputs[:3], *outputs, dropout=0.0, **rnn.attributes())
    assert outputs[3].node not in in_order(x.node for x in gradients)
    for sizes in ([2, 500], [1000, 2]):
        assert Valuation(sizes).satisfies(scope.guards.values())


def test_dropout_is_seeded_fresh_on_each_call_and_reaches_the_gradient(gpu):
    rnn, lengths, options = Rnn("gru", 2), [3, 2], {"seed": 7, "seed2": 9}
    arguments, seeds = rnn.arguments(3, 2), rnn.seeds(3, 2)
    tf.random.set_seed(None)  # drops the cached kernels, and their generators with them
    for _ in range(2):
        with tf.device("/CPU:0"):
            noise = tf.raw_ops.RandomUniform(shape=[1, 3, 2, 5], dtype=tf.float32, **options)
        expected = rnn.results(arguments, seeds, lengths, (noise.numpy() >= 0.25) / 0.75)
        with tf.device(gpu):
            actual = differentiated(rnn, arguments, seeds, lengths, dropout=0.25, **options)
        assert_close(actual, expected)


def test_inference_drops_nothing_and_reserves_nothing(plugin):
    rnn = Rnn("rnn_tanh", 2)
    arguments, seeds = rnn.arguments(2, 3), rnn.seeds(2, 3)
    with tf.device("/GPU:0"):
        outputs = forward(rnn, arguments, [2, 2, 2], dropout=0.5, is_training=False)
    assert_close([x.numpy() for x in outputs[:3]], rnn.results(arguments, seeds)[:3])
    assert outputs.reserve_space.shape == [0]


@pytest.mark.parametrize(("steps", "batch"), [(3, 0), (0, 2)])
def test_nothing_to_do(steps, batch, plugin):
    rnn = Rnn("lstm", 2, "bidirectional")
    arguments, seeds = rnn.arguments(steps, batch), rnn.seeds(steps, batch)
    with tf.device("/GPU:0"):
        actual = differentiated(rnn, arguments, seeds, [0] * batch)
    x, h, c, params = arguments
    assert_close(actual, [seeds[0], h, c, x, *seeds[1:], 0 * params], 0)


@pytest.mark.parametrize("mode", ["lstm", "gru", "rnn_tanh"])
def test_saturated_gates_give_no_nan(mode, gpu):
    rnn = Rnn(mode)
    (x, *others), seeds = rnn.arguments(3, 2), rnn.seeds(3, 2)
    arguments = [x * np.float32(1e30), *others]
    with tf.device(gpu):
        actual = differentiated(rnn, arguments, seeds, [3, 2])
    assert all(np.isfinite(x).all() for x in actual)
    assert_close(actual[:3], rnn.results(arguments, seeds, [3, 2])[:3])


def unknown_shapes(function, *arrays):
    specs = [tf.TensorSpec(None, x.dtype) for x in arrays]
    return tf.function(function, specs, autograph=False)(*arrays)


@pytest.mark.parametrize("call", [lambda f, *xs: f(*xs), unknown_shapes], ids=["eager", "traced"])
@pytest.mark.parametrize(
    ("position", "spoil", "message"),
    [
        (0, lambda x: x[0], r"input is float32\[2, 7\]"),
        (1, lambda h: h[:, :1], r"input_h is float32\[1, 1, 5\], but must have shape \[1, 2, 5\]"),
        (2, lambda c: c[..., :4], r"input_c is float32\[1, 2, 4\]"),
        (3, lambda params: params[1:], "params has 279 elements, but must have 280"),
        (3, lambda params: np.tile(params, 2), "params has 560 elements, but must have 280"),
        (4, lambda lengths: lengths[:1], r"sequence_lengths is int32\[1\]"),
        (4, lambda lengths: lengths + 1, r"sequence_lengths\[1\] is 4, but must be in \[0, 4\)"),
        (4, lambda lengths: lengths - 2, r"sequence_lengths\[0\] is -1"),
    ],
)
def test_bad_input_is_named(position, spoil, message, call, plugin):
    rnn = Rnn()
    arrays = [*rnn.arguments(3, 2), np.array([1, 3], np.int32)]
    arrays[position] = spoil(arrays[position])
    with tf.device("/GPU:0"), pytest.raises(tf.errors.InvalidArgumentError, match=message):
        call(lambda *xs: forward(rnn, xs[:4], xs[4]), *arrays)[0].numpy()


@pytest.mark.parametrize("lengths", [[4, 4], [1, 4]])
def test_a_constant_length_is_checked_too(lengths, plugin):
    rnn = Rnn()
    with tf.device("/GPU:0"), pytest.raises(tf.errors.InvalidArgumentError, match="is 4, but"):
        unknown_shapes(lambda *xs: forward(rnn, xs, lengths), *rnn.arguments(3, 2))[0].numpy()


def test_a_reserve_space_of_the_wrong_size_is_named(plugin):
    rnn = Rnn()
    arguments, seeds = rnn.arguments(3, 2), rnn.seeds(3, 2)
    names = ["output", "output_h", "output_c"]
    names += [f"{name}_backprop" for name in names]
    given = dict(zip([*NAMES, *names], [*arguments, *seeds, *seeds], strict=True))
    with tf.device("/GPU:0"), pytest.raises(tf.errors.InvalidArgumentError, match="reserve_space"):
        tf.raw_ops.CudnnRNNBackprop(**given, reserve_space=[0.0])


def test_new_lengths_need_no_new_plan(plugin):
    rnn = Rnn()
    arguments, seeds = rnn.arguments(3, 2), rnn.seeds(3, 2)
    expected = rnn.results(arguments, seeds, [0, 2])
    with tf.device("/GPU:0"):
        differentiated(rnn, arguments, seeds, [3, 1])
        plans = counters.plans
        assert_close(differentiated(rnn, arguments, seeds, [0, 2]), expected)
    assert counters.plans == plans


def block_lstm(limit, inputs):
    names = ["x", "cs_prev", "h_prev", "w", "wci", "wcf", "wco", "b"]
    return tf.raw_ops.BlockLSTM(seq_len_max=limit, **dict(zip(names, inputs, strict=True)))


def test_block_lstm_stops_at_its_limit(gpu):
    inputs = lstm_inputs(3)
    with tf.device("/CPU:0"):  # past the limit, the CPU leaves most outputs unset
        expected = [np.pad(x[:2], [(0, 1), (0, 0), (0, 0)]) for x in block_lstm(2, inputs)]
    with tf.device(gpu):
        assert_close([x.numpy() for x in block_lstm(2, inputs)], expected)
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"seq_len_max.* is 4"):
            block_lstm(4, inputs)[0].numpy()


def as_plain(weights, gates):
    """A CuDNN layer keeps each gate's matrix as cuDNN reads it, and has two biases."""
    *matrices, bias = weights
    plain = [
        np.hstack([gate.reshape(gate.shape[::-1]).T for gate in np.hsplit(matrix, gates)])
        for matrix in matrices
    ]
    return [*plain, bias.reshape(2, -1) if gates == 3 else bias.reshape(2, -1).sum(0)]


@pytest.mark.parametrize(("name", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_a_cudnn_layer_trains_as_the_plain_one(name, gates, gpu, capfd):
    keras = pytest.importorskip("tf_keras")
    fused = getattr(importlib.import_module("tf_keras.api._v1.keras.layers"), f"CuDNN{name}")
    random = np.random.default_rng(0)
    x, y = random.standard_normal((6, 4, 7), np.float32), random.random((6, 4, 5), np.float32)

    def trained(layer, weights, bias_rate=1):
        model = keras.Sequential([keras.Input([4, 7]), layer])
        model.set_weights(weights)
        rates = [1, 1, bias_rate]
        optimizer = keras.optimizers.legacy.SGD(
            0.5,
            gradient_transformers=[
                lambda xs: [(g * r, w) for (g, w), r in zip(xs, rates, strict=True)]
            ],
        )
        model.compile(optimizer, "mse")
        losses = model.fit(x, y, epochs=3, shuffle=False, verbose=0).history["loss"]
        return losses, model.get_weights()

    shapes = [(7, 5 * gates), (5, 5 * gates), (10 * gates,)]
    weights = [random.uniform(-0.5, 0.5, shape).astype(np.float32) for shape in shapes]
    with tf.device(gpu):
        losses, learned = trained(fused(5, return_sequences=True), weights)
    log = capfd.readouterr().err
    with tf.device("/CPU:0"):
        cell = getattr(keras.layers, f"{name}Cell")(5)
        plain = keras.layers.RNN(cell, return_sequences=True, unroll=True)
        # An LSTM's two biases are added, so their sum learns twice as fast as a single one.
        expected, reference = trained(plain, as_plain(weights, gates), 2 if name == "LSTM" else 1)
    assert losses[0] > losses[1] > losses[2]
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    assert_close(as_plain(learned, gates), reference)
    assert not [x for x in log.splitlines() if "meta_optimizer" in x or "implementation_sel" in x]
