"""What is known about a device without opening it."""

from __future__ import annotations

import contextlib
import ctypes
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, get_args

from anygpu.kernels.profile import PROFILES, SMALLEST_GROUP, MatrixUnit, Profile, cpu_profile
from anygpu.runtime.devices import drivers
from anygpu.runtime.devices.architectures import Architecture, identify, intel_version
from anygpu.settings import SettingError

_TYPE_CPU, _TYPE_GPU = 2, 4
_ROUNDED_DIVISION = 1 << 7  # CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT
_PCI_BUS_INFO, _IP_VERSION_INTEL = 0x410F, 0x4250
_MAKERS = {
    "AMD": r"advanced micro|\bamd\b|radeon",
    "Intel": "intel",
    "NVIDIA": "nvidia|geforce",
    "Apple": "apple",
    "Qualcomm": "qualcomm|adreno",
}
# AMD's integrated chips, as ROCm and Mesa name them. Both may deny that they share memory.
_APU = re.compile(
    r"""\b(gfx(801|810|902|909|90c|103[3567]|1103|115\d) | kabini | kaveri | carrizo | stoney
    | raven2? | picasso | renoir | vangogh | rembrandt | raphael_mendocino | phoenix2?)\b""",
    re.VERBOSE | re.IGNORECASE,
)
_SOFTWARE = re.compile("Basic Render|llvmpipe")  # these may call themselves GPUs
# Drivers that are not the vendor's own, from the least to the most wanted.
MESA_DRIVERS = ("openclon12", "clover", "rusticl")
_FEATURES = {"fp16": "cl_khr_fp16", "fp64": "cl_khr_fp64"}


