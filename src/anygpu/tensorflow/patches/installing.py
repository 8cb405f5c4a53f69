"""Applying each patch when its module is imported, and keeping a record of what became of it."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType

import wrapt

from anygpu.messages import say
from anygpu.runtime.devices.info import DeviceInfo
from anygpu.settings import Log, settings
from anygpu.tensorflow.patches import required, speed
from anygpu.tensorflow.patches.required.logical_devices import Repeat
from anygpu.tensorflow.patches.speed import catalog, hashes
from anygpu.tensorflow.patches.targets import Replacement


class Patches:
    def __init__(self) -> None:
        self.failed: list[str] = []  # the modules whose required patches found no target
        self.replaced: dict[str, list[Replacement]] = {}  # by the name of the speed patch
        self.skipped: list[str] = []  # a sentence for each speed patch that stepped aside

    def install(self, devices: Sequence[DeviceInfo], repeat: Repeat) -> None:
        """A patch whose module is already imported applies now."""
        for name, patch in required.patches(devices, repeat):
            wrapt.register_post_import_hook(functools.partial(self.apply_required, patch), name)
        if not settings().speed_patches:
            self.skipped.append(catalog.SWITCHED_OFF)
            return
        for entry in catalog.PATCHES:
            hook = functools.partial(self.apply_speed, entry)
            wrapt.register_post_import_hook(hook, entry.module)

    def apply_required(self, patch: Callable[[ModuleType], None], module: ModuleType) -> None:
        try:
            patch(module)
        except Exception as error:  # whatever has moved, the import must go on
            self.failed.append(module.__name__)
            say(f"cannot adapt {module.__name__}, so some models may fail: {error}")

    def apply_speed(self, patch: catalog.SpeedPatch, module: ModuleType) -> None:
        try:
            if not hashes.is_known(patch):
                self._skip(patch.off_because(catalog.UNKNOWN_SOURCE))
                return
            file, function = patch.function.split(".")
            make = getattr(importlib.import_module(f"{speed.__name__}.{file}"), function)
            replacements: list[Replacement] = list(make(module))
        except Exception as error:
            self._skip(patch.off_because(f"it failed with {error!r}"))
            return
        for replacement in replacements:
            setattr(replacement.owner, replacement.name, replacement.ours)
        self.replaced[patch.name] = replacements

    def _skip(self, sentence: str) -> None:
        self.skipped.append(sentence)
        say(sentence, Log.BUILDS)
