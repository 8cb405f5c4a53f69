"""The IR's types and element-wise functions in OpenCL C, for scalars and for vectors.

A bool is an `int`: 0 or 1 as a scalar, 0 or -1 in a vector, as OpenCL's comparisons give them.
A 16-bit float is a `float` in registers and a `ushort` in memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from anygpu.ir import dtypes, philox
from anygpu.ir.dtypes import BOOL, DType
from anygpu.ir.functions import SAMPLERS
from anygpu.kernels.language import routines

_INTEGER_NAMES = {1: "char", 2: "short", 4: "int", 8: "long"}


def _horner(x: str, coefficients: str) -> str:
    first, *rest = coefficients.split()
    steps = (f"  series = fma(series, {x}, (float$){number}f);" for number in rest)
    return "\n".join([f"  float$ series = {first}f;", *steps])


# In a helper, `$` stands for the vector width, and is empty for scalars.
HELPERS = {
    "float16_from_bits": """
float$ float16_from_bits$(ushort$ bits) {
  return vload_half$(0, (const __private half *)&bits);
}""",
    "float16_to_bits": """
ushort$ float16_to_bits$(float$ x) {
  ushort$ bits;
  vstore_half$_rte(x, 0, (__private half *)&bits);
  return bits;
}""",
    "bfloat16_from_bits": """
float$ bfloat16_from_bits$(ushort$ bits) {
  return as_float$(convert_uint$(bits) << 16);
}""",
    "bfloat16_to_bits": """
ushort$ bfloat16_to_bits$(float$ x) {
  const uint$ bits = as_uint$(x), nearest_even = bits + 0x7fffu + ((bits >> 16) & 1u);
  return convert_ushort$((x != x ? bits | 0x400000u : nearest_even) >> 16);
}""",
    # A CPU runtime's own vector functions are calls, which in a kernel with many live values cost
    # more than the arithmetic. This gives exp(x) as (1 + result) * 2^n, from a Taylor series.
    "exp_parts": """
__attribute__((always_inline)) float$ exp_parts$(float$ x, int$ *n) {
  const float$ shifted = fma(x, (float$)M_LOG2E_F, (float$)0x1.8p23f), whole = shifted - 0x1.8p23f;
  const float$ r = fma(whole, (float$)-0x1.7f7d1cp-20f, fma(whole, (float$)-0x1.62e4p-1f, x));
  float$ series = fma(r, (float$)(1.0f / 5040), (float$)(1.0f / 720));
  series = fma(fma(series, r, (float$)(1.0f / 120)), r, (float$)(1.0f / 24));
  series = fma(fma(series, r, (float$)(1.0f / 6)), r, (float$)0.5f);
  *n = as_int$(as_uint$(shifted) - 0x4b400000u);
  return fma(series, r * r, r);
}""",
    "vector_exp": """
__attribute__((always_inline)) float$ vector_exp$(float$ x) {
  int$ n;
  const float$ low = x < -104.0f ? -104.0f : x, rest = exp_parts$(low > 89.0f ? 89.0f : low, &n);
  return (1.0f + rest) * as_float$(((n >> 1) + 127) << 23) * as_float$((n - (n >> 1) + 127) << 23);
}""",
    "vector_tanh": """
__attribute__((always_inline)) float$ vector_tanh$(float$ x) {
  int$ n;
  const float$ twice = 2.0f * fabs(x), rest = exp_parts$(twice > 20.0f ? 20.0f : twice, &n);
  const float$ scale = as_float$((n + 127) << 23), less_one = fma(rest, scale, scale - 1.0f);
  return copysign(less_one / (less_one + 2.0f), x);
}""",
    # The polynomials below are minimax fits. This one is erfc(x) exp(x^2) / t for t = 2 / (2 + x).
    "erfc_of_positive": """
__attribute__((always_inline)) float$ erfc_of_positive$(float$ any) {
  const float$ x = any > 10.2f ? 10.2f : any, square = x * x;
  const float$ half_t = 1.0f / (2.0f + x), u = x * half_t;
"""
    + _horner(
        "u",
        "-0.011684506 -0.014911086 0.11829455 -0.08964332 -0.052762598 -0.110245064 0.21342254 "
        "0.4863497 -1.2567543 1.0",
    )
    + """
  return series * half_t * fma(fma(x, x, -square), (float$)-2.0f, (float$)2.0f) *
         vector_exp$(-square);
}""",
    "vector_erfc": """
