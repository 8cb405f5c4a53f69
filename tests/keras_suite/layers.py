"""How to make and to feed each Keras layer."""

from __future__ import annotations

import inspect
import re

import numpy as np
from against_cpu import noise
from keras import layers

from keras_suite import classes

# docs/fallback.md lists these: they work on strings or in hash tables.
ON_THE_CPU = "HashedCrossing Hashing IntegerLookup StringLookup TextVectorization".split()
OTHER_FRAMEWORKS = "FlaxLayer JaxLayer TorchModuleWrapper".split()
# TFSMLayer needs a file, so tests/tensorflow/models/test_saving.py has it.
NOT_CALLED = "InputLayer Wrapper TFSMLayer".split()

ALL = classes(layers, layers.Layer)
NAMES = sorted(ALL.keys() - {*ON_THE_CPU, *OTHER_FRAMEWORKS, *NOT_CALLED})

# For each argument that has no default.
_REQUIRED = {
    "activation": "tanh",
    "axes": 2,
    "dims": (2, 1),
    "equation": "abc,cd->abd",
    "factor": 0.4,
    "filters": 4,
    "function": lambda x: x * x,
    "head_dim": 4,
    "height": 7,
    "height_factor": 0.3,
    "input_dim": 9,
    "kernel_size": 2,
    "key_dim": 4,
    "max_number": 4,
    "n": 3,
    "num_heads": 2,
    "num_key_value_heads": 2,
    "num_query_heads": 4,
    "output_dim": 6,
    "output_shape": (None, 7),
    "output_size": 2,
    "pool_size": 2,
    "rate": 0.3,
    "scale": 0.5,
    "stddev": 0.2,
    "target_shape": (10, 3),
    "units": 7,
    "width": 5,
    "width_factor": 0.3,
}
_SPECTRUM = {"fft_length": 32}
_OPTIONS = {
    "ActivityRegularization": lambda: {"l1": 0.1, "l2": 0.2},
    "Bidirectional": lambda: {"layer": layers.LSTM(4)},
    "CategoryEncoding": lambda: {"num_tokens": 9, "output_mode": "count"},
    "ContrastLimitedAdaptiveHistogramEqualization": lambda: {"tile_grid_size": (2, 2)},
    "Discretization": lambda: {"bin_boundaries": [-0.5, 0.0, 0.5]},
    "GroupNormalization": lambda: {"groups": 2},
    "MaxNumBoundingBoxes": lambda: {"bounding_box_format": "xyxy"},
    "MelSpectrogram": lambda: {**_SPECTRUM, "sequence_stride": 16, "num_mel_bins": 4},
    "Normalization": lambda: {"mean": 0.2, "variance": 2.0},
    "Pipeline": lambda: {"layers": [layers.Rescaling(2.0), layers.Dense(3)]},
    "RNN": lambda: {"cell": layers.GRUCell(4)},
    "RandomColorJitter": lambda: {
        "brightness_factor": 0.2,
        "contrast_factor": 0.2,
        "hue_factor": 0.2,
    },
    "RandomPosterization": lambda: {"factor": 4},
    "RandomShear": lambda: {"x_factor": 0.3, "y_factor": 0.2},
    "STFTSpectrogram": lambda: {**_SPECTRUM, "frame_length": 32},
    "Solarization": lambda: {"addition_factor": 0.2, "threshold_factor": 0.5},
    "SpectralNormalization": lambda: {"layer": layers.Dense(4)},
    "StackedRNNCells": lambda: {"cells": [layers.LSTMCell(4), layers.GRUCell(3)]},
    "TimeDistributed": lambda: {"layer": layers.Dense(4)},
}
_PAIRS = "Add Average Concatenate Dot Maximum Minimum Multiply Subtract".split()
_IMAGES = (
    "AugMix AutoContrast CenterCrop Contrast CutMix Equalization MixUp Mosaic Rand Resizing Solar"
)


def made(name):
    parameters = list(inspect.signature(ALL[name].__init__).parameters.values())[1:]
    required = (x.name for x in parameters if x.default is x.empty and x.name in _REQUIRED)
    options = {**{key: _REQUIRED[key] for key in required}, **_OPTIONS.get(name, dict)()}
    layer = ALL[name](**options)
    return layers.RNN(layer) if "Cell" in name else layer


def inputs_for(name):
    """The positional arguments."""
    sequence, other = noise(3, 5, 6), noise(3, 5, 6)[::-1].copy()
    images = np.random.default_rng(0).uniform(0, 255, (4, 10, 12, 3)).astype(np.float32)
    if dimensions := re.search(r"(\d)D", name):
        return [noise(2, *[3] * ("LSTM" in name), *(6, 7, 5)[: int(dimensions[1])], 3)]
    if name in (*_PAIRS, "Attention", "AdditiveAttention"):
        return [[sequence, other]]
    if name.startswith(tuple(_IMAGES.split())):
        return [images]
    if "Attention" in name:
        return [sequence, other]
    if "Embedding" in name or name == "CategoryEncoding":
        return [np.random.default_rng(0).integers(0, 9, (3, 5))]
    if name == "MaxNumBoundingBoxes":
        boxes = {"boxes": np.abs(noise(4, 2, 4)), "labels": np.ones((4, 2), np.float32)}
        return [{"images": images, "bounding_boxes": boxes}]
    shapes = {"MelSpectrogram": (2, 96), "STFTSpectrogram": (2, 96, 1), "RepeatVector": (3, 6)}
    return [noise(*shapes[name]) if name in shapes else sequence]
