"""Fixed OpenCL C that kernels rely on: the start of every program, and helper functions."""

from __future__ import annotations

from collections.abc import Collection

from anygpu.ir.library import philox

PRELUDE = """\
#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#define GLUE(a, b) a##b
#define JOIN(a, b) GLUE(a, b)
#define uindex JOIN(u, index)
#define indices(width) JOIN(index, width)
#define to_index(width, x) JOIN(convert_, indices(width))(x)
#if defined(HAS_SHUFFLE_CL2) || defined(HAS_SHUFFLE_CL3)
#pragma OPENCL EXTENSION cl_khr_subgroups : enable
#endif
#ifdef HAS_SHUFFLE_INTEL
#define IN_WAVES_OF(n) __attribute__((intel_reqd_sub_group_size(n < WIDEST_WAVE ? n : WIDEST_WAVE)))
#else
#define IN_WAVES_OF(n)
#endif
#if defined(HAS_SHUFFLE_PTX) || defined(HAS_SHUFFLE_AMD) || defined(HAS_SHUFFLE_INTEL)
#define EXCHANGE_WORDS(lanes, group) (lanes <= WIDEST_WAVE ? 1 : group)
#else
#define EXCHANGE_WORDS(lanes, group) group
#endif
#ifdef MESA
// Mesa 22.3 wrongly compares a widened int with a constant. Adding a 0 that it cannot see stops it.
#define convert_long(x) (convert_long(x) + (long)(get_work_dim() - 1))
#define convert_long2(x) (convert_long2(x) + (long)(get_work_dim() - 1))
#define convert_long4(x) (convert_long4(x) + (long)(get_work_dim() - 1))
#define convert_long8(x) (convert_long8(x) + (long)(get_work_dim() - 1))
#endif
#ifdef INTEL_CPU
// Past a barrier, its compiler takes a negated float to be the same in all work-items of a group.
#define NEGATED_AMID_BARRIERS(x) ((x) * (1 - 2 * (int)get_work_dim()))
#else
#define NEGATED_AMID_BARRIERS -
#endif
#ifdef POCL_DEVICE_ADDRESS_BITS
// In a shared launch, PoCL 3.1 miscompiles a branch with barriers unless all paths meet at one.
// A work-group that has run its section goes on with a number that no later section has.
#define LEAVE barrier(CLK_LOCAL_MEM_FENCE)
#define REJOIN barrier(CLK_LOCAL_MEM_FENCE)
#else
#define LEAVE return
#define REJOIN
#endif
#ifdef __clang__
#define ROLLED _Pragma("clang loop vectorize(disable) unroll(disable)")
#define PREFETCH(address) __builtin_prefetch(address)
#define PREFETCH_FAR(number) __builtin_prefetch((__global char *)(number), 0, 2)
#define STREAM(value, address) __builtin_nontemporal_store(value, address)
#else
#define ROLLED
#define PREFETCH(address)
#define PREFETCH_FAR(number)
#define STREAM(value, address) (*(address) = (value))
#endif
"""


def options(instructions: Collection[str], widest_wave: int) -> list[str]:
    """For a build that may use these special instructions. Any other is emulated."""
    language = ["-cl-std=CL1.2"]
    for version in "23":  # compilers hide the standard subgroups from OpenCL C 1.2
        if f"shuffle_cl{version}" in instructions:
            language = [f"-cl-std=CL{version}.0", "-cl-uniform-work-group-size"]
    macros = [f"-DHAS_{name.upper()}" for name in instructions]
    return [*language, *macros, f"-DWIDEST_WAVE={widest_wave}"]


def _horner(x: str, coefficients: str) -> str:
    first, *rest = coefficients.split()
    steps = (f"  series = fma(series, {x}, (float$){number}f);" for number in rest)
    return "\n".join([f"  float$ series = {first}f;", *steps])


def floor_division(name: str) -> str:
    """For positions that may be negative, since C rounds towards zero. Written in place, these
    would repeat their operands."""
    return f"""
{name} floor_remainder_{name}({name} a, {name} b) {{ return (a % b + b) % b; }}
{name} floor_quotient_{name}({name} a, {name} b) {{
  return (a - floor_remainder_{name}(a, b)) / b;
}}"""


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
