"""`anygpu demo`: run the example script on the device, then on stock TensorFlow."""

from __future__ import annotations

import argparse
import importlib.util
import os
import re
import subprocess
import sys
import tempfile

from anygpu.cli.common import best_device
from anygpu.cli.main import CommandError, positive
from anygpu.examples.texts import UnusableText, read_text

_SCRIPT = "anygpu.examples.characters"


def _printable(line: str) -> str:
    encoding = sys.stdout.encoding or "ascii"
    return line.encode(encoding, "replace").decode(encoding)


def _train(devices: str, arguments: list[str], show: bool) -> float:
    """The script's step time in milliseconds. TensorFlow's log is shown only after a failure."""
    environment = {**os.environ, "ANYGPU_VISIBLE_DEVICES": devices, "PYTHONIOENCODING": "utf-8"}
    command, output = [sys.executable, "-u", "-m", _SCRIPT, *arguments], ""
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=log, encoding="utf-8"
        ) as child:
            for line in child.stdout or ():
                output += line
                if show:
                    print(_printable(line), end="", flush=True)
        log.seek(0)
        lines = log.read().splitlines()
    if child.returncode:
        raise CommandError("\n".join(["the training script failed:", *lines[-15:]]))
    if show and (aside := [x for x in lines if x.startswith("anygpu: not in use")]):
        raise CommandError(aside[0].removeprefix("anygpu: "))
    for line in lines:
        if show and line.startswith("anygpu: ran on the CPU"):
            print(line)
    return float(re.findall(r"^step: ([\d.]+) ms$", output, re.MULTILINE)[-1])


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "text", nargs="?", help="a UTF-8 file; by default Python's reference manual"
    )
    parser.add_argument("--epochs", type=positive, default=3)
    parser.add_argument("--steps", type=positive, default=500, help="batches in an epoch")


def run(options: argparse.Namespace) -> int:
    try:
        read_text(options.text)
    except UnusableText as error:
        raise CommandError(str(error)) from None
    if not all(map(importlib.util.find_spec, ("tensorflow", "keras"))):
        raise CommandError("the demo needs TensorFlow and Keras: pip install tensorflow keras")
    info, devices = best_device()
    kind = "the GPU" if info.is_gpu else "the OpenCL CPU device"
    print(f"Training on {kind}: {info.title} ({info.platform})", flush=True)
    text = [] if options.text is None else ["--", options.text]
    length = ["--epochs", str(options.epochs), "--steps", str(options.steps)]
    ours = _train(devices, [*length, *text], show=True)
    print("Timing the same script on stock TensorFlow...", flush=True)
    length = ["--epochs", "1", "--steps", str(min(options.steps, 20)), "--sample", "0"]
    stock = _train("-1", [*length, *text], show=False)
    print(
        f"Step time: {ours:.1f} ms with anygpu, "
        f"{stock:.1f} ms on TensorFlow's CPU ({stock / ours:.2f}x)"
    )
    return 0
