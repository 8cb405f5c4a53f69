"""OpenCL C for the vendors' matrix instructions, each with an emulation.

A build has the real one only after its probe has passed. The emulation passes the same registers
through local memory, and finds each element where the vendor's manual puts it. A word is 32 bits
of neighbours along k, and every instruction sums over 8 words.
"""

from __future__ import annotations

from typing import NamedTuple

from anygpu.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from anygpu.kernels.profile import MatrixUnit


class _Layout(NamedTuple):
    """`A(lane, register)` and `B(lane, register)` read the wave's operands."""

    left: str  # word w of row i
    right: str  # word w of column j
    row: str  # i, for this lane's total r
    column: str  # j


# From the PTX manual's fragments of mma.m16n8k16, AMD's matrix instruction calculator for waves
# of 32, and the extension cl_intel_subgroup_matrix_multiply_accumulate.
_MMA = _Layout(
    "A(i % 8 * 4 + w % 4, w / 4 * 2 + i / 8)",
    "B(j * 4 + w % 4, w / 4)",
    "lane / 4 + r / 2 * 8",
    "lane % 4 * 2 + r % 2",
)
_LAYOUTS: dict[MatrixUnit, _Layout] = {
    "mma75": _MMA,
    "mma80": _MMA,
    # Both halves of the wave must hold both operands.
    "wmma11": _Layout("A(lane / 16 * 16 + i, w)", "B(lane, w)", "2 * r + lane / 16", "lane % 16"),
    "wmma12": _Layout(
        "A(w / 2 % 2 * 16 + i, w / 4 * 2 + w % 2)",
        "B(w / 2 % 2 * 16 + j, w / 4 * 2 + w % 2)",
        "lane / 16 * 8 + r",
        "lane % 16",
    ),
    "dpas8": _Layout("A(w, i)", "B(j, w)", "r", "lane"),
    "dpas16": _Layout("A(2 * w, i) | A(2 * w + 1, i) << 16", "B(j, w)", "r", "lane"),
}
_NAMES = {FLOAT16: "f16", BFLOAT16: "bf16", FLOAT32: "tf32"}
_FACTORS = {  # of a word, in the order of k
    FLOAT16: "vload_half2(0, (const __private half *)&{0})",
    BFLOAT16: "as_float2((uint2)({0} << 16, {0} & 0xffff0000u))",
    FLOAT32: "as_float2((uint2)({0} & 0xffffe000u, 0u))",
}
_WITH_HALVES = "#pragma OPENCL EXTENSION cl_khr_fp16 : enable\n"

DOT2 = f"""
#ifdef HAS_DOT2
{_WITH_HALVES}#endif
static inline float dot2(uint a, uint b, float c) {{
#ifdef HAS_DOT2
  return __builtin_amdgcn_fdot2(as_half2(a), as_half2(b), c, false);
#else
  const float2 x = {_FACTORS[FLOAT16].format("a")}, y = {_FACTORS[FLOAT16].format("b")};
  return c + x.s0 * y.s0 + x.s1 * y.s1;
#endif
}}"""


def _ptx(shape: str, kind: str, left: str, right: str) -> str:
    """`left` and `right` list the registers of the operands."""
    inputs = [f'"r"(a.s{k})' for k in left] + [f'"r"(b.s{k})' for k in right]
    numbers = [f"%{4 + k}" for k in range(len(inputs))]
    a, b = ", ".join(numbers[: len(left)]), ", ".join(numbers[len(left) :])
    return (
        f'  __asm__ volatile("mma.sync.aligned.{shape}.row.col.f32.{kind}.{kind}.f32 "\n'
        f'      "{{%0, %1, %2, %3}}, {{{a}}}, {{{b}}}, {{%0, %1, %2, %3}};"\n'
        f'      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3) : {", ".join(inputs)});\n'
    )


def _real(unit: MatrixUnit, dtype: DType) -> tuple[str, str]:
    """What comes before the function, and its body."""
    kind = _NAMES[dtype]
    if unit in ("mma75", "mma80"):
        steps = _ptx("m16n8k8" if dtype == FLOAT32 else "m16n8k16", kind, "0123", "01")
        if unit == "mma75":  # Turing's instruction is half as deep
            steps = _ptx("m16n8k8", kind, "01", "0") + _ptx("m16n8k8", kind, "23", "1")
        totals = "  float c0 = c.s0, c1 = c.s1, c2 = c.s2, c3 = c.s3;\n"
        return "", f"{totals}{steps}  return (float4)(c0, c1, c2, c3);"
    if unit in ("wmma11", "wmma12"):
        function = f"__builtin_amdgcn_wmma_f32_16x16x16_{kind}_w32{'_gfx12' * (unit == 'wmma12')}"
        as_ = f"as_{'half' if dtype == FLOAT16 else 'short'}{16 if unit == 'wmma11' else 8}"
        return _WITH_HALVES, f"  return {function}({as_}(a), {as_}(b), c);"
    function = f"intel_sub_group_{kind}_{kind}_matrix_mad_k16"
    left = "int8" if unit == "dpas8" else "short8"
    prototype = f"float8 __attribute__((overloadable)) {function}({left}, int8, float8);\n"
    return prototype, f"  return {function}(as_{left}(a), as_int8(b), c);"


def definition(
    name: str, unit: MatrixUnit, dtype: DType, lanes: int, widths: tuple[int, int, int]
) -> str:
    """`widths` are those of a lane's left operand, right operand and totals."""
    (left, right, totals), layout = widths, _LAYOUTS[unit]
    scalar, each = "ushort" if unit == "dpas16" else "uint", left + right
    head = f"float{totals} {name}({scalar}{left} a, uint{right} b, float{totals} c, "
    head += "__local uint *registers)"
    before, body = _real(unit, dtype)
    return f"""
#ifdef HAS_{"TF32" if dtype == FLOAT32 else unit.upper()}
{before}__attribute__((always_inline)) static inline {head} {{
{body}
}}
#else
#define A(lane, number) wave[(lane) * {each} + (number)]
#define B(lane, number) wave[(lane) * {each} + {left} + (number)]
__attribute__((noinline)) {head} {{
  const int lane = get_local_id(0) % {lanes};
  __local uint *wave = registers + (get_local_id(0) - lane) * {each};
  vstore{left}(convert_uint{left}(a), 0, &A(lane, 0));
  vstore{right}(b, 0, &B(lane, 0));
  barrier(CLK_LOCAL_MEM_FENCE);
  float totals[{totals}];
  vstore{totals}(c, 0, totals);
  for (int r = 0; r < {totals}; r++) {{
    const int i = {layout.row}, j = {layout.column};
    for (int w = 0; w < 8; w++) {{
      const uint p = {layout.left}, q = {layout.right};
      const float2 x = {_FACTORS[dtype].format("p")}, y = {_FACTORS[dtype].format("q")};
      totals[r] = totals[r] + x.s0 * y.s0 + x.s1 * y.s1;
    }}
  }}
  barrier(CLK_LOCAL_MEM_FENCE);
  return vload{totals}(0, totals);
}}
#undef A
#undef B
#endif"""
