"""Complex numbers, as pairs of float32 values.

In memory and in a graph, a complex64 tensor is the uint64 tensor of its bits. So views, joins and
gathers need no code of their own, and no kernel family knows of complex numbers.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from anygpu.ir.compose import full, maximum, sqrt, where
from anygpu.ir.dtypes import COMPLEX64, FLOAT32, UINT32, UINT64, Array
from anygpu.ir.value import Value, apply, broadcast_shapes


def bits_of(array: Array) -> Array:
    """An array of any type, as a graph holds it."""
    return array.view(UINT64) if array.dtype == COMPLEX64 else array


def unpacked(bits: Value) -> Complex:
    real, imag = (x.cast(UINT32).bitcast(FLOAT32) for x in (bits, bits >> 32))
    return Complex(real, imag)


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value

    @staticmethod
    def of_real(x: Value) -> Complex:
        return Complex(x, full(x.shape, 0, x.dtype))

    def packed(self) -> Value:
        shape = broadcast_shapes(self.real.shape, self.imag.shape)
        low, high = (x.broadcast(shape).bitcast(UINT32) for x in (self.real, self.imag))
        return low.cast(UINT64) | (high.cast(UINT64) << 32)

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

    def __mul__(self, other: Complex) -> Complex:
        return self.times(other, Value.__mul__)

    def __truediv__(self, other: Complex) -> Complex:
        scale, unit = other._scaled()
        divisor = unit.real * other.real + unit.imag * other.imag
        # By 0, each part is divided as a real number.
        turned = (self * unit.conjugate()).each(lambda x: x / divisor)
        return chosen(scale.equal(0), self.each(lambda x: x / scale), turned)

    def __abs__(self) -> Value:
        scale, unit = self._scaled()
        is_infinite = abs(self.real).equal(float("inf")) | abs(self.imag).equal(float("inf"))
        length = scale * sqrt(unit.real * unit.real + unit.imag * unit.imag)
        return where(is_infinite, float("inf"), where(scale.equal(0), 0, length))

    def _scaled(self) -> tuple[Value, Complex]:
        """The larger part's size, and the number divided by it, whose squares cannot overflow."""
        scale = maximum(abs(self.real), abs(self.imag))
        return scale, self.each(lambda x: x / scale)

    def angle(self) -> Value:
        return apply("atan2", self.imag, self.real)

    def is_zero(self) -> Value:
        return self.real.equal(0) & self.imag.equal(0)

    def zero_where(self, condition: Value) -> Complex:
        return self.each(lambda x: where(condition, 0, x))


def chosen(condition: Value, then: Complex, otherwise: Complex) -> Complex:
    return Complex(
        where(condition, then.real, otherwise.real), where(condition, then.imag, otherwise.imag)
    )
