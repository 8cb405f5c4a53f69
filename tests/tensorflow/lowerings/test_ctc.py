"""The CTC losses of Keras, against the CPU's kernel for sparse labels."""

from __future__ import annotations

import keras
import numpy as np
import pytest
import tensorflow as tf
from against_cpu import assert_as_on_the_cpu
from op_table.ctc import sparse
from op_table.data import floats
from speed_patches import needs_speed_patches, without

from anygpu.tensorflow.graph import rewrite
from anygpu.tensorflow.subgraphs.placement import CLUSTER_OP

WORDS = [[1, 2, 2], [4], [3, 1]]
PADDED = np.array([word + [0] * (3 - len(word)) for word in WORDS], np.int32)
LOGITS = floats(3, 7, 5)


def on_the_cpu(logits, lengths):
    """The losses and their gradients, where class 0 is the blank."""
    indices, values = sparse(WORDS)
    with tf.device("/CPU:0"):
        loss, gradient = tf.raw_ops.CTCLoss(
            inputs=np.roll(logits, -1, 2).transpose(1, 0, 2),
            labels_indices=indices,
            labels_values=values - 1,
            sequence_length=lengths,
        )
    return loss.numpy(), np.roll(gradient.numpy().transpose(1, 0, 2), 1, 2)


def with_gradient(loss_of):
    def both(logits, *others):
        with tf.GradientTape() as tape:
            tape.watch(logits)
            loss = tf.reshape(loss_of(logits, *others), [-1])
        return loss, tape.gradient(loss, logits)

    return both


def assert_close(actual, expected):
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)


@needs_speed_patches
def test_the_keras_loss_is_one_cluster_for_any_batch(gpu, monkeypatch):
    form_clusters, ops = rewrite.form_clusters, []

    def recorded(graph, *arguments):
        if changed := form_clusters(graph, *arguments):
            ops.extend(node.op for node in graph.node)
        return changed

    monkeypatch.setattr(rewrite, "form_clusters", recorded)
    specs = [tf.TensorSpec([None, 7, 5]), tf.TensorSpec([None, 3], tf.int32)]
    step = tf.function(with_gradient(lambda x, y: keras.losses.ctc(y, x)), specs)
    with tf.device(gpu):
        assert_close(step(LOGITS, PADDED), on_the_cpu(LOGITS, [7] * 3))
    free = "_Arg", "_Retval", "Const", "NoOp", "Shape"
    assert [op for op in ops if op not in free] == [CLUSTER_OP]


@pytest.mark.parametrize("wrap", [tf.function, lambda x: x], ids=["traced", "eager"])
def test_rows_may_end_early(wrap, plugin):
    step = wrap(with_gradient(lambda x, y: keras.ops.ctc_loss(y, x, [3, 1, 2], [6, 7, 2])))
    assert_close(step(tf.constant(LOGITS), tf.constant(PADDED)), on_the_cpu(LOGITS, [6, 7, 2]))


@needs_speed_patches
def test_a_second_derivative_goes_through_the_scan(plugin):
    def penalty(logits):
        first = with_gradient(lambda x: keras.ops.ctc_loss(PADDED, x, [3, 1, 2], [7, 7, 7]))
        return tf.reduce_sum(first(logits)[1] ** 2)

    with tf.device("/CPU:0"):
        second, logits = with_gradient(penalty), tf.constant(LOGITS)
        with without("ctc_scan"):
            expected = second(logits)
        assert_close(tf.function(second, autograph=False)(logits), expected)


def test_batch_cost_needs_a_length_for_each_label(plugin):
    from keras.src.legacy import backend

    with pytest.raises((ValueError, tf.errors.InvalidArgumentError)):
        backend.ctc_label_dense_to_sparse(tf.constant(PADDED), tf.constant([3, 1]))


@pytest.mark.parametrize("package", ["keras.src.legacy.backend", "tf_keras.backend"])
def test_batch_cost_runs_on_the_device(package, plugin):
    backend = pytest.importorskip(package)

    def cost(logits, labels):
        probabilities = tf.nn.softmax(tf.concat([logits[..., 1:], logits[..., :1]], 2))
        return backend.ctc_batch_cost(labels - 1, probabilities, [[6], [7], [2]], [[3], [1], [2]])

    actual = tf.function(with_gradient(cost))(LOGITS, PADDED)
    assert_close(actual, on_the_cpu(LOGITS, [6, 7, 2]))


@pytest.mark.parametrize(
    ("labels", "lengths", "message"),
    [
        ([[0, 1], [-1], [0]], [7, 7, 7], r"labels_values\[2\] is -1"),
        ([[0, 1], [1], [0, 1, 2]], [7, 7, 2], r"sequence_length\[2\] is 2.*3 labels"),
        ([[0, 1], [9, 1], [0]], [7, 7, 7], r"labels_values\[3\] is 1, but follows a null"),
        ([[0, 1], [1], [0]], [7, 8, 7], r"sequence_length\[1\] is 8"),
    ],
)
def test_bad_labels_raise_as_on_the_cpu(plugin, labels, lengths, message):
    indices, values = sparse(labels)
    for device, pattern in {"/CPU:0": None, "/GPU:0": message}.items():
        with tf.device(device), pytest.raises(tf.errors.InvalidArgumentError, match=pattern):
            tf.raw_ops.CTCLoss(
                inputs=LOGITS.transpose(1, 0, 2),
                labels_indices=indices,
                labels_values=values,
                sequence_length=lengths,
            ).loss.numpy()


def test_greedy_decoding_to_dense_labels(gpu):
    @tf.function
    def decode(logits, lengths):
        return keras.ops.ctc_decode(logits, lengths, "greedy")

    for lengths in ([7, 3, 5], [0, 0, 0]):
        assert_as_on_the_cpu(gpu, lambda x=lengths: decode(LOGITS, np.int32(x)))
