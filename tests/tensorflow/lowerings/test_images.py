"""`tf.image` with its gradients, and what the op table cannot show of the image ops."""

from __future__ import annotations

import keras
import numpy as np
import pytest
import tensorflow as tf
from against_cpu import assert_as_on_the_cpu, noise, with_gradients
from op_runs.batches import check_together
from op_runs.evaluated import check_lowered
from op_table.row import assert_one_distribution, row
from speed_patches import without

from anygpu.ir.compose import parameter
from anygpu.ir.evaluate import evaluate
from anygpu.tensorflow.lowerings.images.warping import rounded_quotient

GPU = "/GPU:1"
IMAGES = noise(2, 23, 40, 3)
BOXES = np.float32([[0, 0, 1, 1], [0.1, 0.8, 0.7, 0.3]])
METHODS = "area bicubic bilinear gaussian lanczos3 lanczos5 mitchellcubic".split()


@pytest.mark.slow
@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_resizing(plugin, method, antialias):
    def resized(x):
        return tf.image.resize(x, [50, 7], method, antialias=antialias)

    both = tf.function(resized if method == "area" else with_gradients(resized))
    assert_as_on_the_cpu(GPU, lambda: both(tf.constant(IMAGES)))


@pytest.mark.slow
def test_gradients_of_crops_and_colours(plugin):
    @tf.function
    @with_gradients
    def both(x, boxes):
        crops = tf.image.crop_and_resize(x, boxes, [1, 0], [5, 6])
        return crops, tf.image.rgb_to_hsv(tf.abs(crops) + 0.1)[..., 1:]

    assert_as_on_the_cpu(GPU, lambda: both(tf.constant(IMAGES), tf.constant(BOXES)), 1e-4)


def test_a_filter_spreads_nan_only_as_far_as_it_reaches(plugin):
    spoiled = IMAGES.copy()
    spoiled[0, 0, 0] = np.nan
    with tf.device(GPU):
        resized = tf.image.resize(spoiled, [12, 20], "lanczos3", antialias=True).numpy()
    assert np.isnan(resized[0, 0, 0]).all()
    resized[0, :3, :3] = 0
    assert np.isfinite(resized).all()


def test_equalization_counts_as_keras_does(plugin):
    layer = keras.layers.Equalization()

    def counts():
        return layer._custom_histogram_fixed_width(tf.constant(IMAGES * 200), (-3, 255), 37)

    with without("equalization"), tf.device("/CPU:0"):
        expected = counts()
    with tf.device(GPU):
        np.testing.assert_array_equal(tf.function(counts)(), expected)


@pytest.mark.parametrize("channels", [1, 3, 17])
def test_crops_of_few_channels_and_of_many(channels):
    for method in ("bilinear", "nearest"):
        given = noise(2, 9, 8, channels), BOXES * 1.2, [1, 0], [5, 6]
        crop = row("CropAndResize", *given, method=method, extrapolation_value=7.0)
        with tf.device("/CPU:0"):
            check_lowered(crop, crop.run(), symbolic=True)


def test_a_box_of_no_image_raises_as_on_the_cpu(plugin):
    for device in ("/CPU:0", GPU):
        with tf.device(device), pytest.raises(tf.errors.OutOfRangeError, match="box_index"):
            tf.image.crop_and_resize(IMAGES, BOXES, [2, -1], [2, 2]).numpy()


def test_a_crop_steps_as_on_the_cpu_however_the_device_divides():
    spans = np.concatenate([np.arange(2000, dtype=np.float32), noise(2000) * 1000])
    x = parameter("x", spans.shape, spans.dtype)
    for count in (*range(1, 40), 223, 1023):
        (got,) = evaluate([rounded_quotient(x, count).node], {x.node: spans})
        np.testing.assert_array_equal(got, spans / np.float32(count))


@pytest.mark.slow
def test_suppression_among_many_boxes(gpu):
    corners, scores = noise(3000, 2) * 4, np.argsort(noise(3000)).astype(np.float32) / 3000
    boxes = np.concatenate([corners, corners + 0.5 + np.abs(corners[::-1]) / 4], 1)

    def work():
        hard = tf.image.non_max_suppression(boxes, scores, 3000, 0.3)
        return hard, tf.image.non_max_suppression_with_scores(boxes, scores, 99, soft_nms_sigma=0.5)

    assert_as_on_the_cpu(gpu, work, 1e-6)


