"""The list of commands.

The module `anygpu.cli.NAME` has `run(options) -> int`, and `declare(parser)` if the command takes
arguments; `spell_out(arguments)` may rewrite those first. Only the chosen
command's module is imported, which keeps start-up quick.
"""

from __future__ import annotations

import argparse
import importlib
import io
import sys
from collections.abc import Sequence
from importlib import metadata

from anygpu.analysis.errors import AnalysisError
from anygpu.messages import say
from anygpu.settings import Log, SettingError

_COMMANDS = {
    "devices": "list and test the OpenCL devices",
    "doctor": "check the installation, and name the fix for each fault",
    "run": "run a script, and report what ran where and what it cost",
    "demo": "teach an LSTM to write like a text, and time it beside stock TensorFlow",
    "selftest": "check every kernel family against NumPy on the device",
    "bench": "time kernels against the device's peaks, CLBlast and TensorFlow",
    "ops": "list the ops that run on the device, with their types",
    "soak": "train for long over changing shapes and models, and watch memory",
    "cache": "show or clear the kernel cache",
    "tune": "search for the fastest schedules of a script's largest products",
    "step": "time a saved training step, and check it against NumPy",
    "inspect": "for developers: compile kernels for GPUs offline, and estimate their time",
}


class CommandError(Exception):
    """Something that the user can mend. It is shown as one line."""


def positive(text: str) -> int:
    """An argument type."""
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("anygpu", description="TensorFlow on any OpenCL device.")
    parser.add_argument("--version", action="version", version=metadata.version("anygpu"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in arguments[:1]:
            module = importlib.import_module(f"anygpu.cli.{name}")
            if hasattr(module, "declare"):
                module.declare(command)
            if hasattr(module, "spell_out"):
                arguments = [name, *module.spell_out(arguments[1:])]
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    # On Windows a pipe has a legacy code page, which may lack a letter of a path or of a name.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors != "replace":
        sys.stdout.reconfigure(errors="replace")
    options = _parse(sys.argv[1:] if arguments is None else arguments)
    from anygpu.runtime.device import DeviceError
    from anygpu.runtime.devices.discovery import NoDevice

    try:
        return int(importlib.import_module(f"anygpu.cli.{options.command}").run(options))
    except (AnalysisError, CommandError, DeviceError, NoDevice, SettingError) as error:
        say(str(error), Log.SILENT)
        return 1
    except KeyboardInterrupt:
        return 130
