"""An open device: its context, its one queue, and its memory."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from anygpu.ir.dtypes import Array, DType
from anygpu.kernels.profile import Profile
from anygpu.runtime.builds import Builder
from anygpu.runtime.devices import drivers
from anygpu.runtime.devices.capacity import own_memory, usable_memory
from anygpu.runtime.devices.info import DeviceInfo
from anygpu.runtime.errors import DeviceError as DeviceError
from anygpu.runtime.errors import explain
from anygpu.runtime.forks import forks
from anygpu.runtime.native import bind, ffi, lib

_ON_CALLING_THREAD = 1 << 31  # CL_QUEUE_THREAD_LOCAL_EXEC_ENABLE_INTEL
# These two drivers spin while they wait, and a fault ends their context. AMD's may fail one command
# and run the next, and any other driver is taken to do so too.
_NVIDIA_OR_INTEL_GPU = re.compile("NVIDIA CUDA|Intel.*Graphics")
_STAMP_BYTES = 16


class Device:
    def __init__(self, info: DeviceInfo, profile: Profile, libraries: Sequence[str] = ()) -> None:
        """`libraries` lists the drivers of all devices that this process will open."""
        self.info, self.profile = info, profile
        self.tuning_seconds = 0.0  # spent by this process
        self.retreats: set[str] = set()  # the plainer profiles that the user has been told of
        forks.before_using_driver(info.name)
        forks.keep_in_children(self)
        try:
            self._open(libraries or [info.library])
        except drivers.opencl().Error as error:
            raise DeviceError(f"opening {info.name} failed: {error}") from None

    def _open(self, libraries: Sequence[str]) -> None:
        info, profile = self.info, self.profile
        cl, handle = drivers.opencl(), _find(info, libraries)
        self.handle, self.context = handle, cl.Context([handle])
        self._queue = cl.CommandQueue(self.context, handle)
        self._timed_queue: Any = None
        self.builder = Builder(self.context, handle, info)
        bind(lib.ag_bind_opencl, drivers.function_address)
        self._direct_queue = None
        if not profile.is_gpu and "cl_intel_exec_by_local_thread" in info.extensions:
            self._direct_queue = cl.CommandQueue(self.context, handle, _ON_CALLING_THREAD)
        self._stamps = None
        if info.is_gpu:
            self._stamps = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, _STAMP_BYTES)
        self.native = lib.ag_device_open(self._setup())
        if not self.native:
            raise MemoryError("the host has no room for a device's queue")

    def _setup(self) -> Any:
        info = self.info
        tells_free_memory = info.is_gpu and "cl_amd_device_attribute_query" in info.extensions
        is_nvidia_or_intel = info.is_gpu and bool(_NVIDIA_OR_INTEL_GPU.search(info.platform))
        gpu_memory = lib.AG_SHARED_MEMORY if info.shares_memory else lib.AG_OWN_MEMORY
        fields = {
            "context": _handle_of(self.context),
            "queue": _handle_of(self._queue),
            "direct_queue": _handle_of(self._direct_queue),
            "stamps": _handle_of(self._stamps),
            "tells_free_memory": _handle_of(self.handle if tells_free_memory else None),
            "largest_allocation": info.largest_allocation,
            "usable_bytes": usable_memory(info),
            "own_bytes": own_memory(info),
            "memory": gpu_memory if info.is_gpu else lib.AG_HOST_MEMORY,
            "spins": is_nvidia_or_intel,
            "has_sticky_faults": is_nvidia_or_intel,
        }
        return ffi.new("ag_device_setup *", fields)

    @property
    def launches(self) -> int:
        return int(lib.ag_device_launches(self.native))

    @property
    def reserved(self) -> int:
        """The bytes that are held from the driver now."""
        return int(lib.ag_device_memory(self.native).reserved)

    def allow_tf32(self, is_wanted: bool) -> None:
        """A profile that is forced on another device emulates it, as it does the matrix unit."""
        passed = self.info.instructions.split()
        has_it = self.profile.matrix == "mma80" and ("tf32" in passed or "mma80" not in passed)
        if self.profile.tf32 != (is_on := is_wanted and has_it):
            self.profile = replace(self.profile, tf32=is_on)

    def keep_times(self, wanted: bool) -> None:
        """A queue that times its commands is slower on some drivers, so it serves only then."""
        if self._timed_queue is None:
            cl = drivers.opencl()
            timed = cl.command_queue_properties.PROFILING_ENABLE
            self._timed_queue = cl.CommandQueue(self.context, self.handle, timed)
            bind(lib.ag_bind_timeline, drivers.function_address)
        queue = _handle_of(self._timed_queue if wanted else self._queue)
        self.check(lib.ag_device_use_queue(self.native, queue), "waiting")

    def check(self, error: int, action: str) -> None:
        if error:
            failure = DeviceError(
                f"{action} failed on {self.info.name}: {explain(self.native, error)}"
            )
            failure.is_exhaustion = error in (
                lib.AG_OUT_OF_DEVICE_MEMORY,
                lib.AG_OUT_OF_HOST_MEMORY,
            )
            raise failure

    def allocate(self, nbytes: int) -> int:
        address = int(lib.ag_allocate(self.native, max(nbytes, 1)))
        if not address:
            self.check(lib.ag_finish(self.native), "an allocation")
            raise MemoryError(f"{self.info.name} has no room for {nbytes} bytes")
        return address

    def release(self, address: int) -> None:
        lib.ag_release(address)

    def write(self, address: int, array: Array) -> None:
        flat = np.ascontiguousarray(array)
        self.check(lib.ag_write(address, pointer_to(flat), flat.nbytes), "a copy to the device")

    def read(self, address: int, shape: Sequence[int], dtype: DType) -> Array:
        array = np.empty(shape, dtype)
        self.check(lib.ag_read(pointer_to(array), address, array.nbytes), "a copy to the host")
        return array

    def finish(self) -> None:
        self.check(lib.ag_finish(self.native), "waiting")


def pointer_to(array: Array) -> Any:
    return ffi.cast("void *", array.ctypes.data)


def _handle_of(wrapped: Any) -> Any:
    """Of one of pyopencl's objects, or NULL for None."""
    return ffi.cast("void *", 0 if wrapped is None else wrapped.int_ptr)


def _find(info: DeviceInfo, libraries: Sequence[str]) -> Any:
    for platform in drivers.load(libraries):
        if platform.name == info.platform:
            for handle in platform.get_devices()[info.position :][:1]:
                if handle.name.strip() == info.name:
                    return handle
    raise DeviceError(f"{info.name} is no longer there; `anygpu devices` looks again")
