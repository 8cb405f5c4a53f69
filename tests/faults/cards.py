"""Real cards for the layer to pose as, after what `clinfo` prints for them.

`posing(card, layer)` gives the environment of a process whose only OpenCL device is that card.
The kernels still run on the OpenCL CPU device. `dataclasses.replace` makes a variant of a card.
"""

from __future__ import annotations

import struct
import subprocess
from dataclasses import dataclass, field, replace
from pathlib import Path

from anygpu.runtime.devices import discovery

MIB = 2**20
_GPU, _PCI_BUS_INFO = 4, 0x410F
_CORE = "cl_khr_icd cl_khr_byte_addressable_store cl_khr_global_int32_base_atomics"


def uint(*values):
    return struct.pack(f"{len(values)}I", *values)


def ulong(*values):
    return struct.pack(f"{len(values)}Q", *values)


def text(value):
    return value.encode() + b"\0"


@dataclass(frozen=True)
class Card:
    platform: str
    platform_version: str
    name: str
    vendor: str
    vendor_id: int
    version: str
    driver: str
    compute_units: int
    megahertz: int
    memory: int
    largest_allocation: int
    local_bytes: int
    largest_group: int
    extensions: str
    language: str = "OpenCL C 1.2 "
    is_unified: bool = False
    taken: int = 0  # bytes of its memory that the desktop and the driver hold
    queries: dict[int, bytes] = field(default_factory=dict)  # the vendor's own
    habits: dict[str, int] = field(default_factory=dict)  # controls of layer.c and pose.c

    def answers(self):
        return {
            0x0901: text(self.platform_version),
            0x0902: text(self.platform),
            0x0903: text(self.vendor),
            0x1000: ulong(_GPU),
            0x1001: uint(self.vendor_id),
            0x1002: uint(self.compute_units),
            0x1004: ulong(self.largest_group),
            0x1005: ulong(*[self.largest_group] * 3),
            0x100A: uint(1),  # the preferred width of float vectors
            0x100C: uint(self.megahertz),
            0x1010: ulong(self.largest_allocation),
            0x101F: ulong(self.memory),
            0x1022: uint(1),  # local memory is of its own kind
            0x1023: ulong(self.local_bytes),
            0x102B: text(self.name),
            0x102C: text(self.vendor),
            0x102D: text(self.driver),
            0x102F: text(self.version),
            0x1030: text(f"{_CORE} {self.extensions}"),
            0x1035: uint(self.is_unified),
            0x103A: uint(1),  # the native width of float vectors
            0x103D: text(self.language),
            **self.queries,
        }


def amd_queries(board, graphics_ip, pci_id, bus, wavefront=64):
    return {
        0x4034: uint(pci_id),
        0x4037: struct.pack("I17x3b", 1, bus, 0, 0),  # the topology
        0x4038: text(board),
        0x4039: ulong(0, 0),  # free memory, which the layer counts
        0x4040: uint(4),  # SIMDs in a compute unit
        0x4041: uint(16),
        0x4043: uint(wavefront),
        0x4047: uint(65536),  # a compute unit's local memory
        0x404A: uint(graphics_ip[0]),
        0x404B: uint(graphics_ip[1]),
    }


def intel_queries(ip, pci_id, slices, subslices, units, threads, features, address):
    """`subslices` counts within a slice, `units` within a subslice, `threads` within a unit."""
    architecture, release, revision = ip
    return {
        0x4108: ulong(8, 16, 32),  # the sizes of subgroups
        0x4250: uint(architecture << 22 | release << 14 | revision),
        0x4251: uint(pci_id),
        0x4252: uint(slices),
        0x4253: uint(subslices),
        0x4254: uint(units),
        0x4255: uint(threads),
        0x4256: ulong(features),
        _PCI_BUS_INFO: uint(0, *address, 0),
    }


def nvidia_queries(capability, bus):
    return {
        0x4000: uint(capability[0]),
        0x4001: uint(capability[1]),
        0x4002: uint(65536),  # registers in a block
        0x4003: uint(32),  # a warp
        0x4005: uint(0),  # whether kernels have a time limit
        0x4006: uint(0),  # whether its memory is the host's
        0x4008: uint(bus),
        0x4009: uint(0),
        0x400A: uint(0),
        _PCI_BUS_INFO: uint(0, bus, 0, 0),
    }


_AMD = "cl_khr_fp64 cl_khr_fp16 cl_khr_subgroups cl_amd_device_attribute_query cl_amd_media_ops"
_INTEL = (
    "cl_khr_fp16 cl_khr_subgroups cl_intel_subgroups cl_intel_required_subgroup_size "
    "cl_intel_device_attribute_query cl_khr_pci_bus_info"
)

