"""Recurrent layers of Keras and tf_keras, against the CPU."""

from __future__ import annotations

import keras
import numpy as np
import pytest
import tensorflow as tf
from against_cpu import assert_as_on_the_cpu, noise, with_gradients
from keras import layers
from speed_patches import needs_speed_patches

from anygpu.runtime.counters import counters

GPU, OTHER = "/GPU:0", "/GPU:1"  # the second has a GPU's schedules
X = noise(5, 9, 6)
LENGTHS = np.array([9, 0, 4, 1, 7])[:, None]
MASKS = {
    "right-padded": np.arange(9) < LENGTHS,
    "left-padded": np.arange(9) >= 9 - LENGTHS,
    "holes": noise(5, 9) > 0,
    "all false": np.zeros((5, 9), bool),
}
pytestmark = [
    pytest.mark.usefixtures("plugin"),
    pytest.mark.filterwarnings("ignore:.*does not support masking"),
]


@pytest.fixture(autouse=True)
def no_seed_is_left_behind():
    yield
    tf.random.set_seed(None)


class Minimal(layers.Layer):
    """A gated cell that Keras does not have, with a division in it."""

    def __init__(self, units):
        super().__init__()
        self.state_size = units

    def build(self, shape):
        self.w = self.add_weight((shape[-1], 2 * self.state_size))
        self.u = self.add_weight((self.state_size, 2 * self.state_size))

    def call(self, x, states):
        gate, new = tf.split(tf.matmul(x, self.w) + tf.matmul(states[0], self.u), 2, axis=1)
        new /= tf.sqrt(1 + tf.reduce_mean(new * new, 1, keepdims=True))
        h = states[0] + tf.sigmoid(gate) * (new - states[0])
        return h, [h]


def prepared(layer, x=X):
    layer.build(x.shape)
    for k, variable in enumerate(layer.trainable_variables):
        variable.assign(np.random.default_rng(k).normal(0, 0.3, variable.shape))
    return layer


def step_of(layer, **named):
    def call(x, mask=None):
        return layer(x, mask=mask, **named)

    return with_gradients(call, lambda: layer.trainable_variables)


def whole(kind, *arguments, **named):
    return lambda: kind(*arguments, return_sequences=True, **named)


LAYERS = {
    "lstm": whole(layers.LSTM, 7, return_state=True),
    "gru": whole(layers.GRU, 7),
    "gru, reset first": lambda: layers.GRU(7, reset_after=False, go_backwards=True),
    "simple": whole(layers.SimpleRNN, 7, "relu"),
    "own cell": lambda: layers.RNN(Minimal(7), return_sequences=True),
    "stacked": lambda: layers.RNN([layers.LSTMCell(8), layers.GRUCell(5)]),
    "bidirectional": lambda: layers.Bidirectional(layers.LSTM(7, return_sequences=True)),
    "dropout": whole(layers.LSTM, 7, dropout=0.3, recurrent_dropout=0.3, seed=1),
}


@pytest.mark.parametrize(
    ("name", "gpu"),
    [*((x, GPU) for x in LAYERS), *((x, OTHER) for x in ("lstm", "gru", "own cell"))],
)
def test_a_layer_and_its_gradient_under_every_mask(name, gpu):
    def work():
        step = tf.function(step_of(prepared(LAYERS[name]()), training=True), autograph=False)
        return [step(tf.constant(X), tf.constant(mask)) for mask in MASKS.values()]

    assert_as_on_the_cpu(gpu, work)


@pytest.mark.parametrize("name", ["own cell", "stacked", "dropout"])
def test_eager_mode(name):
    def work():
        step, x = step_of(prepared(LAYERS[name]()), training=True), tf.constant(X)
        return [step(x, tf.constant(mask)) for mask in MASKS.values()]

    assert_as_on_the_cpu(GPU, work)


