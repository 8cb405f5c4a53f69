"""The IR's element-wise functions and casts, for scalars and for vectors."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu.ir.dtypes import BOOL, FLOAT32, FLOATS, HALVES, INTEGERS, DType
from anygpu.ir.functions import SAMPLERS
from anygpu.kernels.language import routines
from anygpu.kernels.language.library import HELPERS
from anygpu.kernels.language.printer import suffix
from anygpu.kernels.language.types import FLOAT, INT, UINT, Type, memory_type, register_type
from anygpu.kernels.language.values import (
    Call,
    Number,
    Value,
    all_lanes,
    any_of,
    binary,
    call,
    not_,
    number,
    require,
    select,
    vector,
)

_VECTOR_FORMS = {  # each with the helpers that it calls
    "exp": ["exp_parts"],
    "tanh": ["exp_parts"],
    "erf": ["exp_parts", "vector_exp", "erfc_of_positive"],
    "erfc": ["exp_parts", "vector_exp", "erfc_of_positive"],
    "log": [],
}
TUNED_FOR_VECTORS = frozenset({*_VECTOR_FORMS, "sin", "cos", "tan"})  # each of one float
_ARITHMETIC = {"add": "+", "subtract": "-", "multiply": "*"}
_COMPARISONS = {"less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!="}
_BITWISE = {"and": "&", "or": "|", "xor": "^"}


def constant(given: float, dtype: DType) -> Value:
    return Number(register_type(dtype), given)


def splat(scalar: Value, dtype: DType, width: int) -> Value:
    return (-scalar if width > 1 and dtype == BOOL else scalar).splat(width)


def from_memory(raw: Value, dtype: DType) -> Value:
    if dtype in HALVES:
        return _helper(f"{dtype.name}_from_bits", [raw], FLOAT).convert(register_type(dtype))
    return raw.convert(INT).differs(0) if dtype == BOOL else raw


def to_memory(x: Value, dtype: DType) -> Value:
    if dtype in HALVES:
        return _helper(f"{dtype.name}_to_bits", [x.convert(FLOAT)], memory_type(dtype))
    return (x & 1).convert(memory_type(dtype)) if dtype == BOOL else x


def as_stored(x: Value, dtype: DType) -> Value:
    """What loading it would give, after a store."""
    return from_memory(to_memory(x, dtype), dtype)


def bitcast(x: Value, source: DType, target: DType) -> Value:
    return from_memory(to_memory(x, source).reinterpret(memory_type(target)), target)


def cast(x: Value, source: DType, target: DType) -> Value:
    if target == BOOL:
        return x.differs(0).convert(INT)
    if source == BOOL:
        x = x & 1
    elif source in FLOATS and target in INTEGERS and target.itemsize < 4:
        x = x.convert(INT)  # wraps around, as the CPU's casts do
    x = x.convert(register_type(target))
    return as_stored(x, target) if target in HALVES else x


def apply(name: str, operands: Sequence[Value], dtype: DType) -> Value:
    """`dtype` is the type of the last operand."""
    a, b = operands[0], operands[-1]
    width = a.type.width
    require(b.type == register_type(dtype, width), name, *operands)
    if name == "select":
        return select(a.convert(b.type.mask), operands[1], b)
    if name in _COMPARISONS:
        return binary(_COMPARISONS[name], a, b).convert(INT)
    if dtype == BOOL:
        name = {"minimum": "and", "maximum": "or"}.get(name, name)
    if name in _BITWISE:
        return binary(_BITWISE[name], a, b)
    if name == "not":
        return not_(a) if dtype == BOOL else ~a
    if name == "truncated_normal":
        return _by_lane(name, operands, FLOAT, _definitions(["philox", name], 1))
    if name == "philox":
        return _helper(name, operands, UINT)
    if name in routines.NAMES:
        needed = _definitions(["philox"] if name in SAMPLERS else [], 1)
        needed += routines.sources(name, b.type.scalar)
        return _by_lane(f"{name}_{b.type.scalar}", operands, b.type.wide(1), needed)
    if name in _VECTOR_FORMS and width > 1 and dtype == FLOAT32:
        return _helper(f"vector_{name}", operands, FLOAT, _VECTOR_FORMS[name])
    if b.type.is_float:
        return _float_function(name, operands)
    return _integer_function(name, a, b, is_signed=dtype.kind == "i")


def _definitions(helpers: Sequence[str], width: int) -> list[str]:
    return [HELPERS[name].replace("$", suffix(width)) for name in helpers]


def _helper(name: str, operands: Sequence[Value], result: Type, needs: Sequence[str] = ()) -> Value:
    width = operands[0].type.width
    definitions = _definitions([*needs, name], width)
    return Call(result.wide(width), name + suffix(width), operands, definitions)


def _by_lane(
    function: str, operands: Sequence[Value], result: Type, definitions: Sequence[str] = ()
) -> Value:
    lanes = ([x.lane(k) for x in operands] for k in range(operands[0].type.width))
    return vector([Call(result, function, scalars, definitions) for scalars in lanes])


def _float_function(name: str, operands: Sequence[Value]) -> Value:
    a, b = operands[0], operands[-1]
    if name in _ARITHMETIC or name == "divide":
        return binary(_ARITHMETIC.get(name, "/"), a, b)
    if name in ("minimum", "maximum"):  # fmin and fmax would drop a NaN
        return select(any_of(a < b if name == "minimum" else a > b, a.differs(a)), a, b)
    if name == "negate":
        return -a
    # In PoCL's vector forms of these four, one huge or infinite lane spoils the other lanes.
    if name == "remainder":
        return _by_lane("fmod", operands, a.type.wide(1))
    if name in ("sin", "cos", "tan") and a.type.width > 1:
        is_small = all_lanes(call("fabs", a) < 2**20)
        return select(is_small, call(name, a), _by_lane(name, operands, a.type.wide(1)))
    return call("fabs" if name == "abs" else name, *operands)


def _integer_function(name: str, a: Value, b: Value, is_signed: bool) -> Value:
    type_ = a.type
    if name == "negate":
        name, a = "subtract", number(0, type_)
    if name in _ARITHMETIC:
        if is_signed and type_.itemsize >= 4:  # signed overflow is undefined in C
            a, b = a.reinterpret(type_.unsigned), b.reinterpret(type_.unsigned)
        return binary(_ARITHMETIC[name], a, b).reinterpret(type_)
    if name in ("divide", "remainder"):
        # x86 traps on a divisor of 0, and on the lowest number divided by -1.
        divisor = select(any_of(b.equals(0), b.equals(-1)) if is_signed else b.equals(0), 1, b)
        if name == "remainder":
            return a % divisor
        if not is_signed:
            return a // divisor
        return select(b.equals(-1), _integer_function("negate", a, a, is_signed), a // divisor)
    if name.startswith("shift"):
        count = b & (8 * type_.itemsize - 1)
        return a << count if name == "shift_left" else a >> count
    if name in ("minimum", "maximum"):
        if type_.itemsize < 4:  # llvmpipe's compiler crashes on the comparison of bytes below
            return call(name[:3], a, b)
        return select(a < b if name == "minimum" else a > b, a, b)
    if name == "abs":
        return Call(type_.unsigned, name, (a,)).reinterpret(type_)
    return call(name, a)
