"""A row of the table: one call of one op, and how to compare its results."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops

# Relative and absolute, for data of magnitude 1. The CPU rounds 16-bit types after every step.
_TOLERANCES = {"float64": 1e-13, "float32": 3e-6, "float16": 2e-3, "bfloat16": 1.6e-2}
_TOLERANCES |= {"complex64": _TOLERANCES["float32"], "complex128": _TOLERANCES["float64"]}
_XLA_OPS = {
    "XlaDynamicSlice": gen_xla_ops.XlaDynamicSlice,
    "XlaDynamicUpdateSlice": gen_xla_ops.XlaDynamicUpdateSlice,
}


@dataclass(frozen=True)
class Var:
    """An input that is a resource variable."""

    initial: np.ndarray


@dataclass(frozen=True)
class Row:
    id: str
    op: str
    inputs: tuple[Any, ...]  # arrays, variables, and tuples of arrays for list inputs
    attributes: Mapping[str, Any]
    exact: bool  # whether floats must be equal too
    # For an op with no CPU kernel: its first outputs. The rest are opaque.
    reference: Callable[[], list[np.ndarray]] | None = None
    # For random numbers that cannot be the CPU's own: only their distribution is compared.
    sampled: bool = False

    @property
    def calls(self) -> int:
        """An op with a seed is called twice, to show how far it advances its generator."""
        return 2 if "seed2" in self.attributes else 1

    def traced_shape(self, x: np.ndarray | Var) -> tuple[int, ...] | None:
        """Unknown, unless the op cannot be traced without it."""
        is_block = self.op in ("BatchToSpaceND", "SpaceToBatchND") and x is self.inputs[1]
        return x.shape if is_block else None

    def call(self, tensor_for: Callable[[np.ndarray | Var], Any]) -> Any:
        function = _XLA_OPS.get(self.op) or getattr(tf.raw_ops, self.op)
        tensors = [
            [*map(tensor_for, x)] if isinstance(x, tuple) else tensor_for(x) for x in self.inputs
        ]
        names = inspect.signature(function).parameters
        return function(**dict(zip(names, tensors, strict=False)), **self.attributes)

    def run(self) -> list[np.ndarray]:
        """Execute eagerly on the current device: the outputs, then the variables' final values."""
        if self.reference and "CPU:" in tf.identity(0.0).device:
            return self.reference()
        variables = []

        def tensor_for(x: np.ndarray | Var) -> Any:
            if not isinstance(x, Var):
                return tf.constant(x)
            variables.append(tf.Variable(x.initial))
            if "CPU:" in variables[-1].device:
                # TensorFlow's StatefulRandomBinomial loses its update if it must copy the buffer.
                variables[-1].assign(tf.raw_ops.DeepCopy(x=x.initial))
            return variables[-1].handle

        if self.op == "Const":  # eager execution cannot take a tensor as an attribute
            return [np.asarray(tf.function(lambda: self.call(tensor_for), autograph=False)())]
        if self.calls > 1:
            tf.random.set_seed(None)  # drops the cached kernels, and their generators with them
        results = tf.nest.flatten([self.call(tensor_for) for _ in range(self.calls)])
        return [np.asarray(x.numpy()) for x in results + variables if x is not None]

    def check(self, actual: list[np.ndarray], expected: list[np.ndarray]) -> None:
        actual = actual[: len(expected)] if self.reference else actual
        described = [[(x.dtype, x.shape) for x in arrays] for arrays in (actual, expected)]
        assert described[0] == described[1], f"got {described[0]}, expected {described[1]}"
        for got, want in zip(actual, expected, strict=True):
            if self.sampled:
                assert_one_distribution(got, want)
            elif want.dtype.name in _TOLERANCES:
                limit = 0 if self.exact else _TOLERANCES[want.dtype.name]
                wide = complex if want.dtype.kind == "c" else float
                np.testing.assert_allclose(got.astype(wide), want.astype(wide), limit, limit)
            else:
                np.testing.assert_array_equal(got, want)


def assert_one_distribution(got: np.ndarray, want: np.ndarray) -> None:
    """Kolmogorov and Smirnov's test along the longest axis. It errs once in 10^13 times."""
    length, axis = max(got.shape), int(np.argmax(got.shape))
    assert length >= 4000
    pairs = (np.sort(np.moveaxis(x, axis, -1).reshape(-1, length)) for x in (got, want))
    for ours, theirs in zip(*pairs, strict=True):
        gap = np.searchsorted(ours, theirs, "right") - np.searchsorted(theirs, theirs, "right")
        assert np.abs(gap).max() < 5.5 * length**0.5


def sampled_row(op: str, *inputs: Any, **attributes: Any) -> Row:
    return replace(row(op, *inputs, **attributes), sampled=True)


def _input(x: Any) -> Any:
    if isinstance(x, tuple):
        return tuple(map(_input, x))
    if isinstance(x, Var):
        return x
    if isinstance(x, np.ndarray | np.generic):
        return np.asarray(x)
    array = np.array(x)
    if array.dtype == bool:
        return array
    return array.astype(np.float32 if array.dtype.kind == "f" and array.size else np.int32)


def row(
    op: str, *inputs: Any, exact: bool = False, reference: Any = None, **attributes: Any
) -> Row:
    """Python numbers and lists become int32 or float32 tensors. A tuple is a list of tensors."""
    return Row(op, op, _input(inputs), attributes, exact, reference)


def exact_row(op: str, *inputs: Any, **attributes: Any) -> Row:
    return row(op, *inputs, exact=True, **attributes)
