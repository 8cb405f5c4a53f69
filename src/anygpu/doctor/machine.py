"""What the operating system knows of the graphics hardware, whether or not it has a driver."""

from __future__ import annotations

import contextlib
import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

from anygpu.runtime.devices import windows
from anygpu.runtime.devices.info import maker_of

_PCI_MAKERS = {"0x1002": "AMD", "0x8086": "Intel", "0x10de": "NVIDIA"}
# WSL shows the files of the Windows drivers, in folders that are named for their .inf files.
_WSL_MAKERS = {"AMD": "*/amdxc64.*", "Intel": "iigd*", "NVIDIA": "nv*/libcuda*"}
_CONTAINER_FILES = (
    ".dockerenv",
    "run/.containerenv",
    ".singularity.d",
    "run/secrets/kubernetes.io",
)


@dataclass(frozen=True)
class Machine:
    system: str  # "Linux", "WSL", "Windows" or "macOS"
    family: str = ""  # of the Linux distribution: "debian", "fedora" or "arch"
    makers: tuple[str, ...] = ()  # of its graphics cards
    closed: tuple[str, ...] = ()  # device files that this user may not open
    lacks_device_files: bool = False
    is_container: bool = False
    release: str = ""  # the distribution's code name, such as "bookworm"


def this_machine() -> Machine:
    if sys.platform == "linux":
        return linux(Path("/"))
    return Machine("macOS") if sys.platform == "darwin" else Machine("Windows", "", _windows())


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").strip().lower()
    return ""


def linux(root: Path) -> Machine:
    lines = (line.partition("=") for line in _text(root / "etc/os-release").splitlines())
    facts = {name: value.strip("\"'") for name, _, value in lines}
    kin = f"{facts.get('id')} {facts.get('id_like')}"
    family = next((x for x in ("debian", "fedora", "arch") if x in kin), "")
    if "microsoft" in _text(root / "proc/sys/kernel/osrelease"):
        system, patterns = "WSL", ["dxg"]
        folder = root / "usr/lib/wsl/drivers"
        makers = [maker for maker, pattern in _WSL_MAKERS.items() if any(folder.glob(pattern))]
    else:
        system, patterns = "Linux", ["dri/renderD*", "kfd", "nvidia[0-9]*"]
        slots = sorted((root / "sys/bus/pci/devices").glob("*"))
        vendors = (_text(x / "vendor") for x in slots if _text(x / "class").startswith("0x03"))
        makers = [_PCI_MAKERS[vendor] for vendor in vendors if vendor in _PCI_MAKERS]
    files = [file for pattern in patterns for file in sorted((root / "dev").glob(pattern))]
    closed = tuple(str(x) for x in files if not os.access(x, os.R_OK | os.W_OK))
    return Machine(
        system,
        family,
        tuple(dict.fromkeys(makers)),
        closed,
        lacks_device_files=bool(makers and not files),
        is_container=any(os.path.exists(root / file) for file in _CONTAINER_FILES),
        release=facts.get("version_codename", ""),
    )


def _windows() -> tuple[str, ...]:
    makers = (maker_of(adapter.name) for adapter in windows.adapters())
    return tuple(dict.fromkeys(filter(None, makers)))


def description(machine: Machine) -> str:
    return f"{machine.system} {platform.release()} on {platform.machine()}"
