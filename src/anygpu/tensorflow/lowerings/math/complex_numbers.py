"""Ops on complex64. Their lowerings take and give the numbers' bits; see `ir.library.complex`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from anygpu.ir.compose import exp, full, log, sqrt, where
from anygpu.ir.dtypes import BOOL, COMPLEX64, FLOAT32, UINT64, DType
from anygpu.ir.library.complex import Complex, bits_of, chosen, unpacked
from anygpu.ir.value import Value, apply
from anygpu.tensorflow.lowerings.arguments import require_one_shape
from anygpu.tensorflow.lowerings.arrays import (  # noqa: F401
    gathers,
    rearranging,
    scatters,
    shapes,
    slices,
    variables,
)
from anygpu.tensorflow.lowerings.math import elementwise, products, reductions, scans  # noqa: F401  (reused by name)
from anygpu.tensorflow.lowerings.registry import (
    COMPLEX_LOWERINGS,
    LOWERINGS,
    Shaped,
    Static,
    Variable,
    lowers,
    lowers_complex,
    require,
)

# These move elements or write zeros, whatever the bits mean.
_MOVING = """AssignVariableOp BroadcastTo Concat ConcatV2 Const DeepCopy EnsureShape ExpandDims Fill
    Gather GatherNd GatherV2 Identity IdentityN MirrorPad OneHot Pack Pad PadV2 PreventGradient Rank
    ReadVariableOp Reshape ResourceGather ReverseV2 Select SelectV2 Shape ShapeN Size Slice Snapshot
    Split SplitV Squeeze StopGradient StridedSlice StridedSliceGrad Tile Transpose Unpack ZerosLike
    Bitcast"""

# These act on each part alone. The numbers tell which of their inputs are complex.
_LINEAR = {
    "Neg Sum Mean Cumsum AddN UnsortedSegmentSum": (0,),
    "Add AddV2 Sub": (0, 1),
    "ScatterNd": (1,),
}


def _lower_moving(op: str) -> None:
    real = LOWERINGS[op]

    def held(attribute: Any) -> Any:
        if isinstance(attribute, np.ndarray):
            return bits_of(attribute)
        return UINT64 if attribute is COMPLEX64 else attribute

    def on_bits(*inputs: Any, **attributes: Any) -> Any:
        return real.function(*inputs, **{name: held(x) for name, x in attributes.items()})

    COMPLEX_LOWERINGS[op] = replace(real, function=on_bits)


def _lower_linear(op: str, positions: tuple[int, ...]) -> None:
    real = LOWERINGS[op]

    def part(x: Any, name: str) -> Any:
        return [part(y, name) for y in x] if isinstance(x, list) else getattr(unpacked(x), name)

    def by_parts(*inputs: Any, **attributes: Any) -> Value:
        def of(name: str) -> Any:
            given = (part(x, name) if k in positions else x for k, x in enumerate(inputs))
            return real.function(*given, **attributes)

        return Complex(of("real"), of("imag")).packed()

    COMPLEX_LOWERINGS[op] = replace(real, function=by_parts)


def _lower_product(op: str, *adjoints: str) -> None:
    """`adjoints` names the attributes that conjugate the first and the second operand."""
    real = LOWERINGS[op]

    def product(a: Value, b: Value, **attributes: Any) -> Value:
        flags = [attributes[name] for name in adjoints] or [False, False]
        left, right = (unpacked(x).conjugate(flag) for x, flag in zip((a, b), flags, strict=True))
        return left.times(right, functools.partial(real.function, **attributes)).packed()

    COMPLEX_LOWERINGS[op] = replace(real, function=product)


def _polar(length: Value, angle: Value) -> Complex:
    sine = where(angle.equal(0), angle, length * apply("sin", angle))  # the length may be infinite
    return Complex(length * apply("cos", angle), sine)


def _root(z: Complex) -> Complex:
    larger = sqrt(0.5 * abs(z) + 0.5 * abs(z.real))
    smaller = where(larger.equal(0), 0, 0.5 * abs(z.imag) / larger)
    is_right, is_below = z.real >= 0, z.angle() < 0
    imag = where(is_right, smaller, larger)
    return Complex(where(is_right, larger, smaller), where(is_below, -imag, imag))


def _reciprocal(z: Complex) -> Complex:
    return Complex.of_real(full([], 1, FLOAT32)) / z


def _are_equal(a: Complex, b: Complex) -> Value:
    return a.real.equal(b.real) & a.imag.equal(b.imag)


def _negated(z: Complex) -> Complex:
    return z.each(Value.__neg__)


_ONLY_COMPLEX: dict[str, Callable[..., Complex | Value]] = {
    "Real": lambda z: z.real,
    "Imag": lambda z: z.imag,
    "ComplexAbs": lambda z: abs(z),
    "Angle": lambda z: z.angle(),
    "Conj": lambda z: z.conjugate(),
}

_FORMULAS: dict[str, Callable[..., Complex | Value]] = {
    **_ONLY_COMPLEX,
    "Exp": lambda z: _polar(exp(z.real), z.imag),
    "Log": lambda z: Complex(log(abs(z)), z.angle()),
    "Sqrt": _root,
    "Square": lambda z: z * z,
    "Sign": lambda z: chosen(z.is_zero(), z, z.each(lambda x: x / abs(z))),
    "Reciprocal Inv": _reciprocal,
    "Mul": lambda a, b: a * b,
    "Div RealDiv": lambda a, b: a / b,
    "DivNoNan": lambda a, b: (a / b).zero_where(b.is_zero()),
    "MulNoNan": lambda a, b: (a * b).zero_where(b.is_zero()),
}

_GRADIENTS: dict[str, Callable[..., Complex]] = {
    "ReciprocalGrad InvGrad": lambda y, dy: _negated(dy * (y * y).conjugate()),
    "SqrtGrad": lambda y, dy: dy.each(lambda x: 0.5 * x) / y.conjugate(),
}


def _bits(result: Complex | Value) -> Value:
    return result.packed() if isinstance(result, Complex) else result


def _lower_formula(ops: str, formula: Callable[..., Complex | Value]) -> None:
    def unary(z: Value) -> Value:
        return _bits(formula(unpacked(z)))

    def binary(a: Value, b: Value) -> Value:
        return _bits(formula(unpacked(a), unpacked(b)))

    function = unary if len(inspect.signature(formula).parameters) == 1 else binary
    lowers_complex(*ops.split())(function)
    if ops in _ONLY_COMPLEX:
        lowers(ops)(function)


def _lower_gradient(ops: str, formula: Callable[..., Complex]) -> None:
    @lowers_complex(*ops.split())
    def gradient(y: Value, dy: Value) -> Value:
        require_one_shape(y, dy)
        upstream = unpacked(dy)
        return formula(unpacked(y), upstream).zero_where(upstream.is_zero()).packed()


@lowers("Complex")
@lowers_complex("Complex")
def from_parts(real: Value, imag: Value) -> Value:
    return Complex(real, imag).packed()


@lowers_complex("Equal", when=lambda attributes: attributes["incompatible_shape_error"])
def equal(a: Value, b: Value) -> Value:
    return _are_equal(unpacked(a), unpacked(b))


@lowers_complex("NotEqual", when=lambda attributes: attributes["incompatible_shape_error"])
def not_equal(a: Value, b: Value) -> Value:
    return ~equal(a, b)


@lowers_complex("OnesLike")
def ones_like(z: Shaped) -> Value:
    return Complex.of_real(full(z.shape, 1, FLOAT32)).packed()


@lowers_complex("Cast", when=lambda attributes: not attributes["Truncate"])
def cast(x: Value, *, SrcT: DType, DstT: DType) -> Value:
    if SrcT != COMPLEX64:
        return Complex.of_real(x.cast(FLOAT32)).packed()
    if DstT == COMPLEX64:
        return x
    return unpacked(x).real.not_equal(0) if DstT == BOOL else unpacked(x).real.cast(DstT)


@lowers("ConjugateTranspose")
def transpose_real(x: Value, order: Static) -> Value:
    return rearranging.transpose(x, order)


@lowers_complex("ConjugateTranspose")
def conjugate_transpose(z: Value, order: Static) -> Value:
    return unpacked(rearranging.transpose(z, order)).conjugate().packed()


@lowers_complex("Einsum")
def einsum(inputs: list[Value], *, equation: str) -> Value:
    require(len(inputs) <= 2, "Einsum takes one or two inputs")

    def real(*operands: Value) -> Value:
        return products.einsum(list(operands), equation=equation)

    first, *others = map(unpacked, inputs)
    return (first.times(others[0], real) if others else first.each(real)).packed()


def _lower_update(op: str, arithmetic: str) -> None:
    @lowers_complex(op)
    def update(variable: Variable, value: Value) -> None:
        require_one_shape(variable.value, value)
        variable.assign(COMPLEX_LOWERINGS[arithmetic].function(variable.value, value))


for _op in _MOVING.split():
    _lower_moving(_op)
for _ops, _positions in _LINEAR.items():
    for _op in _ops.split():
        _lower_linear(_op, _positions)
_lower_product("MatMul")
for _op in ("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"):
    _lower_product(_op, "adj_x", "adj_y")
for _ops, _formula in _FORMULAS.items():
    _lower_formula(_ops, _formula)
for _ops, _gradient in _GRADIENTS.items():
    _lower_gradient(_ops, _gradient)
_lower_update("AssignAddVariableOp", "AddV2")
_lower_update("AssignSubVariableOp", "Sub")
