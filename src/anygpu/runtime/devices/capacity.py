"""How much memory a device's tensors may have."""

from __future__ import annotations

from anygpu.runtime.devices.info import DeviceInfo
from anygpu.runtime.native import lib

_LEAST_HEADROOM, _MOST_HEADROOM = 384 << 20, 1 << 30


def own_memory(info: DeviceInfo) -> int:
    """What the driver reports, less room for the desktop and other programs.

    A card that is filled to the brim does not fail: its driver moves buffers to the host's memory.
    """
    headroom = min(max(info.memory // 10, _LEAST_HEADROOM), _MOST_HEADROOM)
    return info.memory - min(headroom, info.memory // 4)


def usable_memory(info: DeviceInfo) -> int:
    """With the host's memory, where an integrated GPU goes on in that."""
    if not (info.is_gpu and info.shares_memory):
        return own_memory(info)
    # AMD's drivers may report only the firmware's share. They can map half of the host's memory.
    return max(info.memory, int(lib.ag_host_memory()) // 2 if info.maker == "AMD" else 0)
