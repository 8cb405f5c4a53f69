"""Fourier transforms and complex numbers, as scripts use them."""

from __future__ import annotations

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from against_cpu import assert_as_on_the_cpu, noise, with_gradients
from op_runs.batches import batches, check_together
from op_runs.evaluated import check_lowered
from op_table.complex_numbers import WIDE_ROWS

from anygpu.ir.compose import parameter
from anygpu.ir.dtypes import FLOAT32
from anygpu.ir.evaluate import evaluate
from anygpu.ir.library import fourier
from anygpu.ir.library.complex import Complex

GPU = "/GPU:1"
slow = pytest.mark.slow


def numbers(*shape):
    real, imag = noise(2, *shape)
    return real + 1j * imag


def assert_is_spectrum(got, signals):
    want = np.fft.fft(signals.astype(np.complex128))
    assert np.linalg.norm(got - want) <= 1e-6 * np.linalg.norm(want)


def test_every_way_to_split_a_length():
    for length in (*range(1, 132), 509, 521, 2 * 523, 67 * 71, 4096, 4100, 30030):
        signals, z = (
            numbers(2, length),
            Complex(*(parameter(x, [2, length], FLOAT32) for x in "xy")),
        )
        given, whole = (
            {z.real.node: signals.real, z.imag.node: signals.imag},
            fourier.transform(z, 1),
        )
        real, imag = evaluate([whole.real.node, whole.imag.node], given)
        assert_is_spectrum(real + 1j * imag, signals)


@pytest.mark.parametrize("length", [96, 101, 400, 512, 523, 1024, 1025])
def test_long_axes_of_real_images(length):
    def spectrum(shape):
        x = parameter("x", shape, FLOAT32)
        z = fourier.transform(fourier.transform(x, 2, is_halved=True), 1)
        real, imag = evaluate([z.real.node, z.imag.node], {x.node: noise(*shape)})
        return real + 1j * imag

    for shape in ((2, length, 3), (2, 3, length)):
        want = np.fft.rfft2(noise(*shape).astype(float))
        assert np.linalg.norm(spectrum(shape) - want) <= 1e-6 * np.linalg.norm(want)


@pytest.mark.parametrize("length", [521, *(pytest.param(x, marks=slow) for x in (10007, 1 << 18))])
def test_a_long_transform_on_the_device(gpu, length):
    signals = numbers(3, length)
    with tf.device(gpu):
        assert_is_spectrum(tf.function(tf.signal.fft)(tf.constant(signals)).numpy(), signals)


def spectrogram(x):
    return tf.math.log(tf.abs(tf.signal.stft(x, 20, 8, 32)) + 0.5)


def filtered(x):
    spectrum = tf.signal.rfft2d(x)
    return tf.signal.irfft2d(spectrum * tf.math.conj(spectrum) / 20), tf.math.angle(spectrum + 30)


def in_three_dimensions(x):
    z = tf.signal.ifft3d(tf.signal.fft3d(tf.complex(x, x * x)) * (0.5 + 1j))
    return tf.math.real(z) * tf.math.imag(z)


def round_trip(x):
    return tf.signal.inverse_stft(tf.signal.stft(x, 16, 4), 16, 4)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (spectrogram, (2, 60)),
        pytest.param(filtered, (2, 4, 6), marks=slow),
        pytest.param(in_three_dimensions, (2, 3, 4), marks=slow),
        pytest.param(round_trip, (2, 60), marks=slow),
        pytest.param(tf.signal.dct, (3, 10), marks=slow),
    ],
)
def test_with_gradients(plugin, function, shape):
    both = tf.function(with_gradients(function))
    assert_as_on_the_cpu(GPU, lambda: both(tf.constant(noise(*shape))), 1e-4)


@slow
def test_a_spectrogram_op_by_op(gpu):
    both = with_gradients(spectrogram)
    assert_as_on_the_cpu(gpu, lambda: both(tf.constant(noise(2, 60))), 1e-4)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_variables_constants_and_control_flow(plugin, dtype):
    def work():
        total = tf.Variable(start := numbers(5).astype(dtype))

        @tf.function
        def step(z):
            for _ in tf.range(3):
                z = z * start + 1j
            total.assign_add(z if tf.abs(z[0]) > 0.1 else tf.zeros_like(z) - 2)
            return z

        return step(tf.constant(start)), total

    assert_as_on_the_cpu(GPU, work)


def test_the_bits_are_never_taken_for_integers(fallbacks):
    """What has no lowering for complex numbers falls back, and lists of them stay right."""

    def work():
        z = tf.constant(numbers(3, 4))
        rows = tf.function(lambda: tf.map_fn(lambda row: row * row, z))()
        return rows, tf.function(tf.math.unsorted_segment_prod)(z, [1, 0, 1], 2)

    assert_as_on_the_cpu(GPU, work)
    assert fallbacks() == {"UnsortedSegmentProd": 1}


def test_every_op_on_complex128_in_the_evaluator():
    with tf.device("/CPU:0"):
        for row in WIDE_ROWS:
            check_lowered(row, row.run(), symbolic=True)


@slow
@pytest.mark.parametrize("rows", batches(WIDE_ROWS), ids=lambda rows: rows[0].op)
def test_every_op_on_complex128_in_a_function(gpu, rows):
    check_together(rows, gpu)


@slow
@pytest.mark.parametrize("row", WIDE_ROWS, ids=lambda row: row.op)
def test_every_op_on_complex128_eagerly(plugin, row):
    with tf.device("/CPU:0"):
        expected = row.run()
    with tf.device(GPU):
        row.check(row.run(), expected)


def test_complex128_on_a_device_without_float64(plugin, fallbacks, monkeypatch):
    profile = dataclasses.replace(plugin.profiles[1], fp64=False)
    monkeypatch.setattr(plugin.devices[1], "profile", profile)
    with tf.device(GPU):
        assert tf.square(tf.constant([1 + 2.0**-40 * 1j])).numpy() == [1 + 2.0**-39 * 1j]
    assert fallbacks() == {"Square": 1}


def test_lengths_share_their_programs(plugin, programs):
    def transform(lengths):
        before = len(programs)
        for length in lengths:
            with tf.device(GPU):
                assert_is_spectrum(tf.signal.fft(numbers(3, length)).numpy(), numbers(3, length))
        return len(programs) - before

    assert transform([301, 302, 307, 310, 333]) == 1
    assert transform([320]) == 1, "a round length has a faster one"


@slow
def test_long_lengths_share_their_programs(gpu, programs):
    def round_trip(x):
        spectrum = tf.signal.rfft(x, tf.shape(x)[1:])
        return spectrum, tf.signal.irfft(spectrum, tf.shape(x)[1:])

    function = tf.function(round_trip, input_signature=[tf.TensorSpec([2, None])])
    for length in range(1101, 2000, 37):
        with tf.device(gpu):
            spectrum, back = function(noise(2, length))
        want = np.fft.rfft(noise(2, length).astype(float))
        assert np.linalg.norm(spectrum - want) <= 1e-6 * np.linalg.norm(want)
        np.testing.assert_allclose(back, noise(2, length), atol=3e-6)
    assert len(programs) <= 3
