"""Hugging Face's models on tf-keras, with pretrained weights from the hub."""

from __future__ import annotations

import numpy as np
import tensorflow as tf
import transformers

from catalog import Step

_GENERATORS = {
    "gpt2": (transformers.TFGPT2LMHeadModel, "distilbert/distilgpt2", "A graphics card can"),
    "t5": (
        transformers.TFT5ForConditionalGeneration,
        "google-t5/t5-small",
        "translate English to German: The old card trains the model while I sleep.",
    ),
}


def fine_tuning() -> Step:
    """An epoch has padded rows and a short last batch."""
    model = transformers.TFBertForSequenceClassification.from_pretrained(
        "sentence-transformers/all-MiniLM-L6-v2",
        hidden_dropout_prob=0,  # stock's draws depend on how its graph is optimised
        attention_probs_dropout_prob=0,
    )
    model.compile(tf.keras.optimizers.Adam(2e-5))
    rng = np.random.default_rng(0)
    mask = (np.arange(64) < rng.integers(8, 65, (20, 1))).astype("int32")
    inputs = {"input_ids": rng.integers(1000, 20000, mask.shape) * mask, "attention_mask": mask}
    labels = rng.integers(0, 2, len(mask))
    return lambda: model.fit(inputs, labels, 8, shuffle=False, verbose=0).history["loss"]


def generation(kind: str, is_compiled: bool) -> Step:
    model_class, name, prompt = _GENERATORS[kind]
    model = model_class.from_pretrained(name)
    inputs = transformers.AutoTokenizer.from_pretrained(name)(prompt, return_tensors="tf")
    generate = tf.function(model.generate, jit_compile=True) if is_compiled else model.generate
    end = model.config.eos_token_id
    return lambda: generate(**inputs, max_new_tokens=12, pad_token_id=end).numpy()
