"""The second stage of loading, which runs inside `import tensorflow` and never lets that fail."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from typing import TYPE_CHECKING, Any

from anygpu.messages import say
from anygpu.settings import SettingError, settings
from anygpu.tensorflow.loading import neighbours

if TYPE_CHECKING:
    from anygpu.tensorflow.loading.plugin import Plugin
    from anygpu.tensorflow.patches.installing import Patches


@dataclass
class Status:
    """What became of anygpu in this process."""

    has_started: bool = False  # TensorFlow finds the stub once for each spelling of its folder
    absence: str = "TensorFlow did not find it in tensorflow-plugins"  # empty once it is in use
    patches: Patches | None = None


# A process has one TensorFlow, which calls in from C. These are set during its import.
status = Status()
plugin: Plugin | None = None


def keep_stock() -> None:
    """Call this before importing TensorFlow to leave it as it is, in silence."""
    status.has_started = True


class _StandAside(Exception):
    pass


def arm() -> None:
    """What the stub in `tensorflow-plugins/` calls."""
    _after_plugins_load(_start)


def _after_plugins_load(action: Callable[[], bool]) -> None:
    """Loading the device from inside the stub would deadlock; this is TensorFlow's next call.

    That call lists the devices, which starts CUDA before a script can choose its cards. So it is
    made only if `action` says that a plugin needs it. This is not in `patches`, which a release
    that anygpu does not support may fail to import.
    """
    from tensorflow.python.eager import context

    original = context.Context.reinitialize_physical_devices

    def once(self: Any) -> None:
        context.Context.reinitialize_physical_devices = original
        if action():
            original(self)

    context.Context.reinitialize_physical_devices = once


def _start() -> bool:
    """Returns whether any plugin, ours or another, may have added devices."""
    from anygpu.runtime.devices.discovery import NoDevice

    try:
        if not status.has_started:
            status.has_started = True
            _load()
    except (_StandAside, NoDevice, SettingError) as reason:
        _stand_aside(str(reason))
    except Exception as error:
        _stand_aside(f"it failed to start: {error!r}")
    return plugin is not None or bool(neighbours.device_plugins())


def _stand_aside(reason: str) -> None:
    from anygpu.reports import handover, report

    status.absence = reason
    say(f"not in use: {reason}")
    handover.write(report.Report(not_in_use=reason, is_complete=True))


def _version() -> str:
    from tensorflow.python.framework import versions

    return str(versions.__version__)


def _cuda_is_installed() -> bool:
    """Asking CUDA itself would start it. TensorFlow needs both its driver and cuDNN."""

    def loads(library: str) -> bool:
        try:
            ctypes.CDLL(library)
        except OSError:
            return False
        return True

    if not loads("libcuda.so.1"):
        return False
    names = (str(package.name).lower().replace("_", "-") for package in metadata.distributions())
    return any(name.startswith("nvidia-cudnn") for name in names) or loads("libcudnn.so.9")


def _load() -> None:
    global plugin
    if not neighbours.is_supported(given := _version()):
        raise _StandAside(f"it needs TensorFlow {neighbours.releases_text()}, and this is {given}")

    from anygpu.runtime.devices import discovery
    from anygpu.runtime.devices.info import profile_for
    from anygpu.tensorflow.api import internals

    wanted, forced = settings().visible_devices, settings().profile
    if wanted is not None and not discovery.words_of(wanted):
        raise _StandAside(f"the visible devices are set to {wanted!r}")
    if others := neighbours.device_plugins():
        raise _StandAside(f"another device plugin is installed: {', '.join(map(str, others))}")
    if wanted is None and internals.is_rocm_build():
        raise _StandAside("this TensorFlow is built for ROCm, and drives the GPU itself")
    if wanted is None and internals.is_cuda_build() and _cuda_is_installed():
        raise _StandAside(
            "TensorFlow has CUDA here; set ANYGPU_VISIBLE_DEVICES to use anygpu anyway"
        )
    found = discovery.survey()
    infos = discovery.select(found, wanted)
    profiles = [profile_for(info, forced) for info in infos]

    from anygpu.runtime import native
    from anygpu.tensorflow.api import capi
    from anygpu.tensorflow.diagnostics import reporting
    from anygpu.tensorflow.loading import registration
    from anygpu.tensorflow.loading.plugin import Plugin
    from anygpu.tensorflow.lowerings import switches
    from anygpu.tensorflow.patches.installing import Patches

    native.bind(native.lib.ag_bind_tensorflow, capi.function_address)
    started, patches = Plugin(infos, profiles), Patches()
    kernels = registration.prepare()
    started.connect()
    if settings().report_dir:
        reporting.report_this_process(patches.skipped)
    internals.load_device_library(str(native.LIBRARY))
    registration.register(kernels)
    patches.install(started.infos, started.repeat_device)
    internals.set_defaults()
    native.lib.ag_drop_false_alarms(capi.LOGGING_LIBRARY.encode())
    plugin, status.patches, status.absence = started, patches, ""
    chosen = [f"GPU:{k} is {info.title} ({info.platform})" for k, info in enumerate(infos)]
    say("; ".join([*chosen, *[f"scheduling as for {forced}"] * bool(forced), *found.problems]))
    for mistake in switches.mistakes({kernel.op for kernel in kernels}):
        say(mistake)