__attribute__((always_inline)) float$ vector_erfc$(float$ x) {
  const float$ tail = erfc_of_positive$(fabs(x));
  return x < 0.0f ? 2.0f - tail : tail;
}""",
    "vector_erf": """
__attribute__((always_inline)) float$ vector_erf$(float$ x) {
  const float$ square = x * x, tail = erfc_of_positive$(fabs(x));
"""
    + _horner(
        "square",
        "7.853858e-05 -0.00080101925 0.0051883277 -0.026853811 0.112835854 -0.37612626 0.12837917",
    )
    + """
  return square < 1.0f ? fma(series, x, x) : copysign(1.0f - tail, x);
}""",
    # x is (1 + r) * 2^n with r within 1/3. A denormal counts as 0.
    "vector_log": """
__attribute__((always_inline)) float$ vector_log$(float$ x) {
  const uint$ scale = (as_uint$(x) - 0x3f2aaaabu) & 0xff800000u;
  const float$ r = as_float$(as_uint$(x) - scale) - 1.0f, n = convert_float$(as_int$(scale) >> 23);
"""
    + _horner(
        "r",
        "-0.1331005 0.14004873 -0.12078632 0.14001131 -0.16689456 0.2001075 -0.2499951 0.3333321 "
        "-0.5",
    )
    + """
  const float$ finite = fma(n, (float$)M_LN2_F, fma(series, r * r, r));
  const float$ other = fabs(x) < FLT_MIN ? -INFINITY : (x < 0.0f ? NAN : x);
  return x >= FLT_MIN && x < INFINITY ? finite : other;
}""",
    "philox": f"""
