"""More rows from the table's own: in other types, and with no elements."""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np
import tensorflow as tf
from op_table.row import Var

from anygpu.ir import dtypes
from anygpu.tensorflow.diagnostics.coverage import main_attribute
from anygpu.tensorflow.lowerings.lower import input_kinds
from op_runs.evaluated import operation_of


def _changed(x, change):
    if isinstance(x, tuple):
        return tuple(_changed(y, change) for y in x)
    return Var(change(x.initial)) if isinstance(x, Var) else change(x)


def in_types(row, names):
    """The row with its data in each of the named types that is real and not its own."""
    operation = operation_of(row)
    main = main_attribute(operation.definition)
    own = operation.attributes[main] if main else None
    if row.reference or row.sampled or not isinstance(own, np.dtype) or own not in dtypes.ALL:
        return
    for dtype in (x for x in sorted(dtypes.ALL - {own}, key=str) if x.name in names):

        def cast(x, dtype=dtype):
            if x.dtype != own:
                return x
            if dtype.kind in "iu" and own in dtypes.FLOATS:  # small, and never a divisor of 0
                x = np.ceil(abs(np.nan_to_num(x.astype(float), posinf=5, neginf=4))) % 7 + 1
            return np.asarray(x).astype(dtype)

        inputs = tuple(
            _changed(x, cast) if argument.type_attr == main or isinstance(x, Var) else x
            for x, argument in zip(row.inputs, operation.definition.input_arg, strict=True)
        )
        is_inferred = any(x.type_attr == main for x in operation.definition.input_arg)
        attributes = row.attributes if is_inferred else {**row.attributes, main: tf.as_dtype(dtype)}
        yield replace(row, id=f"{row.id}-{dtype}", inputs=inputs, attributes=attributes)


def emptied(row):
    """The row with 0 for the leading size of its first tensor, wherever that leads."""
    arrays = [x.initial if isinstance(x, Var) else x for x in tf.nest.flatten(row.inputs)]
    if row.reference or row.sampled or not arrays or not arrays[0].ndim:
        return
    inputs = _changed(row.inputs, lambda x: x[:0] if x.shape[:1] == arrays[0].shape[:1] else x)
    yield replace(row, id=f"{row.id}-empty", inputs=inputs)


def accepted(rows):
    """Those that the CPU computes, each with its results."""
    for row in rows:
        try:
            with tf.device("/CPU:0"):
                expected = row.run()
        except tf.errors.OpError:
            continue
        yield row, expected


def spoiled(row):
    """The row with one tensor of data made unusual: in its last element, or in all."""
    operation, flat = operation_of(row), tf.nest.flatten(row.inputs)
    for k, (kind, x) in enumerate(zip(input_kinds(operation), flat, strict=True)):
        if kind != "Value" or not x.size or x.dtype.kind not in "iuf":
            continue
        numbers = {"i": (-1, 0, 100), "u": (0, 100), "f": (-1, 0, np.nan, np.inf)}[x.dtype.kind]
        for number, is_whole in itertools.product(numbers, (False, True)[: 1 + (x.size > 1)]):
            bad = x.copy()
            bad.flat[0 if is_whole else -1 :] = number
            inputs = tf.nest.pack_sequence_as(row.inputs, [*flat[:k], bad, *flat[k + 1 :]])
            name = f"{row.id} with {number} {'all over' if is_whole else 'last in'} input {k}"
            yield replace(row, id=name, inputs=inputs)