def test_a_traced_eager_layer_equals_an_unrolled_one():
    results = [
        step_of(prepared(layers.LSTM(7, unroll=unroll)))(
            tf.constant(X), tf.constant(MASKS["holes"])
        )
        for unroll in (False, True)
    ]
    for got, want in zip(*map(tf.nest.flatten, results), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize(
    "wrap",
    [pytest.param(lambda step: step, marks=needs_speed_patches), tf.function],
    ids=["eager", "graph"],
)
def test_layers_that_differ_only_in_width_each_get_a_fused_loop(plugin, wrap):
    x = tf.constant(noise(2, 300, 6))
    for units in (11, 17):
        step = wrap(step_of(prepared(layers.SimpleRNN(units))))
        before = plugin.devices[0].launches
        step(x)
        assert plugin.devices[0].launches - before < 100


def test_a_second_derivative_in_eager_mode():
    def work(unroll):
        layer, x = prepared(layers.SimpleRNN(3, unroll=unroll)), tf.constant(X[:2, :3])
        return with_gradients(lambda x: step_of(layer)(x)[1][0])(x)

    for got, want in zip(*(tf.nest.flatten(work(x)) for x in (False, True)), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


def test_use_cudnn_takes_any_mask():
    def work():
        wanted = "auto" if "CPU" in tf.zeros(1).device else True
        step = step_of(prepared(layers.LSTM(7, use_cudnn=wanted, return_state=True)))
        return step(tf.constant(X), tf.constant(MASKS["holes"]))

    assert_as_on_the_cpu(GPU, work)


def test_state_is_kept_between_calls():
    def work():
        layer = prepared(layers.GRU(7, stateful=True))
        calls = (layer, tf.function(layer), layer)
        return [call(tf.constant(X)) for call in calls], [x.value for x in layer.states]

    assert_as_on_the_cpu(GPU, work)


def of_width(name, units):
    return {
        "lstm": whole(layers.LSTM, units, return_state=True),
        "gru, both ways": lambda: layers.Bidirectional(layers.GRU(units, return_sequences=True)),
        "gru, reset first": whole(layers.GRU, units, reset_after=False),
        "stacked": lambda: layers.RNN([layers.LSTMCell(units), layers.GRUCell(units)]),
        "dropout": whole(layers.LSTM, units, recurrent_dropout=0.3, seed=1),
        "float16": whole(layers.LSTM, units, dtype="mixed_float16"),
    }[name]()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["lstm", "gru, both ways", "gru, reset first", "stacked", "dropout", "float16"]
)
@pytest.mark.parametrize(("gpu", "units"), [(GPU, 11), (GPU, 600), (OTHER, 320)])
def test_wider_layers_and_more_rows(name, gpu, units):
    """A CPU keeps the narrow ones' weight gradients in the loop. The others are large cells."""
    x, mask = noise(70, 4, 6), noise(70, 4) > -0.3

    def work():
        layer = prepared(of_width(name, units), x)
        for variable in layer.trainable_variables:
            variable.assign(variable * (4 / units) ** 0.5)
        step = tf.function(step_of(layer, training=True), autograph=False)
        return step(tf.constant(x), tf.constant(mask))

    assert_as_on_the_cpu(gpu, work, 10 * np.finfo(np.float16).eps if name == "float16" else 2e-5)


def test_mixed_float16():
    def work():
        layer = prepared(layers.LSTM(7, dtype="mixed_float16"))
        return tf.function(step_of(layer))(tf.constant(X), tf.constant(MASKS["holes"]))

    assert_as_on_the_cpu(GPU, work, tolerance=10 * np.finfo(np.float16).eps)


def test_an_empty_batch_and_saturated_gates():
    def work():
        signature = [tf.TensorSpec([None, 9, 6])]
        steps = [tf.function(step_of(prepared(LAYERS[x]())), signature) for x in ("lstm", "gru")]
        return [step(x) for step in steps for x in (X[:0], X * 1e30)]

    assert_as_on_the_cpu(GPU, work)


def classifier(layer):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([layers.Embedding(20, 6, mask_zero=True), layer(), layers.Dense(1)])
    model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
    return model


def words(batch, length):
    random = np.random.default_rng([batch, length])
    return random.integers(1, 20, (batch, length)), np.arange(batch, dtype="f4")[:, None] % 2


def test_fit_under_every_mask():
    def work():
        model = classifier(lambda: layers.Bidirectional(layers.GRU(5)))
        x, y = words(20, 9)
        x *= np.concatenate(list(MASKS.values()))
        history = model.fit(x, y, batch_size=5, epochs=2, shuffle=False, verbose=0).history
        return history["loss"], model.get_weights()

    assert_as_on_the_cpu(GPU, work)


def test_tf_gradients_through_a_masked_loop():
    def work():
        layer, mask = prepared(layers.LSTM(7)), tf.constant(MASKS["holes"])
        variables = [x.value for x in layer.trainable_variables]
        return tf.function(lambda x: tf.gradients(layer(x, mask=mask), variables))(tf.constant(X))

    assert_as_on_the_cpu(GPU, work)


def test_a_saved_model(tmp_path):
    def work():
        model, (x, _) = classifier(lambda: layers.LSTM(5)), words(5, 9)
        model(x)
        module = tf.Module()
        module.weights = [v.value for v in model.variables]
        module.serve = tf.function(model, [tf.TensorSpec([None, None], tf.int64)])
        tf.saved_model.save(module, tmp_path)
        loaded = tf.saved_model.load(tmp_path)
        return loaded.serve(x * MASKS["holes"])

    assert_as_on_the_cpu(GPU, work)


@pytest.mark.parametrize(
    ("layer", "gpu"),
    [(lambda: layers.LSTM(32), OTHER), (lambda: layers.RNN(Minimal(32)), GPU)],
    ids=["lstm", "own cell"],
)
def test_a_training_step_has_as_many_launches_at_20_steps_as_at_200(gpu, layer, plugin):
    def launches(steps):
        before = device.launches
        model.train_on_batch(*words(8, steps))
        return device.launches - before

    with tf.device(gpu):
        model = classifier(layer)
        model.train_on_batch(*words(8, 300))
        device = plugin.devices[int(gpu[-1])]
        assert 0 < launches(300) < 50  # specialised on this length
        assert 0 < launches(20) == launches(200) < 50


SIZES = [(7, 31), (6, 45), (2, 2), (16, 500), (5, 5), (12, 130), (8, 12)]


def _fit(model, batches):
    signature = (tf.TensorSpec([None, None], tf.int64), tf.TensorSpec([None, 1]))
    data = tf.data.Dataset.from_generator(lambda: batches, output_signature=signature)
    model.fit(data, steps_per_epoch=len(batches), shuffle=False, verbose=0)


def _train_on_batch(model, batches):
    for batch in batches:
        model.train_on_batch(*batch)


def _retrace(model, batches):
    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = model.loss(y, model(x))
        model.optimizer.apply(tape.gradient(loss, model.trainable_variables))

    for batch in batches:
        step(*map(tf.constant, batch))


@pytest.mark.parametrize(
    ("train", "gpu"), [(_fit, GPU), (_train_on_batch, OTHER), (_retrace, GPU), (_retrace, OTHER)]
)
def test_a_size_that_has_varied_builds_no_more_kernels(gpu, train):
    with tf.device(gpu):
        model, batches = classifier(lambda: layers.LSTM(12)), [words(*x) for x in SIZES]
        model(batches[0][0])
        model.optimizer.build(model.trainable_variables)
        train(model, batches[:2])
        before = counters.programs, counters.kernels_built + counters.kernels_loaded
        train(model, batches[2:])
    assert (counters.programs, counters.kernels_built + counters.kernels_loaded) == before


LEGACY = """
    import sys
    import numpy as np, tensorflow as tf, tf_keras as keras
    from tf_keras import layers

    v1, random, results = tf.compat.v1, np.random.default_rng(0), []
    x, y = random.integers(0, 4, (8, 7)), random.normal(size=(8, 1)).astype("f4")
    keras.utils.set_random_seed(0)
    model = keras.Sequential([
        layers.Embedding(4, 6, mask_zero=True),
        layers.LSTM(5, return_sequences=True),
        layers.Dropout(0.2, seed=1),
        layers.GRU(5),
        layers.Dense(1),
    ])
    model.compile(keras.optimizers.legacy.SGD(0.1), "mse")
    results += model.fit(x, y, 4, epochs=2, shuffle=False, verbose=0).history["loss"]
    with tf.GradientTape() as tape:
        output = model(x)
    results += [output, *tape.gradient(output, model.trainable_variables[1:])]

    if sys.argv[1] == "stock":
        module = tf.Module()  # `model.save` would spend a minute on tracing each layer
        module.weights = model.weights
        module.__call__ = tf.function(model, [tf.TensorSpec([None, 7])])
        tf.saved_model.save(module, "saved")
        assert b"CudnnRNN" in open("saved/saved_model.pb", "rb").read()
    loaded = tf.saved_model.load("saved")
    for ids in (x, np.sort(x)[:, ::-1]):
        results.append(loaded(tf.constant(ids, tf.float32)))

    with tf.Graph().as_default(), v1.Session() as session:
        v1.set_random_seed(1)
        given = v1.placeholder(tf.float32, [None, None, 3])
        lengths = v1.placeholder(tf.int32, [None])
        cell = v1.nn.rnn_cell.LSTMCell(5, initializer=v1.random_normal_initializer(0, 0.3, seed=1))
        outputs, state = v1.nn.dynamic_rnn(cell, given, lengths, dtype=tf.float32)
        train = v1.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(outputs**2))
        session.run(v1.global_variables_initializer())
        feed = {given: random.normal(size=(4, 6, 3)), lengths: [6, 0, 2, 5]}
        session.run(train, feed)
        results += session.run([outputs, *state], feed)
    np.savez(sys.argv[1], *results)
"""


def test_tf_keras_its_saved_models_and_dynamic_rnn(python, tmp_path):
    pytest.importorskip("tf_keras")
    python(LEGACY, "stock", TF_USE_LEGACY_KERAS=1, ANYGPU_VISIBLE_DEVICES=-1)
    log = python(LEGACY, "ours", TF_USE_LEGACY_KERAS=1, TF_CPP_MIN_LOG_LEVEL=0).stderr
    for complaint in ("grappler", "meta_optimizer", "implementation_selector", "op by op"):
        assert complaint not in log
    stock, ours = (np.load(tmp_path / f"{name}.npz") for name in ("stock", "ours"))
    for name in stock:
        np.testing.assert_allclose(ours[name], stock[name], atol=2e-5, err_msg=name)
