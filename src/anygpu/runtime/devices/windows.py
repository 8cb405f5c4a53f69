"""What Windows knows of graphics adapters and OpenCL drivers, read without loading a driver.

The Khronos loader looks in the same places, but then loads all that it finds into one process.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

DISPLAY = "{4d36e968-e325-11ce-bfc1-08002be10318}"  # device classes
SOFTWARE_COMPONENT = "{5c4c3332-344d-483c-8739-259e934c9cc8}"
_CONTROL_SET = r"SYSTEM\CurrentControlSet"
_VENDORS = r"SOFTWARE\Khronos\OpenCL\Vendors"
_COMPATIBILITY_PACK = "Microsoft.D3DMappingLayers_8wekyb3d8bbwe"  # has OpenCLOn12
_PRESENT_IN_CLASS = 0x300  # CM_GETIDLIST_FILTER_PRESENT | CM_GETIDLIST_FILTER_CLASS
_LONGEST_PATH = 32768

RegistryValue = str | int | bytes | list[str] | None


@dataclass(frozen=True)
class Adapter:
    name: str
    driver_version: str


def adapters() -> list[Adapter]:
    return [
        Adapter(str(key.get("DriverDesc", "")), str(key.get("DriverVersion", "")))
        for key in _driver_keys(DISPLAY)
    ]


def libraries() -> list[str]:
    """Each once. The adapters' own come first, since older installers' entries outlive updates."""
    names: list[str] = []
    for key in (*_driver_keys(DISPLAY), *_driver_keys(SOFTWARE_COMPONENT)):
        value = key.get("OpenCLDriverName")
        first = value[0] if isinstance(value, list) and value else value
        names += [first] if isinstance(first, str) else []
    names += [name for name, is_off in registry_values(_VENDORS).items() if is_off == 0]
    if package := package_folder(_COMPATIBILITY_PACK):
        processor = "arm64" if "ARM64" in platform.python_compiler() else "x64"
        names.append(os.path.join(package, processor, "OpenCLOn12.dll"))
    # Joining leaves a full path as it is.
    system = Path(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32")
    paths = (str(system / os.path.expandvars(name)) for name in names)
    return list({path.lower(): path for path in paths if os.path.isfile(path)}.values())


def _driver_keys(device_class: str) -> list[dict[str, RegistryValue]]:
    """The registry also keeps the keys of cards that were taken out, with their old drivers."""
    devices = (registry_values(rf"{_CONTROL_SET}\Enum\{x}") for x in present_devices(device_class))
    keys = (device["Driver"] for device in devices if "Driver" in device)
    return [registry_values(rf"{_CONTROL_SET}\Control\Class\{key!s}") for key in keys]


# The three calls to the system. Elsewhere, they find nothing.


def registry_values(path: str) -> dict[str, RegistryValue]:
    values: dict[str, RegistryValue] = {}
    if sys.platform == "win32":
        import winreg

        # OSError ends the values, too.
        with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
            for number in itertools.count():
                name, value, _ = winreg.EnumValue(key, number)
                values[name] = value
    return values


def present_devices(device_class: str) -> list[str]:
    """Their instance ids."""
    if sys.platform == "win32":
        manager, size = ctypes.WinDLL("cfgmgr32"), ctypes.c_ulong()
        flags = _PRESENT_IN_CLASS
        if not manager.CM_Get_Device_ID_List_SizeW(ctypes.byref(size), device_class, flags):
            ids = ctypes.create_unicode_buffer(size.value + 1024)  # a device may arrive meanwhile
            if not manager.CM_Get_Device_ID_ListW(device_class, ids, len(ids), flags):
                return [x for x in ctypes.wstring_at(ids, len(ids)).split("\0") if x]
    return []


def package_folder(family: str) -> str:
    """Of an app from the Microsoft Store; empty if it is not installed."""
    if sys.platform == "win32":
        kernel32, names = ctypes.WinDLL("kernel32"), (ctypes.c_wchar_p * 64)()
        text, path = (ctypes.create_unicode_buffer(_LONGEST_PATH) for _ in range(2))
        count, length, room = (ctypes.pointer(ctypes.c_uint(len(x))) for x in (names, text, path))
        with contextlib.suppress(AttributeError):  # Wine lacks these functions
            failed = kernel32.GetPackagesByPackageFamily(family, count, names, length, text)
            if not failed and count[0]:
                failed = kernel32.GetPackagePathByFullName(names[0], room, path)
                return "" if failed else path.value
    return ""
