"""An open device: its context, its one queue, and its memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from anygpu.ir.dtypes import Array, DType
from anygpu.kernels.profile import Profile
from anygpu.runtime import forks
from anygpu.runtime.builds import Builder
from anygpu.runtime.devices import drivers
from anygpu.runtime.devices.info import DeviceInfo
from anygpu.runtime.errors import DeviceError as DeviceError
from anygpu.runtime.errors import explain
from anygpu.runtime.native import bind, ffi, lib

_ON_CALLING_THREAD = 1 << 31  # CL_QUEUE_THREAD_LOCAL_EXEC_ENABLE_INTEL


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
        objects = (self.context, self._queue, self._direct_queue)
        memory = lib.AG_SHARED_MEMORY if info.shares_memory else lib.AG_OWN_MEMORY
        memory = memory if info.is_gpu else lib.AG_HOST_MEMORY
        pointers = [ffi.cast("void *", x.int_ptr if x else 0) for x in objects]
        self.native = lib.ag_device_open(*pointers, info.largest_allocation, memory)
        if not self.native:
            raise MemoryError("the host has no room for a device's queue")

    @property
    def launches(self) -> int:
        return int(lib.ag_device_launches(self.native))

    @property
    def reserved(self) -> int:
        """The bytes that are held from the driver now."""
        return int(lib.ag_device_reserved(self.native))

    def keep_times(self, wanted: bool) -> None:
        """A queue that times its commands is slower on some drivers, so it serves only then."""
        if self._timed_queue is None:
            cl = drivers.opencl()
            timed = cl.command_queue_properties.PROFILING_ENABLE
            self._timed_queue = cl.CommandQueue(self.context, self.handle, timed)
            bind(lib.ag_bind_timeline, drivers.function_address)
        queue = ffi.cast("void *", (self._timed_queue if wanted else self._queue).int_ptr)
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


def _find(info: DeviceInfo, libraries: Sequence[str]) -> Any:
    for platform in drivers.load(libraries):
        if platform.name == info.platform:
            for handle in platform.get_devices()[info.position :][:1]:
                if handle.name.strip() == info.name:
                    return handle
    raise DeviceError(f"{info.name} is no longer there; `anygpu devices` looks again")
