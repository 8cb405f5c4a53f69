"""The device that a command measures or checks, and the facts about it that a bug report needs."""

from __future__ import annotations

import argparse
import platform
from importlib import metadata
from typing import Any

from anygpu.cli.common import best_device
from anygpu.runtime.device import Device
from anygpu.runtime.devices.info import profile_for
from anygpu.settings import settings


def declare_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def open_device() -> Device:
    info, _ = best_device()
    return Device(info, profile_for(info, settings().profile))


def facts(device: Device) -> dict[str, Any]:
    info = device.info
    return {
        "anygpu": metadata.version("anygpu"),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "device": info.name,
        "is_gpu": info.is_gpu,
        "platform": info.platform,
        "driver": info.driver,
        "compute_units": info.compute_units,
        "megahertz": info.megahertz,
        "memory": info.memory,
        "profile": device.profile.name,
    }


def heading(device: Device) -> str:
    return (
        "anygpu {anygpu}, Python {python}, {system}\n"
        "{device}: {compute_units} compute units, {megahertz} MHz, {gibibytes:.1f} GiB\n"
        "{platform}, driver {driver}, schedules for {profile}"
    ).format(**facts(device), gibibytes=device.info.memory / 2**30)
