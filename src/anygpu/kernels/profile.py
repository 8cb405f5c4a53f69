"""Device profiles: all that a schedule may know about the device."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

from anygpu.ir.dtypes import FLOAT16, FLOAT32, HALVES, DType

SMALLEST_GROUP = 16  # that the GPU schedules can be written for
Choice: TypeAlias = tuple[int, ...]  # of a schedule; see `choices.with_choice`
# NVIDIA's since Turing and since Ampere, AMD's two, and Intel's for 8 and for 16 lanes.
MatrixUnit: TypeAlias = Literal["mma75", "mma80", "wmma11", "wmma12", "dpas8", "dpas16"]


@dataclass(frozen=True)
class Profile:
    name: str
    is_gpu: bool
    compute_units: int  # what runs a work-group: AMD's CU, NVIDIA's SM, Intel's subslice, a core
    simd_width: int  # floats in a CPU's vector, or work-items in a GPU's wave
    registers: int  # a CPU's vector registers, or the floats that a work-item can keep in registers
    local_bytes: int  # a GPU work-group's local memory, or what a CPU core's cache keeps for us
    group_size: int = 256  # work-items in the work-groups of GPU schedules; a power of two
    fp64: bool = True
    subgroups: bool = False  # whether the work-items of a wave can shuffle
    matrix: MatrixUnit | None = None
    dot2: bool = False  # whether one instruction adds two products of float16 to a float32
    tf32: bool = False  # whether products may round float32 operands to 10 bits of fraction
    balance: int = 12  # float32 multiply-adds in the time that memory takes for a byte
    is_plain: bool = False  # no tiles and no fused loops
    choices: Mapping[str, Choice] = field(default_factory=dict, compare=False, repr=False)

    @property
    def wave(self) -> int:
        """The work-items that can shuffle with each other."""
        return min(self.simd_width, self.group_size) if self.subgroups else 1

    def has_matrix_unit(self, dtype: DType) -> bool:
        """Whether products of operands that are stored in this type run on matrix units."""
        if self.matrix == "mma75":
            return dtype == FLOAT16
        if dtype == FLOAT32:
            return self.tf32 and self.matrix == "mma80"
        return self.matrix is not None and dtype in HALVES


_GCN = Profile("gfx803", True, 36, 64, 128, 32 << 10, subgroups=True)
_RDNA = replace(_GCN, simd_width=32, local_bytes=64 << 10)
_INTEL = Profile("gen9", True, 3, 16, 64, 64 << 10, subgroups=True, balance=6)
_NVIDIA = Profile("sm61", True, 5, 32, 128, 48 << 10, subgroups=True, balance=9)

# Each has the size of one card of its architecture. A real card's own figures replace those.
PROFILES = {
    profile.name: profile
    for profile in (
        _GCN,  # RX 580
        replace(_GCN, name="gfx900", compute_units=64),  # Vega 64
        replace(_RDNA, name="gfx1010", compute_units=36, balance=9),  # RX 5700
        replace(_RDNA, name="gfx1030", compute_units=72, balance=20, dot2=True),  # RX 6800 XT
        # RX 7900 XTX
        replace(_RDNA, name="gfx1100", compute_units=96, balance=16, matrix="wmma11"),
        replace(_RDNA, name="gfx1201", compute_units=64, balance=19, matrix="wmma12"),  # RX 9070 XT
        _INTEL,  # HD 620
        replace(_INTEL, name="gen12", compute_units=6, balance=15, fp64=False),  # Iris Xe
        # Arc A770
        replace(_INTEL, name="dg2", compute_units=32, balance=15, fp64=False, matrix="dpas8"),
        _NVIDIA,  # GTX 1050
        replace(_NVIDIA, name="sm75", compute_units=30, matrix="mma75"),  # RTX 2060
        replace(_NVIDIA, name="sm86", compute_units=28, balance=18, matrix="mma80"),  # RTX 3060
        replace(_NVIDIA, name="sm120", compute_units=48, balance=23, matrix="mma80"),  # RTX 5070
        Profile("minimal", True, 4, 1, 64, 16 << 10, group_size=64, fp64=False),
    )
}


def plainer(profile: Profile) -> list[Profile]:
    """What to try, in this order, when a driver refuses a kernel."""
    group = min(profile.group_size, 64) if profile.is_gpu else 64
    small = Profile("small groups", True, profile.compute_units, 1, 32, 16 << 10, group)
    small = replace(small, fp64=profile.fp64)
    plain = replace(small, name="no tiles", group_size=min(group, SMALLEST_GROUP), is_plain=True)
    return [small, plain]


def cpu_profile(cores: int, simd_width: int, fp64: bool = True) -> Profile:
    """AVX-512 brings 32 registers and a large second-level cache; older CPUs have neither."""
    width = min(max(simd_width, 4), 16)
    registers, cache = (32, 512 << 10) if width == 16 else (16, 256 << 10)
    return Profile("cpu", False, cores, width, registers, cache, group_size=1, fp64=fp64)
