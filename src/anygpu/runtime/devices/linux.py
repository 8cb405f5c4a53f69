"""Finding Linux's OpenCL drivers, with or without the .icd files that should name them."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

ROOT = Path("/")
# They are made anew at each boot, and for each container.
DEVICE_FILES = ("dev/dri", "dev/dxg", "dev/kfd", "dev/nvidiactl")
# NVIDIA's container runtime mounts the library alone, and ROCm's archives register nothing.
_VENDORS_LIBRARIES = ("libnvidia-opencl.so.1", "libamdocl64.so", "libamdocl-orca64.so")
# Machines without any GPU have these too, so they are tried only where there is a device file.
_DISTRIBUTIONS_LIBRARIES = (
    "intel-opencl/libigdrcl.so",
    "intel-opencl/libigdrcl_legacy1.so",
    "libRusticlOpenCL.so.1",
)
_FOLDERS = (
    "usr/lib64",
    "usr/lib",
    "usr/lib/wsl/lib",
    "usr/local/nvidia/lib64",  # Kubernetes
    "run/opengl-driver/lib",  # NixOS
    "opt/rocm/lib",
    "opt/rocm/opencl/lib",
)


def libraries() -> list[str]:
    """OCL_ICD_VENDORS, if it is set, names them all, as for the loader."""
    if chosen := os.environ.get("OCL_ICD_VENDORS"):
        return _named_by(Path(chosen))
    system = Path(os.environ.get("OPENCL_VENDOR_PATH", ROOT / "etc/OpenCL/vendors"))
    named = [*_named_by(system), *_named_by(Path(sys.prefix, "etc/OpenCL/vendors"))]
    # The wheel of Intel's runtime brings .icd files that name a folder which does not exist.
    named = [x for x in named if not os.path.isabs(x) or os.path.exists(x)]
    return [*named, *_unregistered(named)]


def _named_by(path: Path) -> list[str]:
    if not path.is_dir() and path.suffix != ".icd":
        return [str(path)]
    if not path.exists():
        path = ROOT / "etc/OpenCL/vendors" / path
    files = sorted(path.glob("*.icd")) if path.is_dir() else [path]
    return [library for file in files for library in _lines(file)[:1]]


def _lines(file: Path) -> list[str]:
    try:
        return [x.strip() for x in file.read_text(errors="replace").strip().splitlines()]
    except OSError:
        return []


def _unregistered(registered: Sequence[str]) -> Iterator[str]:
    def stem(library: str) -> str:
        return Path(library).name.partition(".so")[0]

    has_gpu = any(os.path.exists(ROOT / file) for file in DEVICE_FILES)
    for name in _VENDORS_LIBRARIES + _DISTRIBUTIONS_LIBRARIES * has_gpu:
        if stem(name) not in map(stem, registered) and (path := locate(name)):
            yield path


def locate(library: str) -> str | None:
    """The file of that name in the dynamic linker's folders, or in the vendors' own."""
    settings = sorted((ROOT / "etc/ld.so.conf.d").glob("*.conf"))
    configured = [x[1:] for file in settings for x in _lines(file) if x.startswith("/")]
    folders = [Path(x) for x in os.environ.get("LD_LIBRARY_PATH", "").split(":") if x[:1] == "/"]
    folders += [ROOT / x for x in (*configured, *_FOLDERS)]
    return next((str(x / library) for x in folders if os.path.isfile(x / library)), None)
