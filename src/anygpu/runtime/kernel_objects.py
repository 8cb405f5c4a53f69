"""OpenCL's kernel objects, without pyopencl. For each new kernel that writes and compiles a Python
function to launch it, and adds it to a database which nothing trims. The shim launches ours."""

from __future__ import annotations

import ctypes
import functools
import weakref
from typing import Any

from anygpu.runtime import layout
from anygpu.runtime.devices import drivers
from anygpu.runtime.errors import DeviceError
from anygpu.runtime.forks import forks
from anygpu.runtime.native import ffi

_WORK_GROUP_SIZE, _LOCAL_MEM_SIZE = 0x11B0, 0x11B2
_POINTER, _STATUS = ctypes.c_void_p, ctypes.c_int32
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "clCreateKernel": (_POINTER, _POINTER, ctypes.c_char_p, _POINTER),
    "clGetKernelWorkGroupInfo": (
        *(_STATUS, _POINTER, _POINTER, ctypes.c_uint32),
        *(ctypes.c_size_t, _POINTER, _POINTER),
    ),
    "clReleaseKernel": (_STATUS, _POINTER),
}


@functools.cache
def _function(name: str) -> Any:
    """It keeps the GIL: getting that back from a compiling thread takes longer than the call."""
    return ctypes.PYFUNCTYPE(*_SIGNATURES[name])(drivers.function_address(name))


def _check(name: str, status: int) -> None:
    if status:
        words = drivers.opencl().status_code.to_string(status, "error %d")
        raise DeviceError(f"{name} failed: {words} ({status})")


class Built:
    """A kernel on a device. Its address, which plans hold, is valid while this object lives."""

    def __init__(self, name: str, arguments: int, program: Any) -> None:
        self.name, self._program, status = name, program, _STATUS()
        self._handle = _function("clCreateKernel")(
            program.native.int_ptr, name.encode(), ctypes.byref(status)
        )
        _check("clCreateKernel", status.value)
        weakref.finalize(self, _function("clReleaseKernel"), self._handle).atexit = False
        forks.keep_in_children(self)
        head = layout.KERNEL.words(handle=self._handle, slice_effort=0, tick_effort=0)
        self._words = ffi.new("int64_t[]", [*head, *[-(2**63)] * arguments])
        self.address = int(ffi.cast("intptr_t", self._words))

    def largest_group(self, device: Any) -> int:
        return self._ask(device, _WORK_GROUP_SIZE, ctypes.c_size_t())

    def local_bytes(self, device: Any) -> int:
        return self._ask(device, _LOCAL_MEM_SIZE, ctypes.c_uint64())

    def _ask(self, device: Any, query: int, answer: Any) -> int:
        name, room = "clGetKernelWorkGroupInfo", (ctypes.sizeof(answer), ctypes.byref(answer))
        _check(name, _function(name)(self._handle, device.int_ptr, query, *room, None))
        return int(answer.value)
