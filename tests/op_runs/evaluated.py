"""Running a row through its lowering and the IR's NumPy evaluator."""

from __future__ import annotations

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from op_table.row import Var

from anygpu.ir import checks
from anygpu.ir.compose import literal, parameter
from anygpu.ir.dtypes import UINT64
from anygpu.ir.evaluate import evaluate
from anygpu.ir.functions import NoReference
from anygpu.ir.graph import Op, in_order
from anygpu.ir.library.complex import as_held, bits_of
from anygpu.ir.symbolic.sizes import Scope, hint
from anygpu.tensorflow.api.nodes import Operation
from anygpu.tensorflow.lowerings.data_sizes import answering, by_evaluating
from anygpu.tensorflow.lowerings.lower import draws_random, input_kinds, lower, obstacle
from anygpu.tensorflow.lowerings.registry import Generator, Variable


def operation_of(row):
    def unknown(x):
        dtype = tf.resource if isinstance(x, Var) else x.dtype
        return tf.compat.v1.placeholder(dtype, row.traced_shape(x))

    with tf.Graph().as_default() as graph:
        row.call(unknown)
    return Operation(graph.get_operations()[-1].node_def)


def computed(values, given):
    roots = [x.node for x in values]
    # Sizes take their example values, as they do when a program is bound.
    bound = [node for node in in_order(roots) if node.op in (Op.INDEX, Op.LITERAL)]
    numbers = {node: evaluate([node])[0].astype(node.dtype) for node in bound}
    try:
        return evaluate(roots, given | numbers)
    except NoReference:
        pytest.skip("a routine runs only on a device")


def lowered(row, symbolic=False, only_checks=False):
    """What `row.run()` gives, by way of the IR. With `only_checks`, the number of its checks."""
    operation, scope, given, inputs = operation_of(row), Scope(), {}, []
    assert obstacle(operation, has_float64=True) is None
    for kind, x in zip(input_kinds(operation), tf.nest.flatten(row.inputs), strict=True):
        array = bits_of(x.initial if isinstance(x, Var) else x)
        if kind == "Static":
            inputs.append(literal(array, array.dtype))
            continue
        own = getattr(x, "initial", x)
        shape = [scope.symbol(size) if symbolic and size else size for size in own.shape]
        value = parameter("x", *as_held(shape, own.dtype))
        if kind != "Shaped":
            given[value.node] = array
        inputs.append(Variable(value, np.iscomplexobj(x.initial)) if kind == "Variable" else value)

    def raise_failure():
        if failure := stated.failure:
            site, details = computed([failure.site, failure.details], given)
            if site:
                raise stated.sites[site - 1].explain(details, SimpleNamespace(size=hint))

    def counts(sizes):
        raise_failure()
        return computed([sizes], given)[0]

    outputs, counter = [], 0
    for _ in range(row.calls):
        seeds = [row.attributes.get(name, 0) % 2**64 for name in ("seed2", "seed")]
        generator = Generator(literal([counter, *seeds], UINT64))
        with checks.collecting() as stated, answering(by_evaluating(counts)):
            outputs += lower(operation, inputs, generator if draws_random(operation) else None)
        raise_failure()
        counter += generator.skipped
        if only_checks:
            return len(stated.sites)
    return computed(outputs + [x.value for x in inputs if isinstance(x, Variable)], given)


def check_lowered(row, expected, symbolic):
    pairs = itertools.zip_longest(lowered(row, symbolic), expected)
    row.check([_as_type(x, y.dtype) if np.iscomplexobj(y) else x for x, y in pairs], expected)


def _as_type(held, dtype):
    return held.view(dtype) if dtype == np.complex64 else held.copy().view(dtype)[..., 0]
