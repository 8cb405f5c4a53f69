"""The benchmark's cases on TensorFlow's own kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from anygpu.analysis.bench import Side
from anygpu.analysis.cases.attention import Attention
from anygpu.analysis.cases.case import Case
from anygpu.analysis.cases.convolutions import Convolution
from anygpu.analysis.cases.memory import AddRelu, Scatter, Sum, Transpose
from anygpu.analysis.cases.products import Product
from anygpu.analysis.cases.recurrent import Recurrent
from anygpu.ir.dtypes import Array


def prepare(case: Case, arrays: Sequence[Array]) -> Side:
    with tf.device("/CPU:0"):
        run = functools.partial(_function(case), *map(tf.constant, arrays))
    return Side(run, lambda: None, lambda: list(map(np.asarray, run())))


def _function(case: Case) -> Callable[..., Sequence[tf.Tensor]]:
    match case:
        case AddRelu():
            return lambda x, y: [tf.nn.relu(x + y)]
        case Transpose():
            return lambda x: [tf.transpose(x)]
        case Sum(axis=axis):
            return lambda x: [tf.reduce_sum(x, axis)]
        case Scatter():
            return _scatter
        case Product(transposed=transposed):
            return lambda a, b: [tf.matmul(a, b, "a" in transposed, "b" in transposed)]
        case Convolution():
            return functools.partial(_convolution, case)
        case Recurrent():
            return _traced(functools.partial(_recurrent, case))
        case Attention():
            return _traced(functools.partial(_attention, case))
    raise LookupError(f"TensorFlow has no form of {case.name}")


def _traced(function: Callable[..., Sequence[tf.Tensor]]) -> Callable[..., Sequence[tf.Tensor]]:
    traced: Callable[..., Sequence[tf.Tensor]] = tf.function(function, autograph=False)
    return traced


def _scatter(keys: tf.Tensor, rows: tf.Tensor) -> list[tf.Tensor]:
    segments = tf.cast(abs(keys) * Scatter.KEY_SCALE, tf.int32)
    return [tf.math.unsorted_segment_sum(rows, segments, Scatter.TABLE_ROWS)]


def _convolution(case: Convolution, a: tf.Tensor, b: tf.Tensor) -> list[tf.Tensor]:
    strides = [1, case.stride, case.stride, 1]
    if case.gradient == "input":
        return [tf.compat.v1.nn.conv2d_backprop_input(case.input_shape, b, a, strides, "SAME")]
    if case.gradient == "filter":
        return [tf.compat.v1.nn.conv2d_backprop_filter(a, case.filter_shape, b, strides, "SAME")]
    return [tf.nn.conv2d(a, b, strides, "SAME")]


def _lstm(given: tf.Tensor, fed_back: tf.Tensor, h: tf.Tensor, c: tf.Tensor) -> list[tf.Tensor]:
    i, f, g, o = tf.split(given + fed_back, 4, 1)
    c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g)
    return [tf.sigmoid(o) * tf.tanh(c), c]


def _gru(given: tf.Tensor, fed_back: tf.Tensor, h: tf.Tensor) -> list[tf.Tensor]:
    (xz, xr, xn), (hz, hr, hn) = tf.split(given, 3, 1), tf.split(fed_back, 3, 1)
    z = tf.sigmoid(xz + hz)
    return [z * h + (1 - z) * tf.tanh(xn + tf.sigmoid(xr + hr) * hn)]


def _recurrent(case: Recurrent, x: tf.Tensor, w: tf.Tensor, u: tf.Tensor) -> list[tf.Tensor]:
    """The loop that Keras's layers take on the CPU."""
    cell: Callable[..., list[tf.Tensor]] = _lstm if case.cell == "lstm" else _gru
    zeros = [tf.zeros([case.batch, case.units])] * (2 if case.cell == "lstm" else 1)
    outputs = tf.scan(lambda state, row: cell(row @ w, state[0] @ u, *state), x, zeros)[0]
    return [outputs, *(tf.gradients(outputs, [w, u]) if case.backward else ())]


def _attention(case: Attention, *inputs: tf.Tensor) -> list[tf.Tensor]:
    queries, keys, values = inputs[:3]
    scores = tf.matmul(queries, keys, transpose_b=True) * case.depth**-0.5
    output = tf.nn.softmax(tf.where(np.tri(case.length, dtype=bool), scores, -1e9)) @ values
    gradients = tf.gradients(output, [queries, keys, values], inputs[3]) if case.backward else ()
    return [output, *gradients]
