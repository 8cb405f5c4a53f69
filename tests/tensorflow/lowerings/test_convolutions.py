"""Convolutions in the forms that TensorFlow's CPU kernels lack, against a sum over the taps."""

from __future__ import annotations

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from against_cpu import noise

from anygpu.compiler.passes import convolutions


def by_taps(x, w, strides, dilations, padding):
    """Channels last, with no convolution op."""
    *window, each, count = w.shape
    spans = [(k - 1) * d + 1 for k, d in zip(window, dilations, strict=True)]
    if padding == "SAME":
        sizes = zip(x.shape[1:-1], strides, spans, strict=True)
        totals = [max((-(-n // s) - 1) * s + span - n, 0) for n, s, span in sizes]
        x = tf.pad(x, [(0, 0), *((t // 2, t - t // 2) for t in totals), (0, 0)])
    groups, total = x.shape[-1] // each, 0
    for tap in itertools.product(*map(range, window)):
        cuts = zip(tap, dilations, x.shape[1:-1], spans, strides, strict=True)
        shifted = x[
            (slice(None), *(slice(t * d, t * d + n - span + 1, s) for t, d, n, span, s in cuts))
        ]
        rows, matrices = (
            tf.reshape(shifted, [-1, groups, each]),
            tf.reshape(w[tap], [each, groups, -1]),
        )
        total += tf.reshape(tf.einsum("rgi,igo->rgo", rows, matrices), [*shifted.shape[:-1], count])
    return total


def with_gradients(function, *arrays):
    tensors = list(map(tf.constant, arrays))
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        y = function(*tensors)
    slope = np.cos(np.arange(y.shape.num_elements()) * 0.7).reshape(y.shape).astype(arrays[0].dtype)
    return [x.numpy() for x in (y, *tape.gradient(y, tensors, tf.constant(slope)))]


def device_op(strides, dilations, padding, channels_first):
    def convolve(x, w):
        rank = x.shape.rank
        order = [0, rank - 1, *range(1, rank - 1)] if channels_first else list(range(rank))
        letters = "".join(("NHWC" if rank == 4 else "NDHWC")[k] for k in order)
        listed = {
            name: [[1, *x, 1][k] for k in order]
            for name, x in (("strides", strides), ("dilations", dilations))
        }
        op = tf.raw_ops.Conv2D if rank == 4 else tf.raw_ops.Conv3D
        y = op(
            input=tf.transpose(x, order), filter=w, padding=padding, data_format=letters, **listed
        )
        return tf.transpose(y, np.argsort(order))

    return convolve


def check(
    gpu, image, filters, strides=(1, 1), dilations=(1, 1), padding="SAME", channels_first=False
):
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape, np.float32) for shape in (image, filters)]
    with tf.device("/CPU:0"):
        wide = [x.astype(np.float64) for x in arrays]
        expected = with_gradients(lambda x, w: by_taps(x, w, strides, dilations, padding), *wide)
    with tf.device(gpu):
        actual = with_gradients(device_op(strides, dilations, padding, channels_first), *arrays)
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-5 * np.abs(want).max())


FORMS = {
    "stem": ((2, 23, 21, 3), (7, 7, 3, 20), (2, 2)),
    "dilated": ((2, 11, 9, 8), (3, 2, 8, 5), (1, 1), (2, 3)),
    "dilated and strided": ((1, 13, 12, 3), (3, 3, 3, 4), (2, 3), (2, 2), "VALID"),
    "groups": ((2, 8, 7, 12), (3, 3, 4, 6), (2, 1)),
    "a group for each channel": ((2, 8, 7, 9), (3, 3, 1, 18), (1, 1), (2, 2)),
    "stride past the window": ((2, 11, 10, 8), (2, 1, 8, 3), (3, 4), (1, 1), "VALID"),
    "many pixels": ((4, 30, 31, 16), (2, 2, 16, 24)),
    "to an image": ((2, 64, 64, 32), (5, 5, 32, 3)),
    "to a volume": ((1, 24, 24, 24, 16), (3, 3, 3, 16, 2), (1, 1, 1), (1, 1, 2)),
    "beyond the cache": ((2, 64, 64, 32), (3, 3, 32, 32)),
    "NCHW": ((2, 8, 7, 5), (3, 3, 5, 6), (2, 2), (1, 1), "SAME", True),
    "NCDHW": ((1, 5, 6, 4, 4), (2, 3, 2, 2, 6), (2, 1, 1), (1, 2, 1), "SAME", True),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_convolution_and_its_gradients(form, gpu):
    check(gpu, *FORMS[form])


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_winograd_stays_accurate(padding, gpu, monkeypatch):
    calls = []
    monkeypatch.setattr(convolutions, "_winograd_wins", lambda *_: calls.append(1) or True)
    check(gpu, (4, 16, 14, 56), (3, 3, 56, 49), padding=padding)
    assert calls


def residual_network(data_format):
    layers, named = keras.layers, {"data_format": data_format, "padding": "same"}
    axis = 1 if data_format == "channels_first" else 3
    image = keras.Input((12, 12, 3))
    x = layers.Permute((3, 1, 2))(image) if axis == 1 else image
    x = layers.MaxPooling2D(3, 2, **named)(layers.Conv2D(8, 3, activation="relu", **named)(x))
    y = layers.BatchNormalization(axis)(layers.Conv2D(8, 3, 2, use_bias=False, **named)(x))
    y = layers.DepthwiseConv2D(3, **named)(layers.ReLU()(y))
    x = layers.ReLU()(y + layers.Conv2D(8, 1, 2, **named)(x))
    return keras.Model(image, layers.Dense(2)(layers.GlobalAveragePooling2D(data_format)(x)))


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_a_residual_network_trains_as_on_the_cpu(data_format, gpu):
    def trained(device, data_format):
        with tf.device(device):
            model = residual_network(data_format)
            model.set_weights([noise(*x.shape) if x.ndim > 1 else x for x in model.get_weights()])
            model.compile("sgd", "mse", jit_compile=False)
            losses = [model.train_on_batch(noise(6, 12, 12, 3), noise(6, 2)) for _ in range(2)]
            return [*losses, *model.get_weights()]

    for got, want in zip(
        trained(gpu, data_format), trained("/CPU:0", "channels_last"), strict=True
    ):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