@dataclass(frozen=True)
class DeviceInfo:
    library: str
    platform: str
    position: int  # among the platform's devices
    name: str
    vendor: str
    driver: str
    is_gpu: bool
    shares_memory: bool  # with the host, as integrated GPUs do
    compute_units: int
    megahertz: int
    memory: int
    largest_allocation: int
    local_bytes: int
    largest_group: int
    vector_width: int
    extensions: str
    rounds_division: bool
    fault: str = ""  # why it failed the self-test
    board: str = ""  # AMD's drivers give the chip as the name, and the product as this
    address: str = ""  # on the PCI bus, if the driver tells
    hardware_version: str = ""  # NVIDIA's compute capability or Intel's IP version, as "8.6"
    instructions: str = ""  # the special ones that passed their probes, as words
    instruction_faults: str = ""  # a line for each that did not

    @property
    def title(self) -> str:
        return self.board or self.name

    @property
    def maker(self) -> str:
        """Of the hardware. Some drivers give their own as the vendor."""
        return maker_of(self.title) or maker_of(self.vendor)

    @property
    def architecture(self) -> Architecture:
        return identify(self.maker, self.name, self.hardware_version)

    @property
    def is_mesa(self) -> bool:
        return any(name in self.platform.lower() for name in MESA_DRIVERS)

    @property
    def group_units(self) -> int:
        """How many units run a work-group. What a driver calls a compute unit differs."""
        if "openclon12" in self.platform.lower():  # Direct3D does not tell, so it always says 1
            return PROFILES[self.architecture.profile].compute_units
        if not self.is_gpu or self.is_mesa:
            return self.compute_units
        if re.match(r"gfx1\d{3}", self.name):  # AMD's own drivers count RDNA's units in pairs
            return 2 * self.compute_units
        return -(-self.compute_units // self.architecture.execution_units)

    @property
    def kind(self) -> str:
        if not self.is_gpu:
            return "CPU"
        return "integrated GPU" if self.shares_memory else "discrete GPU"

    @property
    def features(self) -> tuple[str, ...]:
        stated = (name for name, part in _FEATURES.items() if part in self.extensions)
        return (*stated, *self.instructions.split())


def maker_of(text: str) -> str:
    return next((maker for maker, words in _MAKERS.items() if re.search(words, text.lower())), "")


def is_processor(device: Any) -> bool:
    """False for the FPGA emulators and the like that some runtimes list too."""
    return bool(device.type & (_TYPE_CPU | _TYPE_GPU))


def describe(device: Any, library: str, position: int) -> DeviceInfo:
    return DeviceInfo(
        library=library,
        platform=device.platform.name,
        position=position,
        name=device.name.strip(),
        vendor=device.vendor.strip(),
        driver=device.driver_version.strip(),
        is_gpu=not device.type & _TYPE_CPU and not _SOFTWARE.search(device.name),
        shares_memory=bool(device.host_unified_memory or _APU.search(device.name)),
        compute_units=device.max_compute_units,
        megahertz=device.max_clock_frequency,
        memory=device.global_mem_size,
        largest_allocation=device.max_mem_alloc_size,
        local_bytes=device.local_mem_size,
        largest_group=device.max_work_group_size,
        vector_width=device.native_vector_width_float,
        extensions=device.extensions,
        rounds_division=bool(device.single_fp_config & _ROUNDED_DIVISION),
        board=_board(device),
        address=_address(device),
        hardware_version=_hardware_version(device),
    )


def _board(device: Any) -> str:
    with contextlib.suppress(Exception):  # a driver may refuse a query that it advertises
        if "cl_amd_device_attribute_query" in device.extensions:
            return str(device.board_name_amd).strip()
    return ""


def _words(device: Any, code: int, count: int) -> list[int]:
    """For the queries that pyopencl does not know."""
    types = (ctypes.c_void_p, ctypes.c_uint, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_void_p)
    query = ctypes.CFUNCTYPE(ctypes.c_int, *types)(drivers.function_address("clGetDeviceInfo"))
    answer = (ctypes.c_uint * count)()
    if query(device.int_ptr, code, ctypes.sizeof(answer), answer, None):
        raise LookupError
    return list(answer)


def _hardware_version(device: Any) -> str:
    with contextlib.suppress(Exception):
        if "cl_nv_device_attribute_query" in device.extensions:
            return f"{device.compute_capability_major_nv}.{device.compute_capability_minor_nv}"
        if "cl_intel_device_attribute_query" in device.extensions and device.type & _TYPE_GPU:
            major, minor = intel_version(*_words(device, _IP_VERSION_INTEL, 1))
            return f"{major}.{minor}" if major else ""
    return ""


def _from_khronos(device: Any) -> tuple[int, int]:
    _domain, bus, slot, _function = _words(device, _PCI_BUS_INFO, 4)
    return bus, slot


def _address(device: Any) -> str:
    queries: dict[str, Callable[[], tuple[int, int]]] = {
        "cl_khr_pci_bus_info": lambda: _from_khronos(device),
        "cl_amd_device_attribute_query": lambda: (
            device.topology_amd.bus,
            device.topology_amd.device,
        ),
        "cl_nv_device_attribute_query": lambda: (device.pci_bus_id_nv, device.pci_slot_id_nv >> 3),
    }
    for extension, query in queries.items():
        with contextlib.suppress(Exception):
            if extension in device.extensions:
                bus, slot = query()
                return f"{bus & 0xFF:02x}:{slot & 0x1F:02x}"
    return ""


def named_profile(name: str) -> Profile:
    if name not in PROFILES:
        raise SettingError(f"there is no profile {name!r}; the choices are {', '.join(PROFILES)}")
    return PROFILES[name]


def profile_for(info: DeviceInfo, forced: str | None = None) -> Profile:
    extensions = info.extensions.split()
    fp64 = "cl_khr_fp64" in extensions
    largest_group = 1 << info.largest_group.bit_length() - 1
    if forced:
        profile = named_profile(forced)
        group = min(profile.group_size, max(largest_group, SMALLEST_GROUP))
        return replace(profile, group_size=group, fp64=profile.fp64 and fp64)
    # A GPU in software gets a GPU's kernels. Its compiler crashes on the CPU's prefetches.
    if not info.is_gpu and not _SOFTWARE.search(info.name):
        return cpu_profile(info.compute_units, info.vector_width, fp64)
    family, passed = PROFILES[info.architecture.profile], info.instructions.split()
    return replace(
        family,
        name=f"like {family.name}",
        compute_units=info.group_units,
        local_bytes=info.local_bytes,
        group_size=min(family.group_size, largest_group),
        fp64=fp64,
        matrix=next((unit for unit in get_args(MatrixUnit) if unit in passed), None),
        dot2="dot2" in passed,
        subgroups=any(name.startswith("shuffle") for name in passed),
    )
