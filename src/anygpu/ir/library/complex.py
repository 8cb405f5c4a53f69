"""Complex numbers, as pairs of real values.

In memory and in a graph, a complex64 tensor is the uint64 tensor of its bits, and a complex128
tensor is a float64 tensor with a last axis for the two parts. So no kernel family knows of complex
numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from anygpu.ir.compose import concat, full, iota, maximum, narrow, sqrt, where
from anygpu.ir.dtypes import (
    COMPLEX64,
    COMPLEX128,
    FLOAT32,
    FLOAT64,
    UINT32,
    UINT64,
    Array,
    DType,
)
from anygpu.ir.graph import ConcatNode
from anygpu.ir.symbolic.sizes import Shape, Size
from anygpu.ir.value import Value, apply, broadcast_shapes

PART_TYPES = {COMPLEX64: FLOAT32, COMPLEX128: FLOAT64}


def bits_of(array: Array) -> Array:
    """An array of any type, as a graph holds it."""
    if array.dtype == COMPLEX128:
        return np.stack([array.real, array.imag], -1)
    return array.view(UINT64) if array.dtype == COMPLEX64 else array


def as_held(shape: Sequence[Size], dtype: DType) -> tuple[Shape, DType]:
    """The shape and type under which a graph holds a tensor."""
    if dtype == COMPLEX128:
        return (*shape, 2), FLOAT64
    return tuple(shape), UINT64 if dtype == COMPLEX64 else dtype


def unpacked(held: Value) -> Complex:
    if held.dtype == UINT64:
        real, imag = (x.cast(UINT32).bitcast(FLOAT32) for x in (held, held >> 32))
        return Complex(real, imag, held)
    parts = Complex.of_pairs(held)
    return Complex(parts.real, parts.imag, held)


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value
    source: Value | None = None  # what it was unpacked from

    @staticmethod
    def of_real(x: Value) -> Complex:
        return Complex(x, full(x.shape, 0, x.dtype))

    @staticmethod
    def of_pairs(x: Value) -> Complex:
        """From a tensor whose last axis holds the parts."""
        last = x.rank - 1
        if isinstance(x.node, ConcatNode) and x.node.axis == last:
            real, imag = map(Value, x.node.operands)
        else:
            real, imag = (narrow(x, last, k, 1) for k in range(2))
        return Complex(real.reshape(x.shape[:-1]), imag.reshape(x.shape[:-1]))

    @property
    def shape(self) -> Shape:
        return broadcast_shapes(self.real.shape, self.imag.shape)

    def pairs(self) -> Value:
        real, imag = (x.reshape([*x.shape, 1]) for x in (self.real, self.imag))
        return where(iota([2], 0).equal(0), real, imag)

    def packed(self) -> Value:
        if self.source is not None:
            return self.source
        parts = [x.broadcast(self.shape) for x in (self.real, self.imag)]
        if self.real.dtype == FLOAT64:  # the next op takes a join apart without a copy
            return concat([x.reshape([*x.shape, 1]) for x in parts], -1)
        low, high = (x.bitcast(UINT32).cast(UINT64) for x in parts)
        return low | (high << 32)

    def each(self, function: Callable[[Value], Value]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def conjugate(self, flag: bool = True) -> Complex:
        return Complex(self.real, -self.imag) if flag else self

    def times(self, other: Complex, product: Callable[[Value, Value], Value]) -> Complex:
        """`product` is any function that is linear in both of its operands."""
        return Complex(
            product(self.real, other.real) - product(self.imag, other.imag),
            product(self.real, other.imag) + product(self.imag, other.real),
        )

    def __neg__(self) -> Complex:
        return self.each(Value.__neg__)

    def __add__(self, other: Complex | float) -> Complex:
        if isinstance(other, Complex):
            return Complex(self.real + other.real, self.imag + other.imag)
        return Complex(self.real + other, self.imag)

    def __sub__(self, other: Complex | float) -> Complex:
        return self + -other

    def __rsub__(self, other: float) -> Complex:
        return -self + other

    def __mul__(self, other: Complex | float) -> Complex:
        if isinstance(other, Complex):
            return self.times(other, Value.__mul__)
        return self.each(lambda x: x * other)

    def __truediv__(self, other: Complex) -> Complex:
        scale, unit = other._scaled()
        divisor = unit.real * other.real + unit.imag * other.imag
        # By 0, each part is divided as a real number.
        turned = (self * unit.conjugate()).each(lambda x: x / divisor)
        return chosen(scale.equal(0), self.each(lambda x: x / scale), turned)

    def __rtruediv__(self, other: float) -> Complex:
        return Complex.of_real(full([], other, self.real.dtype)) / self

    def __abs__(self) -> Value:
        scale, unit = self._scaled()
        is_infinite = abs(self.real).equal(float("inf")) | abs(self.imag).equal(float("inf"))
        length = scale * sqrt(unit.squared_length())
        return where(is_infinite, float("inf"), where(scale.equal(0), 0, length))

    def _scaled(self) -> tuple[Value, Complex]:
        """The larger part's size, and the number divided by it, whose squares cannot overflow."""
        scale = maximum(abs(self.real), abs(self.imag))
        return scale, self.each(lambda x: x / scale)

    def squared_length(self) -> Value:
        return self.real * self.real + self.imag * self.imag

    def angle(self) -> Value:
        return apply("atan2", self.imag, self.real)

    def is_zero(self) -> Value:
        return self.real.equal(0) & self.imag.equal(0)

    def zero_where(self, condition: Value) -> Complex:
        return self.each(lambda x: where(condition, 0, x))

    def one_where(self, condition: Value) -> Complex:
        return Complex(where(condition, 1, self.real), where(condition, 0, self.imag))


def chosen(condition: Value, then: Complex, otherwise: Complex) -> Complex:
    return Complex(
        where(condition, then.real, otherwise.real), where(condition, then.imag, otherwise.imag)
    )
