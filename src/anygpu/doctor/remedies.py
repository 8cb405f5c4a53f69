"""What to do about a GPU without a working OpenCL driver, by operating system and vendor."""

from __future__ import annotations

from anygpu.doctor.machine import Machine

MAKERS = ("AMD", "Intel", "NVIDIA")
_INSTALLERS = {"debian": "apt install", "fedora": "dnf install", "arch": "pacman -S"}
_PACKAGES = {
    "AMD": {"debian": "mesa-opencl-icd", "fedora": "mesa-libOpenCL", "arch": "opencl-mesa"},
    "Intel": {
        "debian": "intel-opencl-icd",
        "fedora": "intel-compute-runtime",
        "arch": "intel-compute-runtime",
    },
    "NVIDIA": {"arch": "opencl-nvidia"},
}
# The releases whose own Mesa is older than 23.1: the package to take instead, and why.
_OLD_MESA = {
    "bookworm": (
        "-t bookworm-backports mesa-opencl-icd",
        "Debian 12's own is 22.3, so add bookworm-backports to apt's sources, then ",
    ),
    **dict.fromkeys(("bullseye", "focal"), ("", "this release's is too old, so upgrade it")),
}
_ON_LINUX = {
    "AMD": "install Rusticl from Mesa 23.1 or later{} and set RUSTICL_ENABLE=radeonsi; "
    "for Vega and later, ROCm's OpenCL runtime is the other choice",
    "Intel": "install Intel's compute runtime{}",
    "NVIDIA": "install NVIDIA's proprietary driver with its OpenCL library{}, and restart",
}
# A container gets NVIDIA's library from the host, whose kernel module it must match.
_NVIDIA_IN_A_CONTAINER = (
    "start the container with `--gpus all -e NVIDIA_DRIVER_CAPABILITIES=compute,utility`; the "
    "driver, with its OpenCL library, and NVIDIA's Container Toolkit belong on the host"
)
_ON_WINDOWS = {
    "AMD": "AMD Software: Adrenalin Edition from amd.com",
    "Intel": "the graphics driver from intel.com",
    "NVIDIA": "the graphics driver from nvidia.com",
}
_NATIVE_WINDOWS = "run Python and anygpu on Windows itself, where the graphics driver has OpenCL"


def for_driver(machine: Machine, maker: str) -> str:
    if machine.system == "macOS":
        return "OpenCL is part of macOS: update the system. A virtual machine may have no GPU"
    if machine.system == "Windows":
        return f"install {_ON_WINDOWS[maker]}, as the one from Windows Update may lack OpenCL"
    if machine.system == "WSL" and maker != "Intel":
        return f"{maker}'s driver gives WSL no OpenCL that anygpu supports: {_NATIVE_WINDOWS}"
    if machine.is_container and maker == "NVIDIA":
        return _NVIDIA_IN_A_CONTAINER
    package, why = _PACKAGES[maker].get(machine.family), ""
    if maker == "AMD" and machine.release in _OLD_MESA:
        package, why = _OLD_MESA[machine.release]
    sudo, place = ("", " in the image") if machine.is_container else ("sudo ", "")
    how = f"{why}{sudo}{_INSTALLERS[machine.family]} {package}" if package else why
    command = f"{place} ({how})" if how else place
    if machine.system == "WSL":
        command += " inside WSL, and a current Intel graphics driver on Windows"
    return _ON_LINUX[maker].format(command)


def for_broken_driver(machine: Machine) -> str:
    if machine.system == "macOS":
        return "update macOS"
    if machine.system == "Windows":
        return "reinstall the graphics driver from its vendor's site, and remove old cards' drivers"
    return "update or reinstall that driver's package, or remove it if its hardware is gone"


def for_closed_files(machine: Machine) -> str:
    if machine.system == "WSL":
        return "run `wsl --update` and `wsl --shutdown` on Windows, and start WSL again"
    if machine.is_container:
        return "start the container with `--group-add` and the number of those files' group"
    return "run `sudo usermod -aG render,video $USER`, and log in again"


def for_missing_files(machine: Machine) -> str:
    if machine.system == "WSL" and machine.is_container:
        return "start the container with `--device /dev/dxg -v /usr/lib/wsl:/usr/lib/wsl`"
    if machine.system == "WSL":
        return (
            f"this needs WSL 2 (`wsl --update`, `wsl --set-version NAME 2`); or {_NATIVE_WINDOWS}"
        )
    flags = "`--device /dev/dri` (for ROCm also `--device /dev/kfd`, for NVIDIA `--gpus all`)"
    if machine.is_container:
        return f"start the container with {flags}"
    return f"load the card's kernel driver; a container needs {flags}"
