"""Patches of the memory settings and figures that TensorFlow keeps only for its own allocator."""

from __future__ import annotations

import functools
import re
from typing import Any

from anygpu.runtime.native import lib
from anygpu.tensorflow.patches.required.logical_devices import visible_ordinals
from anygpu.tensorflow.patches.targets import target


def figures_are_the_allocators(module: Any) -> None:
    """TensorFlow would count no bytes, and refuse to reset the peak."""
    get = target(module.Context, "get_memory_info")
    reset = target(module.Context, "reset_memory_stats")

    def opened(context: Any, name: str) -> Any:
        """None for a device of another type."""
        get(context, name)  # opens the devices, and refuses a wrong name
        spec = module.pydev.DeviceSpec.from_string(name)
        if spec.device_type != "GPU":
            return None
        return lib.ag_offered_device(visible_ordinals(context)[spec.device_index or 0])

    @functools.wraps(get)
    def get_memory_info(self: Any, dev: str) -> Any:
        if (device := opened(self, dev)) is None:
            return get(self, dev)
        use = lib.ag_device_memory(device)
        return {"current": use.tensors, "peak": use.peak}

    @functools.wraps(reset)
    def reset_memory_stats(self: Any, dev: str) -> None:
        if (device := opened(self, dev)) is None:
            reset(self, dev)
        else:
            lib.ag_reset_peak(device)

    target(module, "pydev")
    module.Context.get_memory_info = get_memory_info
    module.Context.reset_memory_stats = reset_memory_stats


def fractions_are_honoured(module: Any) -> None:
    """As with CUDA, a session's `per_process_gpu_memory_fraction` holds for the process, unless
    the device is already in use."""
    session = target(module, "BaseSession")
    original = session.__init__

    @functools.wraps(original)
    def start(self: Any, target: Any = "", graph: Any = None, config: Any = None) -> None:
        if isinstance(config, module.config_pb2.ConfigProto):
            options = (config.gpu_options, config.pluggable_device_options)
            if (fraction := max(x.per_process_gpu_memory_fraction for x in options)) > 0:
                lib.ag_limit_memory_to_fraction(fraction)
        original(self, target, graph, config)

    session.__init__ = start


def listed_devices_have_limits(module: Any) -> None:
    """`list_local_devices` would give each a limit of 0."""
    original = target(module, "list_local_devices")

    @functools.wraps(original)
    def list_local_devices(session_config: Any = None) -> Any:
        devices = original(session_config)
        for device in devices:
            ordinal = re.match(r"device: (\d+)", device.physical_device_desc)
            if device.device_type == "GPU" and ordinal:
                device.memory_limit = lib.ag_memory_limit(int(ordinal[1]))
        return devices

    module.list_local_devices = list_local_devices
