"""The elementary functions of complex numbers, with C's branch cuts.

The inverse functions follow Kahan, "Branch Cuts for Complex Elementary Functions" (1987).
"""

from __future__ import annotations

from collections.abc import Callable

from anygpu.ir import compose
from anygpu.ir.compose import where
from anygpu.ir.library.complex import Complex, chosen
from anygpu.ir.value import Value, apply

Function = Callable[[Complex], Complex]
_FLAT = 20  # beyond this, tanh's real part is 1 to the last bit


def _times(size: Value, factor: Value) -> Value:
    """The size may have overflowed, which must not spoil a part that is 0."""
    return where(factor.equal(0), factor, size * factor)


def _turned(z: Complex) -> Complex:
    """Times i."""
    return Complex(-z.imag, z.real)


def _across(function: Function) -> Function:
    """`function(iz) / i`, which leads from a circular function to its hyperbolic one, and back."""
    return lambda z: -_turned(function(_turned(z)))


def exp(z: Complex) -> Complex:
    size = compose.exp(z.real)
    return Complex(size * apply("cos", z.imag), _times(size, apply("sin", z.imag)))


def expm1(z: Complex) -> Complex:
    half = apply("sin", 0.5 * z.imag)
    return Complex(apply("expm1", z.real) * apply("cos", z.imag) - 2 * half * half, exp(z).imag)


def log(z: Complex) -> Complex:
    return Complex(compose.log(abs(z)), z.angle())


def log1p(z: Complex) -> Complex:
    small, plain = 0.5 * apply("log1p", z.real * (2 + z.real) + z.imag * z.imag), log(z + 1)
    return Complex(where(z.squared_length() < 0.25, small, plain.real), plain.imag)


def sqrt(z: Complex) -> Complex:
    larger = compose.sqrt(0.5 * abs(z) + 0.5 * abs(z.real))
    smaller = where(larger.equal(0), 0, 0.5 * abs(z.imag) / larger)
    is_right, is_below = z.real >= 0, z.angle() < 0
    imag = where(is_right, smaller, larger)
    return Complex(where(is_right, larger, smaller), where(is_below, -imag, imag))


def power(base: Complex, exponent: Complex) -> Complex:
    vanishes = base.is_zero() & (exponent.real > 0)
    return exp(exponent * log(base)).zero_where(vanishes)


def sigmoid(z: Complex) -> Complex:
    is_left = z.real < 0
    small = exp(chosen(is_left, z, -z))
    return small.one_where(~is_left) / (small + 1)


def sinh(z: Complex) -> Complex:
    real = apply("sinh", z.real) * apply("cos", z.imag)
    return Complex(real, _times(apply("cosh", z.real), apply("sin", z.imag)))


def cosh(z: Complex) -> Complex:
    real = apply("cosh", z.real) * apply("cos", z.imag)
    return Complex(real, _times(apply("sinh", z.real), apply("sin", z.imag)))


def tanh(z: Complex) -> Complex:
    rise, cosine = apply("sinh", z.real), apply("cos", z.imag)
    divisor, wave = rise * rise + cosine * cosine, apply("sin", z.imag) * cosine
    near = Complex(rise * apply("cosh", z.real) / divisor, wave / divisor)
    far = Complex(apply("tanh", z.real), 4 * wave * compose.exp(-2 * abs(z.real)))
    return chosen(abs(z.real) > _FLAT, far, near)


def cos(z: Complex) -> Complex:
    return cosh(_turned(z))


def asin(z: Complex) -> Complex:
    below, above = sqrt(1 - z), sqrt(z + 1)
    real = apply("atan2", z.real, (below * above).real)
    return Complex(real, apply("asinh", (below.conjugate() * above).imag))


def acos(z: Complex) -> Complex:
    below, above = sqrt(1 - z), sqrt(z + 1)
    real = 2 * apply("atan2", below.real, above.real)
    return Complex(real, apply("asinh", (above.conjugate() * below).imag))


def acosh(z: Complex) -> Complex:
    below, above = sqrt(z - 1), sqrt(z + 1)
    real = apply("asinh", (below.conjugate() * above).real)
    return Complex(real, 2 * apply("atan2", below.imag, above.real))


def atanh(z: Complex) -> Complex:
    return (log1p(z) - log1p(-z)) * 0.5


sin, tan, asinh, atan = map(_across, (sinh, tanh, asin, atanh))