RX_580 = Card(  # on Windows
    platform="AMD Accelerated Parallel Processing",
    platform_version="OpenCL 2.1 AMD-APP (3444.0)",
    name="Ellesmere",
    vendor="Advanced Micro Devices, Inc.",
    vendor_id=0x1002,
    version="OpenCL 2.0 AMD-APP (3444.0)",
    language="OpenCL C 2.0 ",
    driver="3444.0",
    compute_units=36,
    megahertz=1340,
    memory=8192 * MIB,
    largest_allocation=4244635648,
    local_bytes=32768,
    largest_group=256,
    extensions=_AMD,
    taken=400 * MIB,
    queries=amd_queries("Radeon RX 580 Series", (8, 0), 0x67DF, bus=1),
    habits={"spills": True, "hides_resets": True},
)
RYZEN_APU = replace(  # a Ryzen 7 5700G under ROCm, which reports only the firmware's share
    RX_580,
    platform_version="OpenCL 2.1 AMD-APP (3614.0)",
    name="gfx90c:xnack-",
    version="OpenCL 2.0 ",
    driver="3614.0 (HSA1.1,LC)",
    compute_units=8,
    megahertz=2000,
    memory=512 * MIB,
    largest_allocation=456340272,
    local_bytes=65536,
    taken=100 * MIB,
    queries=amd_queries("AMD Radeon Graphics", (9, 0), 0x1638, bus=5),
    habits={"spills": True},
)
HD_620 = Card(  # in a laptop with 8 GB
    platform="Intel(R) OpenCL HD Graphics",
    platform_version="OpenCL 3.0 ",
    name="Intel(R) HD Graphics 620",
    vendor="Intel(R) Corporation",
    vendor_id=0x8086,
    version="OpenCL 3.0 NEO ",
    driver="31.0.101.2111",
    compute_units=24,
    megahertz=1050,
    memory=3378610176,
    largest_allocation=1689305088,
    local_bytes=65536,
    largest_group=256,
    extensions=f"cl_khr_fp64 {_INTEL}",
    is_unified=True,
    queries=intel_queries((9, 1, 9), 0x5916, 1, 3, 8, 7, features=0, address=(0, 2)),
    habits={"needs_a_wait": True},
)
ARC_A770 = replace(
    HD_620,
    platform="Intel(R) OpenCL Graphics",
    name="Intel(R) Arc(TM) A770 Graphics",
    driver="23.35.27191.42",
    compute_units=512,
    megahertz=2400,
    memory=16225243136,
    largest_allocation=4294959104,
    largest_group=1024,
    extensions=_INTEL,
    is_unified=False,
    queries=intel_queries((12, 55, 8), 0x56A0, 8, 8, 8, 8, features=3, address=(3, 0)),
)
RTX_3060 = Card(  # in a container
    platform="NVIDIA CUDA",
    platform_version="OpenCL 3.0 CUDA 12.2.148",
    name="NVIDIA GeForce RTX 3060",
    vendor="NVIDIA Corporation",
    vendor_id=0x10DE,
    version="OpenCL 3.0 CUDA",
    driver="535.146.02",
    compute_units=28,
    megahertz=1777,
    memory=12622168064,
    largest_allocation=3155542016,
    local_bytes=49152,
    largest_group=1024,
    extensions="cl_khr_fp64 cl_nv_compiler_options cl_nv_device_attribute_query "
    "cl_khr_pci_bus_info",
    taken=110 * MIB,
    queries=nvidia_queries((8, 6), bus=1),
    habits={"is_lazy": True, "largest_kernel_group": 256},
)
CARDS = {
    "rx580": RX_580,
    "apu": RYZEN_APU,
    "hd620": HD_620,
    "a770": ARC_A770,
    "rtx3060": RTX_3060,
}

# The same RX 580 on Debian 12. This driver is of OpenCL 1.1, and refuses to build for 1.2.
CLOVER = replace(
    RX_580,
    platform="Clover",
    platform_version="OpenCL 1.1 Mesa 22.3.6",
    name="AMD Radeon RX 580 Series (polaris10, LLVM 15.0.6, DRM 3.49, 6.1.0-18-amd64)",
    vendor="AMD",
    version="OpenCL 1.1 Mesa 22.3.6",
    language="OpenCL C 1.1 ",
    driver="22.3.6",
    largest_allocation=2048 * MIB,
    extensions="cl_khr_fp64",
    queries={},
    habits={},
)


def build_layer(folder):
    """A value for OPENCL_LAYERS."""
    here, library = Path(__file__).parent, Path(folder, "layer.so")
    headers, sources = (
        here.parents[1] / "src/anygpu/native/device",
        [here / "layer.c", here / "pose.c"],
    )
    options = ["-shared", "-fPIC", "-Wl,-Bsymbolic", "-I", headers]
    subprocess.run(["cc", *options, *sources, "-o", library, "-ldl"], check=True)
    return library


def posing(card, layer, **habits):
    """Environment variables. Keywords add habits, such as `is_listed_twice=True`."""
    (runtime,) = discovery.select(discovery.survey(), "cpu")
    habits = {"budget": card.memory - card.taken, **card.habits, **habits}
    return {
        "OPENCL_LAYERS": str(layer),
        "OCL_ICD_VENDORS": runtime.library,
        "OCL_POSED_ANSWERS": " ".join(f"{k:x}={x.hex()}" for k, x in card.answers().items()),
        "OCL_POSED_HABITS": " ".join(f"{name}={int(x)}" for name, x in habits.items()),
        "ANYGPU_VISIBLE_DEVICES": "0",
    }
