"""A patch for Keras's image layers."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from anygpu.tensorflow.patches.targets import Replacement, replacing


def count_bins_at_once(module: Any) -> Iterator[Replacement]:
    """`Equalization`, which `AugMix` and `RandAugment` use too, counts each bin of each channel
    with ops of its own. That is a kernel to build for each, and a pass over the images."""
    layer = module.Equalization
    original = layer._custom_histogram_fixed_width

    @functools.wraps(original)
    def histogram(self: Any, values: Any, value_range: Any, nbins: int) -> Any:
        if self.backend.name != "tensorflow":
            return original(self, values, value_range, nbins)
        flat, low, high = (tf.cast(x, tf.float32) for x in (tf.reshape(values, [-1]), *value_range))
        places = tf.cast((flat - low) * (nbins - 1) / (high - low), tf.int32)
        bins = tf.clip_by_value(places, 0, nbins - 1)
        return tf.math.unsorted_segment_sum(tf.ones_like(bins), bins, nbins)

    yield replacing(layer, "_custom_histogram_fixed_width", histogram)
