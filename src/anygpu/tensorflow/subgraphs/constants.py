"""A cluster's constants. A retraced function differs from the last trace in little but these, so
they are planned for as arguments are: fixed at first, and symbolic once they have changed."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from tensorflow.core.framework import tensor_pb2

from anygpu.ir import build
from anygpu.ir.compose import full
from anygpu.ir.dtypes import FLOAT32, FLOAT64, INTEGERS, Array
from anygpu.ir.library.complex import bits_of
from anygpu.ir.symbolic.sizes import Size
from anygpu.ir.value import Value
from anygpu.tensorflow.api import internals
from anygpu.tensorflow.api.nodes import Operation
from anygpu.tensorflow.lowerings.arrays.shapes import const

SIZE_ATTRIBUTES = {"EnsureShape": "shape", "TensorListStack": "num_elements"}
_SHAPE_ELEMENTS = 8  # an integer tensor this small is taken for a shape, whatever its values


@dataclass(frozen=True)
class Constant:
    array: Array  # of one element, if all are equal
    shape: tuple[int, ...]
    signature: tuple[object, ...]  # what a program is always specialised on
    integers: tuple[int, ...]

    def __post_init__(self) -> None:
        self.array.flags.writeable = False  # traces share it

    def value(self, sizes: Iterator[Size]) -> Value:
        """`sizes` yields what stands for each of the integers."""
        own, dtype = [next(sizes) for _ in self.integers], self.array.dtype
        if self.signature[0] == "listed":
            return Value(build.literal(np.array(own, object).reshape(self.shape), dtype))
        if self.signature[0] == "fixed":
            return const(value=self.array, dtype=dtype)
        shape, number = own[: len(self.shape)], own[-1] if len(own) > len(self.shape) else 0
        if isinstance(number, int):
            return full(shape, self.array, dtype)
        if dtype in INTEGERS:
            return full(shape, number, dtype)
        magnitude = full([], number, np.dtype(f"u{dtype.itemsize}")).bitcast(dtype)
        return (-magnitude if np.signbit(self.array) else magnitude).broadcast(shape)


def sizes_in(operation: Operation) -> Constant | None:
    """The sizes that an attribute states, which are lifted like a constant."""
    name = SIZE_ATTRIBUTES.get(operation.op)
    if name is None or (sizes := operation.attributes[name]) is None:
        return None
    array = np.array(sizes, np.int64)
    return Constant(array, array.shape, ("listed", array.shape), tuple(array.ravel().tolist()))


@functools.lru_cache(4096)
def constant_of(encoded: bytes) -> Constant:
    array = bits_of(internals.tensor_to_array(tensor_pb2.TensorProto.FromString(encoded)))
    dtype, shape = array.dtype, array.shape
    bits = array.reshape(-1).view(f"u{dtype.itemsize}")
    is_uniform = bool(array.size and (bits == bits[0]).all())
    is_count = dtype in INTEGERS and all(
        abs(int(x)) < 2**31 for x in array.flat[: 1 if is_uniform else None]
    )
    if is_count and (array.size <= _SHAPE_ELEMENTS or not is_uniform):
        return Constant(array, shape, ("listed", dtype, shape), tuple(array.ravel().tolist()))
    if not is_uniform:
        return Constant(array, shape, ("fixed", dtype, shape, array.tobytes()), ())
    element = np.array(array.flat[0], dtype)
    if is_count:
        return Constant(element, shape, ("filled", dtype, len(shape)), (*shape, int(element)))
    if dtype in (FLOAT32, FLOAT64):  # a positive number's bits serve as a size
        magnitude = int(np.abs(element).view(bits.dtype))
        return Constant(
            element,
            shape,
            ("filled", dtype, len(shape), bool(np.signbit(element))),
            (*shape, magnitude),
        )
    return Constant(element, shape, ("filled", dtype, len(shape), element.tobytes()), shape)
