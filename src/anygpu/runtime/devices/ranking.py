"""From what the drivers list to the cards that there are, fastest first."""

from __future__ import annotations

import re
from collections.abc import Iterable

from anygpu.runtime.devices.info import MESA_DRIVERS, DeviceInfo

_NOT_THE_MODEL = re.compile(r"\([^)]*\)|\b(amd|intel|nvidia|mesa|series|graphics)\b|\W")


def _rank(info: DeviceInfo) -> tuple[int, ...]:
    if not info.is_gpu:
        return (1,)
    return (0, info.shares_memory, -info.architecture.lanes * info.group_units * info.megahertz)


def _preference(info: DeviceInfo) -> int:
    others = (k for k, name in enumerate(MESA_DRIVERS) if name in info.platform.lower())
    return next(others, len(MESA_DRIVERS))


def is_same_card(a: DeviceInfo, b: DeviceInfo) -> bool:
    """Whether two drivers' devices are one. Without an address, the model has to tell."""
    if (a.library, a.platform) == (b.library, b.platform):
        return False
    if not (a.is_gpu and b.is_gpu):  # each CPU runtime is a device, but not each copy of one
        return (a.platform, a.name) == (b.platform, b.name)
    if a.address and b.address:
        return (a.maker, a.address) == (b.maker, b.address)
    models = {_NOT_THE_MODEL.sub("", x.title.lower()) for x in (a, b)}
    return a.maker == b.maker and len(models) == 1


def ranked(
    listed: Iterable[DeviceInfo],
) -> tuple[list[DeviceInfo], list[tuple[DeviceInfo, DeviceInfo]]]:
    """Each card once; and each other view of a card, with the device that stands for it."""
    kept: list[DeviceInfo] = []
    twins: list[tuple[DeviceInfo, DeviceInfo]] = []
    for info in sorted(listed, key=_preference, reverse=True):
        # A driver sees a card once, so of two equal cards its second is not the first again.
        taken = [
            card for x, card in twins if (x.library, x.platform) == (info.library, info.platform)
        ]
        if card := next((x for x in kept if x not in taken and is_same_card(x, info)), None):
            twins.append((info, card))
        else:
            kept.append(info)
    # A second copy of the same driver is nothing that a user could choose.
    return sorted(kept, key=_rank), [(x, card) for x, card in twins if x.platform != card.platform]