uint$ philox$(ulong$ key, ulong$ low, ulong$ high, ulong$ which) {{
  uint$ k0 = convert_uint$(key), k1 = convert_uint$(key >> 32);
  uint$ c0 = convert_uint$(low), c1 = convert_uint$(low >> 32);
  uint$ c2 = convert_uint$(high), c3 = convert_uint$(high >> 32);
  for (int round = 0; round < 10; round++) {{
    const ulong$ p = convert_ulong$(c0) * {philox.MULTIPLIERS[0]:#x}ul;
    const ulong$ q = convert_ulong$(c2) * {philox.MULTIPLIERS[1]:#x}ul;
    c0 = convert_uint$(q >> 32) ^ c1 ^ k0;
    c1 = convert_uint$(q);
    c2 = convert_uint$(p >> 32) ^ c3 ^ k1;
    c3 = convert_uint$(p);
    k0 += {philox.KEY_STEPS[0]:#x}u;
    k1 += {philox.KEY_STEPS[1]:#x}u;
  }}
  const uint$ word = convert_uint$(which);
  return word < 2u ? (word == 0u ? c0 : c1) : (word == 2u ? c2 : c3);
}}""",
    "truncated_normal": """
float truncated_normal(ulong key, ulong low, ulong high, ulong which) {
  for (;; low++, high += low == 0) {
    for (ulong word = 0; word < 4; word += 2) {
      const float u = (philox(key, low, high, word) & 0x7fffffu) * 0x1p-23f;
      const float v = (philox(key, low, high, word + 1) & 0x7fffffu) * 0x1p-23f;
      const float radius = sqrt(-2.0f * log(fmax(u, 1e-7f))), angle = 2.0f * M_PI_F * v;
      const float first = sin(angle) * radius, second = cos(angle) * radius;
      if (fabs(first) < 2.0f && which-- == 0) return first;
      if (fabs(second) < 2.0f && which-- == 0) return second;
    }
  }
}""",
}

_VECTOR_FORMS = {  # each with the helpers that it calls
    "exp": ["exp_parts"],
    "tanh": ["exp_parts"],
    "erf": ["exp_parts", "vector_exp", "erfc_of_positive"],
    "erfc": ["exp_parts", "vector_exp", "erfc_of_positive"],
    "log": [],
}
_ARITHMETIC = {"add": "+", "subtract": "-", "multiply": "*"}
_COMPARISONS = {"less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!="}
_BITWISE = {"and": "&", "or": "|", "xor": "^"}


def suffix(width: int) -> str:
    return "" if width == 1 else str(width)


def register_type(dtype: DType, width: int = 1) -> str:
    if dtype in dtypes.FLOATS:
        name = "double" if dtype == dtypes.FLOAT64 else "float"
    else:
        name = (
            "int" if dtype == BOOL else "u" * (dtype.kind == "u") + _INTEGER_NAMES[dtype.itemsize]
        )
    return name + suffix(width)


def memory_type(dtype: DType) -> str:
    return (
        "uchar" if dtype == BOOL else "ushort" if dtype in dtypes.HALVES else register_type(dtype)
    )


def constant(number: Any, dtype: DType) -> str:
    name = register_type(dtype)
    if dtype in dtypes.FLOATS:
        real = float(number)
        if math.isfinite(real):
            return repr(real) if name == "double" else f"{dtypes.FLOAT32.type(real)!s}f"
        return f"({name})({'NAN' if math.isnan(real) else '-INFINITY' if real < 0 else 'INFINITY'})"
    whole = int(number)
    if name == "int" and whole > -(2**31):
        return str(whole)
    return f"({name}){whole}" if abs(whole) < 2**31 else f"({name}){whole % 2**64:#x}ul"


class Spelling:
    """Writes expressions of one vector width, and notes the helpers that they call."""

    def __init__(self, width: int, helpers: dict[str, None]) -> None:
        self.width, self.suffix, self.helpers = width, suffix(width), helpers

    def _call(self, helper: str, *operands: str) -> str:
        self.helpers[HELPERS[helper].replace("$", self.suffix)] = None
        return f"{helper}{self.suffix}({', '.join(operands)})"

    def type(self, dtype: DType) -> str:
        return register_type(dtype, self.width)

    def splat(self, scalar: str, dtype: DType) -> str:
        if self.width == 1:
            return scalar
        return f"({self.type(dtype)})({'-' * (dtype == BOOL)}{scalar})"

    def from_memory(self, raw: str, dtype: DType) -> str:
        if dtype in dtypes.HALVES:
            return self._call(f"{dtype.name}_from_bits", raw)
        return f"convert_int{self.suffix}({raw}) != 0" if dtype == BOOL else raw

    def to_memory(self, x: str, dtype: DType) -> str:
        if dtype in dtypes.HALVES:
            return self._call(f"{dtype.name}_to_bits", x)
        return f"convert_uchar{self.suffix}({x} & 1)" if dtype == BOOL else x

    def bitcast(self, x: str, source: DType, target: DType) -> str:
        bits = f"as_{memory_type(target)}{self.suffix}({self.to_memory(x, source)})"
        return self.from_memory(bits, target)

    def cast(self, x: str, source: DType, target: DType) -> str:
        if target == BOOL:
            return f"convert_int{self.suffix}({x} != ({self.type(source)})(0))"
        if source == BOOL:
            x = f"{x} & 1"
        elif source in dtypes.FLOATS and target in dtypes.INTEGERS and target.itemsize < 4:
            x = f"convert_int{self.suffix}({x})"  # wraps around, as the CPU's casts do
        if register_type(source) != register_type(target):
            x = f"convert_{self.type(target)}({x})"
        return self.from_memory(self.to_memory(x, target), target) if target in dtypes.HALVES else x

    def apply(self, name: str, operands: Sequence[str], dtype: DType) -> str:
        """`dtype` is the type of the last operand."""
        a, b = operands[0], operands[-1]
        if name == "select":
            if self.width > 1:
                bytes_ = 4 if dtype == BOOL else dtypes.computed_in(dtype).itemsize
                a = a if bytes_ == 4 else f"convert_{_INTEGER_NAMES[bytes_]}{self.suffix}({a})"
            return f"{a} ? {operands[1]} : {b}"
        if name in _COMPARISONS:
            test = f"{a} {_COMPARISONS[name]} {b}"
            return test if self.width == 1 else f"convert_int{self.suffix}({test})"
        if dtype == BOOL:
            name = {"minimum": "and", "maximum": "or"}.get(name, name)
        if name in _BITWISE:
            return f"{a} {_BITWISE[name]} {b}"
        if name == "not":
            return f"{'!' if dtype == BOOL else '~'}{a}"
        if name == "truncated_normal":
            return self._truncated_normal(operands)
        if name == "philox":
            return self._call(name, *operands)
        if name in routines.NAMES:
            return self._routine(name, operands, dtype)
        if name in _VECTOR_FORMS and self.width > 1 and dtype == dtypes.FLOAT32:
            for helper in _VECTOR_FORMS[name]:
                self.helpers[HELPERS[helper].replace("$", self.suffix)] = None
            return self._call(f"vector_{name}", a)
        if dtype in dtypes.FLOATS:
            return self._lanes_kept_apart(name, operands, dtype) or _float_function(name, operands)
        return self._integer_function(name, a, b, dtype)

    def _lanes_kept_apart(self, name: str, operands: Sequence[str], dtype: DType) -> str | None:
        """In PoCL's vector forms of these, one huge or infinite lane spoils the other lanes."""
        if self.width == 1 or name not in ("remainder", "sin", "cos", "tan"):
            return None
        if name == "remainder":
            return self._by_lane("fmod", operands, dtype)
        (x,) = operands
        small = f"all(fabs({x}) < {constant(2**20, dtype)})"
        return f"{small} ? {name}({x}) : {self._by_lane(name, operands, dtype)}"

    def _truncated_normal(self, operands: Sequence[str]) -> str:
        self.helpers[HELPERS["philox"].replace("$", "")] = None
        self.helpers[HELPERS["truncated_normal"]] = None
        return self._by_lane("truncated_normal", operands, dtypes.FLOAT32)

    def _routine(self, name: str, operands: Sequence[str], dtype: DType) -> str:
        if name in SAMPLERS:
            self.helpers[HELPERS["philox"].replace("$", "")] = None
        self.helpers.update(dict.fromkeys(routines.sources(name, register_type(dtype))))
        return self._by_lane(f"{name}_{register_type(dtype)}", operands, dtype)

    def _by_lane(self, function: str, operands: Sequence[str], result: DType) -> str:
        lanes = [""] if self.width == 1 else [f".s{lane:x}" for lane in range(self.width)]
        calls = (f"{function}({', '.join(f'({x}){s}' for x in operands)})" for s in lanes)
        return f"({self.type(result)})({', '.join(calls)})"

    def _integer_function(self, name: str, a: str, b: str, dtype: DType) -> str:
        own, signed = self.type(dtype), dtype.kind == "i"
        zero, one = f"({own})(0)", f"({own})(1)"
        if name == "negate":
            name, a = "subtract", zero
        if name in _ARITHMETIC:
            if signed and dtype.itemsize >= 4:  # signed overflow is undefined in C
                return f"as_{own}(as_u{own}({a}) {_ARITHMETIC[name]} as_u{own}({b}))"
            return f"{a} {_ARITHMETIC[name]} {b}"
        if name in ("divide", "remainder"):
            # x86 traps on a divisor of 0, and on the lowest number divided by -1.
            minus_one = f"{b} == ({own})(-1)"
            divisor = f"({b} == {zero}{f' || {minus_one}' * signed} ? {one} : {b})"
            if name == "remainder":
                return f"{a} % {divisor}"
            negated = self._integer_function("negate", a, a, dtype)
            return f"{minus_one} ? {negated} : {a} / {divisor}" if signed else f"{a} / {divisor}"
        if name.startswith("shift"):
            count = f"({b} & ({own})({8 * dtype.itemsize - 1}))"
            return f"{a} {'<<' if name == 'shift_left' else '>>'} {count}"
        if name in ("minimum", "maximum"):
            if dtype.itemsize < 4:  # llvmpipe's compiler crashes on the comparison of bytes below
                return f"{name[:3]}(({own})({a}), ({own})({b}))"
            return f"{a} {'<' if name == 'minimum' else '>'} {b} ? {a} : {b}"
        return f"as_{own}({name}({a}))"


def _float_function(name: str, operands: Sequence[str]) -> str:
    a, b = operands[0], operands[-1]
    if name in _ARITHMETIC or name == "divide":
        return f"{a} {_ARITHMETIC.get(name, '/')} {b}"
    if name in ("minimum", "maximum"):  # fmin and fmax would drop a NaN
        return f"{a} {'<' if name == 'minimum' else '>'} {b} || {a} != {a} ? {a} : {b}"
    if name == "negate":
        return f"-({a})"
    return f"{ {'abs': 'fabs', 'remainder': 'fmod'}.get(name, name) }({', '.join(operands)})"
