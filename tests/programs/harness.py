"""Running a program's text on TensorFlow's default device."""

from __future__ import annotations

import numpy as np
import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

from programs.outcomes import Call

_ROWS = tf.TensorSpec([None, 3])
_SIGNATURE = [_ROWS, _ROWS, _ROWS, tf.TensorSpec([3])]
_SIGNATURE += [tf.TensorSpec([None], tf.int32), tf.TensorSpec([], tf.int32)]


def loop(condition, body, state):
    """Any matrix may change its number of rows."""
    state = [tf.constant(x) if isinstance(x, int) else x for x in state]
    shapes = [
        tf.TensorShape(
            None if isinstance(x, tf.TensorArray) else [None, 3] if x.shape.rank == 2 else x.shape
        )
        for x in state
    ]
    return tf.nest.flatten(tf.while_loop(condition, body, state, shapes))


def branch(condition, then, otherwise):
    return tf.nest.flatten(tf.cond(condition, then, otherwise))


def new_items(h):
    items = tf.TensorArray(tf.float32, 2, True, clear_after_read=False, element_shape=[3])
    return items.write(0, h)


def _adding_through(twin):
    def add_through_another_handle(variable, amount):
        """TensorFlow cannot tell that two handles are one variable, so the order is stated."""
        with tf.control_dependencies([variable.assign_add([0.0] * 3, read_value=False)]):
            update = twin.assign_add(amount, read_value=False)
        with tf.control_dependencies([update]):
            variable.assign_add([0.0] * 3, read_value=False)

    return add_through_another_handle


def _numbers(seed, *shape):
    return np.random.default_rng([seed, *shape]).integers(0, 4, shape).astype(np.float32)


def _inputs(number, rows, ragged, is_aliased):
    shapes = [(rows, 3), (rows, 3), (ragged, 3), (3,), (rows,), ()]
    arrays = [_numbers(6 * number + k, *shape) for k, shape in enumerate(shapes)]
    a, b, r, h = (tf.identity(x) for x in arrays[:4])
    return [a, a if is_aliased else b, r, h, *(tf.constant(x, tf.int32) for x in arrays[4:])]


class Run:
    def __init__(self, text):
        names = {"tf": tf, "loop": loop, "branch": branch, "new_items": new_items}
        exec(text, names)
        first = tf.identity(_numbers(0, 3))  # the variables start out sharing this buffer
        v = tf.Variable(first)
        self._variables = {
            "v": v,
            "u": v if names["ALIASED"] else tf.Variable(first),
            "table": tf.Variable(_numbers(0, 4, 3)),
            "count": tf.Variable(np.int64(1)),
        }
        twin = BaseResourceVariable(shape=v.shape, dtype=v.dtype, handle=tf.identity(v.handle))
        names.update(self._variables, add_through_another_handle=_adding_through(twin))
        self._names, self._kept = names, [first]
        self._first_values = self._read_variables()
        self._function = self._with_gradients
        if names["MODE"] != "eager":
            signature = _SIGNATURE if names["MODE"] == "any size" else None
            self._function = tf.function(self._function, signature, autograph=False)

    def _with_gradients(self, a, b, r, h, ids, k):
        sources = {"a": a, "r": r, "h": h, **{x: self._variables[x] for x in ("v", "table")}}
        if not self._names["GRADIENTS"]:
            return _numbered(self._names["program"](a, b, r, h, ids, k))
        with tf.GradientTape() as tape:
            tape.watch([a, r, h])
            results = self._names["program"](a, b, r, h, ids, k)
            squares = [x * x for x in results if x.dtype.is_floating]
        found = tape.gradient(squares, sources) if squares else {}
        dense = {
            f"gradient by {x}": tf.convert_to_tensor(g) for x, g in found.items() if g is not None
        }
        return {**_numbered(results), **dense}

    def _read_variables(self):
        return {name: np.array(x.numpy()) for name, x in self._variables.items()}

    def calls(self):
        """A failed call lists the variables that it changed. Then they start afresh."""
        for number, sizes in enumerate(self._names["SIZES"]):
            inputs, before = _inputs(number, *sizes, self._names["ALIASED"]), self._read_variables()
            try:
                results = self._function(*inputs)
                values = {name: np.array(x) for name, x in results.items()}
                call = Call({**values, **self._read_variables()})
                self._kept += [x for x in (*inputs, *results.values()) if x.dtype.is_floating]
            except Exception as error:
                after = self._read_variables()
                changed = [x for x in after if not np.array_equal(after[x], before[x])]
                message = " ".join(str(error).split())[-400:]
                call = Call({}, type(error).__name__, message, changed)
                for name, variable in self._variables.items():
                    variable.assign(self._first_values[name])
            yield call

    def earlier_tensors(self):
        """An update in place must spare whatever shares the buffer. The op reads that afresh."""
        return Call(
            {f"earlier tensor or gradient {k}": np.array(-x) for k, x in enumerate(self._kept)}
        )


def _numbered(results):
    return {f"result {k}": x for k, x in enumerate(results)}
