"""TensorFlow ignores the logical devices of a plugin's card, and their memory limits.

So a card that a script splits is offered to TensorFlow several times, each with a queue and memory
of its own. The script goes on seeing one physical device, which stands for a run of those ordinals.
A TF1 config's `gpu_options` do not reach a plugin either, so they are put in terms of ordinals.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

from tensorflow.core.protobuf.config_pb2 import ConfigProto
from tensorflow.python.eager import context as eager
from tensorflow.python.framework import versions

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


def _split(repeat: Repeat, context: Any, card: Any, parts: list[Any]) -> None:
    before = ordinals(context)[card]
    repeat(before, max(len(parts), 1))
    context._virtual_device_map[card] = parts
    for each, own in ordinals(context).items():
        limits = [x.memory_limit * _MIB for x in _parts(context, each)]
        if limits or each == card:
            for ordinal, limit in zip(own, limits or [math.inf], strict=True):
                lib.ag_limit_memory(ordinal, limit)


def _check_limits(card: Any, limits: Iterable[float | None]) -> None:
    if any(x is not None and not x > 0 for x in limits):
        raise ValueError(f"the memory limit of {card.name} must be above 0 MB")


def _show(config: Any, visible: list[int]) -> None:
    config.gpu_options.visible_device_list = ",".join(map(str, visible))
    kind = "" if versions.__version__.startswith("2.18.") else "GPU:"
    config.pluggable_device_options.visible_device_list = ",".join(f"{kind}{x}" for x in visible)


def cards_can_be_split(repeat: Repeat, module: Any) -> None:
    original = target(module.Context, "set_logical_device_configuration")
    config = target(module.Context, "config").fget
    check_uses(original, "_virtual_device_map")
    check_uses(config, "gpu_options", "_virtual_device_map")

    @functools.wraps(original)
    def set_logical_device_configuration(self: Any, dev: Any, virtual_devices: Any) -> None:
        if dev not in ordinals(self):
            original(self, dev, virtual_devices)
            return
        _check_limits(dev, (x.memory_limit for x in virtual_devices))
        earlier = dict(self._virtual_device_map)
        original(self, dev, virtual_devices)  # for its refusals
        self._virtual_device_map = earlier
        _split(repeat, self, dev, virtual_devices)

    def with_every_part(self: Any) -> Any:
        found = config(self)
        if any(len(own) > 1 for own in ordinals(self).values()):
            _show(found, visible_ordinals(self))
        return found

    module.Context.set_logical_device_configuration = set_logical_device_configuration
    module.Context.config = property(with_every_part)


def _limits(config: Any) -> list[list[float]]:
    return [list(x.memory_limit_mb) for x in config.gpu_options.experimental.virtual_devices]


def _chosen_cards(config: Any, cards: list[Any]) -> list[Any]:
    """By the rules for CUDA's. If there are `virtual_devices`, each entry has one."""
    listed, entries = config.gpu_options.visible_device_list, len(_limits(config))
    by_number = {str(k): card for k, card in enumerate(cards)}
    numbers = [x.strip() for x in listed.split(",")] if listed else list(by_number)
    if len(by_number.keys() & numbers) < len(numbers):
        raise ValueError(
            f"visible_device_list is {listed!r}, but needs different numbers below {len(cards)}"
        )
    chosen = [by_number[x] for x in numbers][: config.device_count.get("GPU")]
    if not entries:
        return chosen
    if config.gpu_options.per_process_gpu_memory_fraction > 0:
        raise ValueError("virtual_devices and per_process_gpu_memory_fraction exclude each other")
    if entries > len(chosen) or (listed and entries != len(numbers)):
        raise ValueError(
            f"virtual_devices needs an entry for each GPU, but has {entries} for {len(chosen)}"
        )
    return chosen[:entries]


def _honoured(repeat: Repeat, config: Any) -> Any:
    """Splits the cards as a TF1 config asks, for the process. Returns one that names the parts."""
    if not isinstance(config, ConfigProto) or not config.device_count.get("GPU", 1):
        return config
    limits, listed = _limits(config), config.gpu_options.visible_device_list
    if not (limits or listed):
        return config
    context = eager.context()
    own = context.config
    is_a_copy = config.HasField("pluggable_device_options") and limits == _limits(own)
    if is_a_copy and listed == own.gpu_options.visible_device_list:
        return config  # the context's names ordinals already
    cards = _chosen_cards(config, list(ordinals(context)))
    for card, parts in zip(cards, limits, strict=False):
        _check_limits(card, parts)
    for card, parts in zip(cards, limits, strict=False):
        _split(repeat, context, card, list(map(eager.LogicalDeviceConfiguration, parts)))
    config, visible = copy.deepcopy(config), [k for card in cards for k in ordinals(context)[card]]
    _show(config, visible)
    config.gpu_options.experimental.ClearField("virtual_devices")
    config.device_count["GPU"] = len(visible)  # the script's counts cards
    return config


def sessions_get_their_cards(repeat: Repeat, module: Any) -> None:
    session = target(module, "BaseSession")
    original = session.__init__

    @functools.wraps(original)
    def start(self: Any, target: Any = "", graph: Any = None, config: Any = None) -> None:
        self._session = None  # its destructor reads this, even after a refusal
        original(self, target, graph, config if target else _honoured(repeat, config))

    session.__init__ = start


def servers_get_their_cards(repeat: Repeat, module: Any) -> None:
    original = target(module, "_make_server_def")

    @functools.wraps(original)
    def make_server_def(*arguments: Any, **keywords: Any) -> Any:
        server = original(*arguments, **keywords)
        config = server.default_session_config
        config.CopyFrom(_honoured(repeat, config))
        return server

    module._make_server_def = make_server_def


def listings_get_their_cards(repeat: Repeat, module: Any) -> None:
    original = target(module, "list_local_devices")

    @functools.wraps(original)
    def list_local_devices(session_config: Any = None) -> Any:
        return original(_honoured(repeat, session_config))

    module.list_local_devices = list_local_devices
