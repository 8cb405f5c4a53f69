"""Patches that keep the CTC losses of TensorFlow and Keras on the device."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from anygpu.tensorflow.patches.targets import Replacement, replacing


def scan_in_a_counted_loop(module: Any) -> Iterator[Replacement]:
    """The dense loss scans with a functional While, whose body no graph pass sees, and which copies
    its whole output in each iteration. The same work in a `tf.while_loop` joins the cluster."""
    original = module._scan

    @functools.wraps(original)
    def scan(update: Any, elements: Any, initial: Any, **options: bool) -> Any:
        is_known_use = options.get("inclusive") and not options.get("final_only")
        if tf.executing_eagerly() or not is_known_use:
            return original(update, elements, initial, **options)
        reverse = options.get("reverse", False)

        def joined(first: Any, later: Any) -> Any:
            return tf.concat([later, first[None]] if reverse else [first[None], later], 0)

        def same_shapes(state: Any, items: Any) -> Any:
            pairs = update(state, items), state
            return tf.nest.map_structure(lambda x, old: tf.reshape(x, tf.shape(old)), *pairs)

        states = tf.scan(same_shapes, elements, initial, reverse=reverse)
        return tf.nest.map_structure(joined, initial, states)

    yield replacing(module, "_scan", scan)


def list_labels_on_the_host(module: Any) -> Iterator[Replacement]:
    """`ctc_batch_cost` makes a sparse tensor of its labels, whose size depends on their values.

    It does so in a loop, which would wait for the model's loops and so cut the step in two.
    """
    original = module.ctc_label_dense_to_sparse

    @functools.wraps(original)
    def to_sparse(labels: Any, label_lengths: Any) -> Any:
        with tf.device("/CPU:0"):
            shape = tf.shape(labels, tf.int64)
            lengths = tf.reshape(label_lengths, shape[:1])  # this raises unless each row has one
            indices = tf.where(tf.sequence_mask(lengths, shape[1]))
            return tf.SparseTensor(indices, tf.gather_nd(labels, indices), shape)

    yield replacing(module, "ctc_label_dense_to_sparse", to_sparse)
