"""The devices as users see them: `anygpu devices` and `anygpu.devices()`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from anygpu.messages import size_text
from anygpu.runtime.devices import discovery
from anygpu.runtime.devices.info import DeviceInfo, profile_for
from anygpu.settings import settings


@dataclass(frozen=True)
class ListedDevice:
    index: int  # for ANYGPU_VISIBLE_DEVICES
    name: str
    vendor: str
    driver: str
    kind: str  # "discrete GPU", "integrated GPU" or "CPU"
    memory: int  # bytes
    features: tuple[str, ...]
    in_tensorflow: tuple[str, ...]  # such as "GPU:0"; none if it is not used
    profile: str  # that its kernels are scheduled for
    profile_note: str  # why, unless that is the card's own architecture

    @property
    def profile_text(self) -> str:
        return f"{self.profile} ({self.profile_note})" if self.profile_note else self.profile

    def __repr__(self) -> str:
        profile = f"profile {self.profile_text}"
        facts = ", ".join([self.kind, size_text(self.memory), self.driver, *self.features, profile])
        return f"{self.index}: {self.name} ({facts}): {', '.join(self.in_tensorflow) or 'not used'}"


class Devices(list[ListedDevice]):
    """A list, with notes on which device is GPU:0 and why, and on the drivers that failed."""

    def __init__(self, devices: Iterable[ListedDevice], notes: Iterable[str]) -> None:
        super().__init__(devices)
        self.notes = list(notes)

    def __repr__(self) -> str:
        return "\n".join([*map(repr, self), *self.notes])


def devices(fresh: bool = False) -> Devices:
    found, wanted = discovery.survey(fresh), settings().visible_devices
    try:
        chosen = discovery.select(found, wanted)
        notes = [_choice(found, chosen, wanted), *found.problems, *found.too_old]
    except discovery.NoDevice as reason:
        chosen, notes = [], [f"TensorFlow stays on its own CPU device: {reason}"]
    # A card is shown under the driver that is used.
    cards = dict(found.twins)
    used = {cards.get(info, info): info for info in reversed(chosen)}
    shown = [used.get(card, card) for card in found.devices]
    rows = [
        ListedDevice(
            number,
            info.title,
            info.maker or info.vendor,
            f"{info.platform} {info.driver}",
            info.kind,
            info.memory,
            info.features,
            tuple(f"GPU:{k}" for k, x in enumerate(chosen) if cards.get(x, x) == card),
            *_profile(info),
        )
        for number, (card, info) in enumerate(zip(found.devices, shown, strict=True))
    ]
    return Devices(rows, [*notes, *_other_drivers(found, chosen), *_instruction_faults(shown)])


def _profile(info: DeviceInfo) -> tuple[str, str]:
    if forced := settings().profile:
        return forced, "set by ANYGPU_PROFILE"
    if not profile_for(info).is_gpu:
        return "cpu", ""
    name, profile = info.architecture.name, info.architecture.profile
    if name == profile:
        return profile, ""
    return profile, f"nearest to {name}" if name else "unknown architecture"


def _choice(found: discovery.Survey, chosen: Sequence[DeviceInfo], wanted: str | None) -> str:
    if not chosen:
        return f"TensorFlow stays stock, because {discovery.variable()} is {wanted!r}."
    first, *others = chosen
    if wanted is not None:
        why = f"{discovery.variable()} is {wanted!r}"
    elif not others:
        why = "it is the only GPU"
    elif others[0].shares_memory and not first.shares_memory:
        why = "a discrete GPU comes before an integrated one"
    else:
        why = f"no other {first.kind} has more arithmetic speed (lanes times clock)"
    how = " ANYGPU_VISIBLE_DEVICES chooses another, by index or name." * (len(found.devices) > 1)
    return f"GPU:0 is {first.title}, because {why}.{how}"


def _instruction_faults(shown: Sequence[DeviceInfo]) -> Iterator[str]:
    for number, info in enumerate(shown):
        for fault in info.instruction_faults.splitlines():
            yield f"On device {number}, {fault}. Its kernels do without, which may be slower."


def _other_drivers(found: discovery.Survey, chosen: Sequence[DeviceInfo]) -> Iterator[str]:
    for twin, card in found.twins:
        if twin not in chosen:
            yield (
                f"Device {found.devices.index(card)} is also seen through {twin.platform}. "
                f'ANYGPU_VISIBLE_DEVICES="{twin.platform}" uses that driver.'
            )
