"""Patches of `tf.config`, where TensorFlow does less for a plugin's device than for CUDA's."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from anygpu.messages import say
from anygpu.tensorflow import internals
from anygpu.tensorflow.patches.targets import check_uses, target

if TYPE_CHECKING:
    from anygpu.runtime.devices.info import DeviceInfo

_MIB = 2**20


def _ours(infos: Sequence[DeviceInfo], context: Any, device: Any) -> tuple[int, DeviceInfo] | None:
    gpus = context.list_physical_devices("GPU")
    if device not in gpus:
        return None
    return gpus.index(device), infos[gpus.index(device)]


def details_need_no_open_device(infos: Sequence[DeviceInfo], module: Any) -> None:
    """TensorFlow raises NotFoundError for a plugin's device until the first op has run."""
    original = target(module.Context, "get_device_details")

    @functools.wraps(original)
    def get_device_details(self: Any, device: Any) -> Any:
        found = _ours(infos, self, device)
        return {"device_name": found[1].title} if found else original(self, device)

    module.Context.get_device_details = get_device_details


def new_contexts_get_our_defaults(module: Any) -> None:
    """Test suites replace the context, and the new one would know nothing of the device's needs."""
    original = target(module, "_reset_context")

    @functools.wraps(original)
    def reset_context() -> None:
        original()
        internals.set_defaults()

    module._reset_context = reset_context


def _set_aside(left: int) -> int:
    """What TensorFlow takes off a device's memory, if this many bytes are to be left."""
    return 255 * _MIB if left < (2048 - 255) * _MIB else max(300 * _MIB, left * 6 // 94)


def memory_limits_are_honoured(infos: Sequence[DeviceInfo], module: Any) -> None:
    """TensorFlow ignores a logical device's limit, but does keep within what the plugin offers."""
    from anygpu.runtime.native import lib

    original = target(module.Context, "set_logical_device_configuration")
    check_uses(original, "_virtual_device_map")

    @functools.wraps(original)
    def set_logical_device_configuration(self: Any, dev: Any, virtual_devices: Any) -> None:
        found, limits = _ours(infos, self, dev), [x.memory_limit for x in virtual_devices]
        if found and any(x is not None and not x > 0 for x in limits):
            raise ValueError(f"the memory limit of {dev.name} must be above 0 MB")
        original(self, dev, virtual_devices)
        if found is None:
            return
        (ordinal, info), asked = found, int(sum(limits) * _MIB)
        if len(limits) > 1:
            say(
                f"TensorFlow cannot split a plugin's device, so GPU:{ordinal} stays one device, "
                f"with the sum of the {len(limits)} memory limits"
            )
        if 0 < asked < info.memory:
            lib.ag_limit_memory(ordinal, asked, min(_set_aside(asked), info.memory - asked))
        else:
            lib.ag_limit_memory(ordinal, info.memory, 0)

    module.Context.set_logical_device_configuration = set_logical_device_configuration


def listing_devices_is_quiet(module: Any) -> None:
    """`is_gpu_available` and `gpu_device_name` make the devices without the script's config, and
    TensorFlow then warns that memory grows all the same."""
    from tensorflow.core.protobuf.config_pb2 import ConfigProto

    original, growth = target(module, "list_local_devices"), {"allow_growth": True}

    @functools.wraps(original)
    def list_local_devices(session_config: Any = None) -> Any:
        default = ConfigProto(gpu_options=growth, pluggable_device_options=growth)
        return original(default if session_config is None else session_config)

    module.list_local_devices = list_local_devices
