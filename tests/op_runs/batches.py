"""Running many rows as one function, so that their kernels share a cluster and its builds."""

from __future__ import annotations

import numpy as np
import tensorflow as tf
from op_table import ROWS, Var

_ROWS_TOGETHER = 30


def types_of(row):
    return tuple(getattr(x, "initial", x).dtype.name for x in tf.nest.flatten(row.inputs))


def first_of_each(kind, rows):
    found = {}
    for row in rows:
        found.setdefault(kind(row), row)
    return list(found.values())


REAL_FIRST = sorted(ROWS, key=lambda row: not {"complex64", "complex128"}.isdisjoint(types_of(row)))
FIRST_ROWS = first_of_each(lambda row: row.op, REAL_FIRST)
TYPED_ROWS = first_of_each(lambda row: (row.op, types_of(row)[:1]), REAL_FIRST)


def batches(rows):
    groups = [[row for row in rows if row.calls == calls] for calls in (1, 2)]
    return [x[k : k + _ROWS_TOGETHER] for x in groups for k in range(0, len(x), _ROWS_TOGETHER)]


def together(rows):
    """What each `row.run()` gives. Data are arguments, so that TensorFlow cannot fold an op."""
    given = {(k, id(x)): x for k, row in enumerate(rows) for x in tf.nest.flatten(row.inputs)}
    variables = {key: tf.Variable(x.initial) for key, x in given.items() if isinstance(x, Var)}
    tensors = {key: tf.constant(x) for key, x in given.items() if key not in variables}

    def call(arguments):
        named = dict(zip(tensors, arguments, strict=True))
        named.update({key: variable.handle for key, variable in variables.items()})
        results = [row.call(lambda x, k=k: named[k, id(x)]) for k, row in enumerate(rows)]
        return [[x for x in tf.nest.flatten(own) if isinstance(x, tf.Tensor)] for own in results]

    # With unknown shapes, bad ones reach the kernel instead of failing in the trace.
    specs = [
        tf.TensorSpec(rows[key[0]].traced_shape(given[key]), x.dtype) for key, x in tensors.items()
    ]
    function = tf.function(call, [specs], autograph=False)
    calls = [function(list(tensors.values())) for _ in range(rows[0].calls)]
    results = [[x for returned in calls for x in returned[k]] for k in range(len(rows))]
    for (k, _), variable in variables.items():
        results[k].append(variable)
    return [[np.asarray(x.numpy()) for x in own] for own in results]


def has_float64(row):
    if row.op == "HistogramFixedWidth":  # which computes in it
        return True
    with tf.device("/CPU:0"):
        arrays = [*tf.nest.flatten(row.inputs), *row.run()]
    wide = (np.float64, np.complex128)
    return any(getattr(getattr(x, "initial", x), "dtype", None) in wide for x in arrays)


def check_together(rows, device):
    with tf.device("/CPU:0"):
        expected = [row.run() for row in rows]
    with tf.device(device):
        actual = together(rows)
    failures = []
    for row, got, want in zip(rows, actual, expected, strict=True):
        try:
            row.check(got, want)
        except AssertionError as error:
            failures.append(f"{row.id}: {error}")
    assert not failures, "\n\n".join(failures)
