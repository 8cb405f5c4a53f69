"""Finding OpenCL drivers, and loading a chosen few of them into this process."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from anygpu.runtime.devices import intel_paths, linux, windows

# All that the loader lists, as one driver: macOS's, or those that Windows names nowhere we look.
SYSTEM = "system"
GET_CPU_RUNTIME = "pip install intel-opencl-rt intel-cmplr-lib-rt"  # the `cpu` extra
_LOADER_VARIABLES = ("OCL_ICD_VENDORS", "OCL_ICD_FILENAMES")
_CPU_RUNTIME = ("libintelocl.so", "intelocl64.dll")


def installed() -> list[str]:
    """Each driver's library, once."""
    if sys.platform == "linux" and os.environ.get("OCL_ICD_VENDORS"):
        return _distinct(linux.libraries())
    named = os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep)
    system = linux.libraries() if sys.platform == "linux" else windows.libraries()
    if sys.platform != "linux" and not (system and windows.adapters()):
        system.append(SYSTEM)
    return _distinct([*_from_cpu_extra(), *system, *filter(os.path.isfile, named)])


def _distinct(libraries: Sequence[str]) -> list[str]:
    files: dict[str, str] = {}
    for library in libraries:
        files.setdefault(os.path.normcase(os.path.realpath(library)), library)
    return list(files.values())


def stamp(library: str) -> list[object]:
    """Changes when a driver is updated, and when a card is added or taken out."""
    files, system = [library], list[object](windows.adapters())
    if sys.platform == "linux":
        files = [linux.locate(library) or library]
        files += [str(linux.ROOT / x) for x in ("etc/ld.so.cache", *linux.DEVICE_FILES)]
    if sys.platform != "win32":
        system.append(os.uname().release)
    statuses = (os.stat(file) for file in files if os.path.exists(file))
    return [*system, *((x.st_mtime_ns, x.st_size) for x in statuses)]


def _from_cpu_extra() -> list[str]:
    try:
        files = metadata.files("intel-opencl-rt") or []
    except metadata.PackageNotFoundError:
        return []
    return [os.path.normpath(str(x.locate())) for x in files if x.name in _CPU_RUNTIME]


def opencl() -> Any:
    """pyopencl, imported late: it must follow TensorFlow, whose LLVM some drivers clash with."""
    import pyopencl

    return pyopencl


def load(libraries: Sequence[str]) -> list[Any]:
    """The platforms. The loader reads its list of drivers once, so only the first call chooses."""
    if sys.platform != "linux":
        found = (_listed() if x == SYSTEM else _offered_by(x) for x in libraries)
        return [platform for platforms in found for platform in platforms]
    with tempfile.TemporaryDirectory() as folder:
        for number, library in enumerate(map(intel_paths.readable, libraries)):
            Path(folder, f"{number}.icd").write_bytes(os.fsencode(library) + b"\n")
        previous = {x: os.environ.pop(x) for x in _LOADER_VARIABLES if x in os.environ}
        os.environ["OCL_ICD_VENDORS"] = folder
        try:
            return _listed()
        finally:
            os.environ.pop("OCL_ICD_VENDORS", None)
            os.environ.update(previous)


def _listed() -> list[Any]:
    try:
        return list(opencl().get_platforms())
    except opencl().Error:
        return []


def _offered_by(library: str) -> list[Any]:
    """Asks a driver as the loader would (cl_khr_icd), which would load every other one too.

    The loader can still make every other call, since each object names its driver's functions.
    """
    library = intel_paths.readable(library)
    # Intel's runtime looks for this by name, and pip's folder for DLLs is not on the search path.
    if (threading := Path(library).with_name("tbb12.dll")).exists():
        ctypes.CDLL(str(threading))
    find = ctypes.CDLL(library).clGetExtensionFunctionAddress
    find.restype = ctypes.c_void_p
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint, ctypes.c_void_p, ctypes.c_void_p)
    handles, count = (ctypes.c_void_p * 8)(), ctypes.c_uint()
    if signature(find(b"clIcdGetPlatformIDsKHR"))(len(handles), handles, ctypes.byref(count)):
        return []
    return [opencl().Platform.from_int_ptr(handle) for handle in handles[: count.value]]


@functools.cache
def _loader() -> ctypes.CDLL:
    """The loader that pyopencl uses, which is often a copy of its own."""
    module = Path(opencl()._cl.__file__)
    if sys.platform != "win32":
        return ctypes.CDLL(str(module))  # a lookup also searches what a library links
    copies = (module.parent.parent / "pyopencl.libs").glob("opencl*.dll")
    return ctypes.CDLL(str(next(copies, "OpenCL.dll")))


def function_address(name: str) -> int:
    function = getattr(_loader(), name, None)
    return (function and ctypes.cast(function, ctypes.c_void_p).value) or 0
