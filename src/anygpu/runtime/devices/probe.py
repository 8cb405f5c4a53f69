"""The child process that lists and tests one driver's devices, so that its crash harms no one."""

from __future__ import annotations

import re
from dataclasses import asdict, replace
from typing import Any

from anygpu.kernels.profile import SMALLEST_GROUP
from anygpu.runtime.device import Device
from anygpu.runtime.devices import drivers
from anygpu.runtime.devices.children import tell
from anygpu.runtime.devices.discovery import TESTED, TESTING, TOO_OLD, key_of
from anygpu.runtime.devices.info import DeviceInfo, describe, is_processor, profile_for
from anygpu.runtime.errors import BuildError
from anygpu.runtime.selftest.runner import self_test


def _tested(info: DeviceInfo) -> DeviceInfo:
    """Some drivers allow each kernel smaller groups than they state for the device."""
    profile = profile_for(info)
    try:
        self_test(Device(info, profile, [info.library]))
    except Exception as error:
        if isinstance(error, BuildError) and profile.group_size > SMALLEST_GROUP:
            smaller = _tested(replace(info, largest_group=profile.group_size // 2))
            if not smaller.fault:
                return smaller
        return replace(info, fault=" ".join(str(error).split())[:200] or repr(error))
    return info


def _too_old(handle: Any) -> str:
    """The reason, if the device or its compiler is below OpenCL 1.2."""
    for query in ("version", "opencl_c_version"):  # OpenCL 1.0 lacks the second
        found = re.match(r"OpenCL (C )?1\.[01]\b", getattr(handle, query))
        if found:
            name, platform = handle.name.strip(), handle.platform.name
            mesa = " (Mesa's Rusticl has it; for AMD, from Mesa 23.1)" * (platform == "Clover")
            return f"{platform} offers {name} only {found[0]}, and anygpu needs 1.2{mesa}"
    return ""


def main(library: str, *settled: str) -> None:
    """`settled` has the keys of the devices that an earlier child has tested, or died on."""
    seen = set(settled)
    for platform in drivers.load([library]):
        try:
            devices = platform.get_devices()
        except drivers.opencl().Error:  # a driver whose hardware is not there
            continue
        for position, handle in enumerate(devices):
            if not is_processor(handle):
                continue
            if reason := _too_old(handle):
                tell(TOO_OLD, reason)
                continue
            info = describe(handle, library, position)
            if key_of(info) not in seen:  # a platform may be listed twice
                seen.add(key_of(info))
                tell(TESTING, asdict(info))
                tell(TESTED, asdict(_tested(info)))
