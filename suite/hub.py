"""KerasHub's models, small and with seeded weights."""

from __future__ import annotations

import keras
import numpy as np
import tensorflow as tf
from keras_hub import models

from catalog import Step

_VOCABULARY = 8000


def _tokens(rows: int, length: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    mask = np.arange(length) < rng.integers(length // 4, length - 8, (rows, 1))
    ids = rng.integers(1, _VOCABULARY, mask.shape, "int32") * mask
    return {"token_ids": ids, "padding_mask": mask}


def classifier() -> Step:
    backbone = models.BertBackbone(_VOCABULARY, 2, 4, 256, 1024)
    backbone.enable_lora(4)
    model = models.BertTextClassifier(backbone, num_classes=3, preprocessor=None)
    inputs = _tokens(16, 128) | {"segment_ids": np.zeros((16, 128), "int32")}
    return lambda: model.train_on_batch(inputs, np.arange(16) % 3)


def causal_model() -> Step:
    backbone = models.GemmaBackbone(_VOCABULARY, 2, 4, 1, 256, 2048, 64)
    backbone.enable_lora(4)
    model = models.GemmaCausalLM(backbone, preprocessor=None)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.AdamW(1e-3), loss, sampler="greedy")
    inputs, prompt = _tokens(8, 64), _tokens(1, 32)
    labels = np.roll(inputs["token_ids"], -1, 1)
    return lambda: [
        model.train_on_batch(inputs, labels, inputs["padding_mask"])[0],  # the accuracy is zero
        model.generate(prompt, stop_token_ids=None),
    ]


def detector() -> Step:
    encoder = models.ResNetBackbone(
        [64], [7], [64, 64, 128, 256], [1] * 4, [1, 2, 2, 2], "basic_block"
    )
    model = models.RetinaNetObjectDetector(
        models.RetinaNetBackbone(encoder, min_level=3, max_level=7, use_p5=False),
        num_classes=4,
        pre_logits_num_conv_layers=1,
        classification_head_prior_probability=0.5,  # or no box would be confident enough
    )
    rng = np.random.default_rng(0)
    images = rng.normal(0, 0.1, (2, 256, 256, 3)).astype("float32")
    # In a `tf.function`, stock TensorFlow keeps other boxes than it does eagerly.
    network, decode = tf.function(model), model.decode_predictions
    # Rounding can reorder the seeded network's own scores, so suppression gets seeded ones.
    raw = {k: rng.normal(0, 0.5, x.shape).astype("float32") for k, x in network(images).items()}
    raw = tf.nest.map_structure(tf.constant, raw)
    return lambda: tf.nest.map_structure(np.asarray, [network(images), decode(raw, images)])