def test_suppression_stops_when_no_box_is_left(plugin):
    random, device = np.random.default_rng(0), plugin.devices[1]
    corners = random.integers(0, 5, (2000, 1)) * 3 + random.uniform(0, 0.1, (2000, 2))
    boxes, scores = np.float32(np.hstack([corners, corners + 1])), random.random(2000, np.float32)

    def launches(limit):
        before = device.launches
        assert_as_on_the_cpu(GPU, lambda: tf.image.non_max_suppression(boxes, scores, limit))
        return device.launches - before

    assert launches(2000) < 2 * launches(16)


def crowded_rows():
    """Each takes several rounds."""
    random = np.random.default_rng(1)
    corners = random.random((600, 2), np.float32)
    boxes, scores = np.hstack([corners, corners + 0.15]), random.normal(size=600).astype("float32")
    boxes[5, 2], scores[0], tied = boxes[5, 0], np.nan, np.round(scores)
    table = random.random((600, 600), np.float32)
    return [
        row("NonMaxSuppressionV3", boxes, tied, 600, 0.3, -9.0),
        row("NonMaxSuppressionV3", boxes, scores, 257, 1.0, -1.0),
        row("NonMaxSuppressionV5", boxes, scores, 300, 0.4, -9.0, 0.0),
        row("NonMaxSuppressionV5", boxes, scores, 150, 0.4, 0.05, 0.5),
        row("NonMaxSuppressionV5", boxes, -np.abs(scores), 300, 0.4, -2.0, 0.5),
        row("NonMaxSuppressionWithOverlaps", table, scores, 600, 0.99, -9.0),
    ]


@pytest.mark.parametrize("crowded", crowded_rows(), ids=lambda x: x.op)
def test_suppression_beyond_one_block(crowded):
    with tf.device("/CPU:0"):
        check_lowered(crowded, crowded.run(), symbolic=True)


@pytest.mark.slow
def test_suppression_beyond_one_block_on_the_device(gpu):
    check_together(crowded_rows(), gpu)


@pytest.mark.slow
@pytest.mark.parametrize("sigma", [0.0, 0.5])
def test_suppression_stores_nothing_for_pairs_of_boxes(gpu, sigma):
    corners, memory = noise(20_000, 2) * 9, tf.config.experimental
    boxes, name = np.hstack([corners, corners + 1]), gpu.removeprefix("/")
    with tf.device(gpu):
        given = tf.constant(boxes), tf.constant(np.abs(noise(20_000)))
        memory.reset_memory_stats(name)
        before = memory.get_memory_info(name)["current"]
        tf.image.non_max_suppression_with_scores(*given, 200, soft_nms_sigma=sigma)
    assert memory.get_memory_info(name)["peak"] - before < 16 * boxes.nbytes


@pytest.mark.slow
def test_suppression_of_many_classes(gpu, programs):
    random = np.random.default_rng(0)
    corners = random.random((2, 700, 1, 2), np.float32)
    boxes, scores = np.concatenate([corners, corners + 0.2], 3), random.random((2, 700, 5)) ** 9
    suppress = tf.function(tf.image.combined_non_max_suppression)
    for least in np.float32([0.0, 0.3, 0.5, 0.9, 0.99, 1.0]):
        given = boxes, np.float32(scores), 90, 200, 0.4, np.array(least)
        assert_as_on_the_cpu(gpu, lambda given=given: suppress(*given), 0)
    assert len(programs) <= 6


@pytest.mark.parametrize("noise", ["uniform", "gaussian"])
def test_a_glimpse_past_the_edge_has_noise(plugin, noise):
    image = np.abs(IMAGES[:1]) * np.float32([1, 2, 3])
    with tf.device(GPU):
        ours = tf.image.extract_glimpse(image, [70, 70], [[99.0, 0]], False, False, noise)
    with tf.device("/CPU:0"):
        theirs = tf.image.extract_glimpse(image, [70, 70], [[99.0, 0]], False, False, noise)
    assert_one_distribution(*(x.numpy().reshape(-1, 3) for x in (ours, theirs)))


@pytest.mark.slow
def test_random_crops_are_the_cpus(gpu):
    def crops():
        sample = tf.image.stateless_sample_distorted_bounding_box
        return [
            sample([90 + 7 * k, 500 - k, 3], BOXES[None, k % 2 :], [k, 1], k % 11 / 10)[:2]
            for k in range(300)
        ]

    assert_as_on_the_cpu(gpu, crops, 0)
