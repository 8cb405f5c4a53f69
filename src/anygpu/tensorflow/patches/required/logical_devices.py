"""TensorFlow ignores the logical devices of a plugin's card, and their memory limits.

So a card that a script splits is offered to TensorFlow several times, each with a queue and memory
of its own. The script goes on seeing one physical device, which stands for a run of those ordinals.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from anygpu.runtime.native import lib
from anygpu.tensorflow.patches.targets import check_uses, target

Repeat = Callable[[range, int], None]  # offers a card so many times, in place of these ordinals
_MIB = 2**20


def ordinals(context: Any) -> dict[Any, range]:
    """Those of each physical device."""
    found, first = {}, 0
    for card in context.list_physical_devices("GPU"):
        found[card] = range(first, first := first + max(len(_parts(context, card)), 1))
    return found


def visible_ordinals(context: Any) -> list[int]:
    """That of each logical device."""
    visible = context.get_visible_devices("GPU")
    return [k for card, own in ordinals(context).items() if card in visible for k in own]


def _parts(context: Any, card: Any) -> list[Any]:
    return list(context.get_logical_device_configuration(card) or ())


def cards_can_be_split(repeat: Repeat, module: Any) -> None:
    original = target(module.Context, "set_logical_device_configuration")
    config = target(module.Context, "config").fget
    check_uses(original, "_virtual_device_map")
    check_uses(config, "gpu_options", "_virtual_device_map")

    @functools.wraps(original)
    def set_logical_device_configuration(self: Any, dev: Any, virtual_devices: Any) -> None:
        if (before := ordinals(self).get(dev)) is None:
            original(self, dev, virtual_devices)
            return
        if any(x.memory_limit is not None and not x.memory_limit > 0 for x in virtual_devices):
            raise ValueError(f"the memory limit of {dev.name} must be above 0 MB")
        earlier = dict(self._virtual_device_map)
        original(self, dev, virtual_devices)
        try:
            repeat(before, len(ordinals(self)[dev]))
        except (RuntimeError, ValueError):
            self._virtual_device_map = earlier
            raise
        for card, own in ordinals(self).items():
            limits = [x.memory_limit * _MIB for x in _parts(self, card)]
            if limits or card == dev:
                for ordinal, limit in zip(own, limits or [math.inf], strict=True):
                    lib.ag_limit_memory(ordinal, limit)

    def with_every_part(self: Any) -> Any:
        found = config(self)
        if any(len(own) > 1 for own in ordinals(self).values()):
            visible = list(map(str, visible_ordinals(self)))
            found.gpu_options.visible_device_list = ",".join(visible)
            if hasattr(found, "pluggable_device_options"):
                listed = ",".join(f"GPU:{x}" for x in visible)
                found.pluggable_device_options.visible_device_list = listed
        return found

    module.Context.set_logical_device_configuration = set_logical_device_configuration
    module.Context.config = property(with_every_part)
