"""Waves: neighbouring work-items of a group that read each other's registers.

Where the device has no shuffle that passed its probe, or has narrower waves, the values go through
local memory instead. So every work-item of the group must reach each shuffle.
"""

from __future__ import annotations

from anygpu.kernels.language.builder import Builder
from anygpu.kernels.language.types import INT, UINT, ULONG
from anygpu.kernels.language.values import Call, Operand, Value, number, typed, vector


class Wave:
    """`lanes` is a power of two that divides the group's size. A kernel has one size of wave."""

    def __init__(self, kernel: Builder, lanes: int) -> None:
        kernel.use_waves(lanes)
        self._kernel, self.lanes = kernel, lanes
        self.lane = kernel.let(kernel.slot() & (lanes - 1), "wave_lane")

    def shuffle(self, value: Value, source: Operand) -> Value:
        """The value that the lane `source` has now."""
        kernel, type_ = self._kernel, value.type
        if type_.width > 1:
            whole = kernel.let(value)
            return vector([self.shuffle(whole.lane(k), source) for k in range(type_.width)])
        if type_.itemsize < 4:
            return self.shuffle(value.cast(INT), source).cast(type_)
        if type_.itemsize == 8:
            bits = kernel.let(value.reinterpret(ULONG) if type_.is_float else value.cast(ULONG))
            low, high = (self.shuffle(x.cast(UINT), source).cast(ULONG) for x in (bits, bits >> 32))
            joined = low | (high << 32)
            return joined.reinterpret(type_) if type_.is_float else joined.cast(type_)
        operands = (value.reinterpret(UINT), typed(source, INT, "a lane"), number(self.lanes, INT))
        return kernel.let(Call(UINT, "SHUFFLE", operands, [_SHUFFLE]).reinterpret(type_))


# The standard extension leaves the size of a subgroup to the compiler, kernel by kernel.
_SHUFFLE = """
__attribute__((always_inline))
uint shuffle_in_wave(uint word, uint lane, uint lanes, __local uint *exchange) {
  const uint slot = get_local_id(0), source = (slot & ~(lanes - 1)) | lane;
#if defined(HAS_SHUFFLE_PTX)
  if (lanes <= WIDEST_WAVE) {
    __asm__ volatile("shfl.sync.idx.b32 %0, %0, %1, 31, 0xffffffff;" : "+r"(word) : "r"(source));
    return word;
  }
#elif defined(HAS_SHUFFLE_AMD)
  if (lanes <= WIDEST_WAVE) return __builtin_amdgcn_ds_bpermute(source << 2, word);
#elif defined(HAS_SHUFFLE_INTEL)
  if (lanes <= WIDEST_WAVE) return intel_sub_group_shuffle(word, lane);
#elif defined(HAS_SHUFFLE_CL2) || defined(HAS_SHUFFLE_CL3)
  const uint size = get_max_sub_group_size();
  if (lanes <= size) return sub_group_shuffle(word, source & (size - 1));
#endif
  exchange[slot] = word;
  barrier(CLK_LOCAL_MEM_FENCE);
  word = exchange[source];
  barrier(CLK_LOCAL_MEM_FENCE);
  return word;
}
#define SHUFFLE(word, lane, lanes) shuffle_in_wave(word, lane, lanes, exchange)"""
