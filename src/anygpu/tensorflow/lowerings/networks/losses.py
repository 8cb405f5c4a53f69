"""Losses and metrics."""

from __future__ import annotations

from anygpu.ir.build import position_type
from anygpu.ir.compose import exp, iota, log, where, within
from anygpu.ir.library.ordering import take_in_rows
from anygpu.ir.value import Value, broadcast_shapes
from anygpu.tensorflow.lowerings.arguments import of_rank
from anygpu.tensorflow.lowerings.data_errors import (
    check_below,
)
from anygpu.tensorflow.lowerings.math.elementwise import is_finite
from anygpu.tensorflow.lowerings.networks.activations import below_maximum
from anygpu.tensorflow.lowerings.registry import lowers, require


def _surprise_and_probability(logits: Value) -> tuple[Value, Value]:
    shifted = below_maximum(of_rank(logits, 2))
    weights = exp(shifted)
    total = weights.sum(1, keepdims=True)
    return log(total) - shifted, weights / total


def _as_column(scores: Value, labels: Value) -> tuple[Value, Value]:
    """The labels, and whether each names a class."""
    rows, classes = of_rank(scores, 2).shape
    require(labels.shape == (rows,), f"{labels} does not label the rows of {scores}")
    column = labels.reshape([rows, 1])
    return column, within(column, classes)


@lowers("SoftmaxCrossEntropyWithLogits")
def cross_entropy(logits: Value, labels: Value) -> list[Value]:
    shape = broadcast_shapes(logits.shape, labels.shape)
    surprise, probability = _surprise_and_probability(logits.broadcast(shape))
    return [(labels.widened() * surprise).sum(1), probability - labels.widened()]


@lowers("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(logits: Value, labels: Value) -> list[Value]:
    column, _ = _as_column(logits, labels)
    require(logits.shape[1] > 0, "there must be at least one class")
    check_below(labels, logits.shape[1], "labels")
    peak = logits.widened().max(1, keepdims=True)
    weights = exp(logits.widened() - peak)
    total = weights.sum(1, keepdims=True)
    loss = log(total) - (take_in_rows(logits, column).widened() - peak)
    probability, narrow = weights * (1 / total), position_type(logits.shape[1])
    labelled = iota(logits.shape, 1, narrow).equal(column.cast(narrow))
    gradient = where(labelled, probability - 1, probability)
    return [loss.reshape(labels.shape), gradient]


@lowers("L2Loss")
def l2_loss(x: Value) -> Value:
    wide = x.widened()
    return (wide * wide * 0.5).sum()


@lowers("InTopKV2")
def in_top_k(scores: Value, targets: Value, k: Value) -> Value:
    column, valid = _as_column(scores, targets)
    score = where(iota(scores.shape, 1, column.dtype).equal(column), scores, 0).sum(1, True)
    better = (scores > score).cast(k.dtype).sum(1, keepdims=True)
    decidable = valid & is_finite(scores).min(1, keepdims=True)
    return (decidable & (better < of_rank(k, 0))).reshape(targets.shape)
