"""Element-wise arithmetic, comparisons and casts of complex numbers."""

from __future__ import annotations

import operator
from collections.abc import Callable

from anygpu.ir.dtypes import BOOL, DType
from anygpu.ir.library import complex_functions as functions
from anygpu.ir.library.complex import PART_TYPES, Complex, chosen
from anygpu.ir.value import Value
from anygpu.tensorflow.lowerings.arguments import require_one_shape
from anygpu.tensorflow.lowerings.math import elementwise
from anygpu.tensorflow.lowerings.registry import lowers, lowers_complex

Unary = Callable[[Complex], Complex | Value]
Binary = Callable[[Complex, Complex], Complex]

_ONLY_COMPLEX: dict[str, Unary] = {
    "Real": lambda z: z.real,
    "Imag": lambda z: z.imag,
    "ComplexAbs": Complex.__abs__,
    "Angle": Complex.angle,
    "Conj": Complex.conjugate,
}

_SAME_NAME = """Exp Expm1 Log Log1p Sqrt Sigmoid
    Sin Cos Tan Sinh Cosh Tanh Asin Acos Atan Asinh Acosh Atanh"""

_UNARY: dict[str, Unary] = {
    **_ONLY_COMPLEX,
    **{op: getattr(functions, op.lower()) for op in _SAME_NAME.split()},
    "Rsqrt": lambda z: 1 / functions.sqrt(z),
    "Square": lambda z: z * z,
    "Sign": lambda z: chosen(z.is_zero(), z, z.each(lambda x: x / abs(z))),
    "Reciprocal Inv": lambda z: 1 / z,
}

_BINARY: dict[str, Binary] = {
    "Mul": operator.mul,
    "Div RealDiv": operator.truediv,
    "Pow": functions.power,
    "SquaredDifference": lambda a, b: Complex.of_real((a - b).squared_length()),
    "DivNoNan": lambda a, b: (a / b).zero_where(b.is_zero()),
    "MulNoNan": lambda a, b: (a * b).zero_where(b.is_zero()),
    "Xdivy": lambda a, b: (a / b).zero_where(a.is_zero()),
    "Xlogy": lambda a, b: (a * functions.log(b)).zero_where(a.is_zero()),
    "Xlog1py": lambda a, b: (a * functions.log1p(b)).zero_where(a.is_zero()),
}

_GRADIENTS: dict[str, Binary] = {
    "ReciprocalGrad InvGrad": lambda y, dy: (-dy * (y * y).conjugate()).zero_where(dy.is_zero()),
    "SqrtGrad": lambda y, dy: (dy * 0.5 / y.conjugate()).zero_where(dy.is_zero()),
    "RsqrtGrad": lambda y, dy: (dy * -0.5 * (y * y * y).conjugate()).zero_where(dy.is_zero()),
    "TanhGrad": lambda y, dy: dy * (1 - y * y),
    "SigmoidGrad": lambda y, dy: dy * y * (1 - y),
}


def _lower_unary(ops: str, formula: Unary) -> None:
    @lowers_complex(*ops.split())
    def unary(z: Complex) -> Complex | Value:
        return formula(z)

    if ops in _ONLY_COMPLEX:
        lowers(ops)(unary)


def _lower_binary(ops: str, formula: Binary) -> None:
    @lowers_complex(*ops.split())
    def binary(a: Complex, b: Complex) -> Complex:
        if ops in _GRADIENTS:
            require_one_shape(a.real, b.real)
        return formula(a, b)


for _ops, _unary in _UNARY.items():
    _lower_unary(_ops, _unary)
for _ops, _binary in (_BINARY | _GRADIENTS).items():
    _lower_binary(_ops, _binary)


@lowers("Complex")
@lowers_complex("Complex")
def from_parts(real: Value, imag: Value) -> Complex:
    return Complex(real, imag)


@lowers_complex("Equal")
def equal(a: Complex, b: Complex, *, incompatible_shape_error: bool) -> Value:
    real, imag = (
        elementwise.equal(x, y, incompatible_shape_error=incompatible_shape_error)
        for x, y in ((a.real, b.real), (a.imag, b.imag))
    )
    return real & imag


@lowers_complex("NotEqual")
def not_equal(a: Complex, b: Complex, *, incompatible_shape_error: bool) -> Value:
    return ~equal(a, b, incompatible_shape_error=incompatible_shape_error)


@lowers_complex("Cast", when=lambda attributes: not attributes["Truncate"])
def cast(x: Value | Complex, *, DstT: DType) -> Value | Complex:
    if DstT not in PART_TYPES:
        assert isinstance(x, Complex)
        return x.real.not_equal(0) if DstT == BOOL else x.real.cast(DstT)
    z = x if isinstance(x, Complex) else Complex.of_real(x.widened())
    return z.each(lambda part: part.cast(PART_TYPES[DstT]))
