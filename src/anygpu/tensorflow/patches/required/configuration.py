"""Patches of `tf.config`, where TensorFlow does less for a plugin's device than for CUDA's."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from anygpu.runtime.native import lib
from anygpu.tensorflow.api import internals
from anygpu.tensorflow.patches.required.logical_devices import ordinals
from anygpu.tensorflow.patches.targets import target

if TYPE_CHECKING:
    from anygpu.runtime.devices.info import DeviceInfo


@dataclass
class _Switch:
    is_on: bool = False


tf32 = _Switch()


def details_need_no_open_device(infos: Sequence[DeviceInfo], module: Any) -> None:
    """TensorFlow raises NotFoundError for a plugin's device until the first op has run."""
    original = target(module.Context, "get_device_details")

    @functools.wraps(original)
    def get_device_details(self: Any, device: Any) -> Any:
        if device not in self.list_physical_devices("GPU"):
            return original(self, device)
        return {"device_name": infos[ordinals(self)[device].start].title}

    module.Context.get_device_details = get_device_details


def tf32_is_off_until_it_is_asked_for(module: Any) -> None:
    """TensorFlow's switch starts on. A script that reads it to restore it must find it off."""
    original = target(module, "enable")
    original(False)

    def enable(is_on: bool) -> None:
        original(is_on)
        if tf32.is_on != bool(is_on):
            tf32.is_on = bool(is_on)
            lib.ag_forget_plans()

    module.enable = enable


def new_contexts_get_our_defaults(module: Any) -> None:
    """Test suites replace the context, and the new one would know nothing of the device's needs."""
    original = target(module, "_reset_context")

    @functools.wraps(original)
    def reset_context() -> None:
        original()
        internals.set_defaults()

    module._reset_context = reset_context
