"""`anygpu soak`: train for long, and fail if host or device memory keeps growing."""

from __future__ import annotations

import argparse
import importlib.util
import os

from anygpu.cli.common import best_device
from anygpu.cli.main import CommandError, positive
from anygpu.settings import settings
from anygpu.tensorflow.benchmark import soak


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=positive, default=100_000, help="over changing shapes")
    parser.add_argument("--models", type=positive, default=200, help="to build, train and drop")
    parser.add_argument("--stock", action="store_true", help="run without anygpu, to compare")


def run(options: argparse.Namespace) -> int:
    if not all(map(importlib.util.find_spec, ("tensorflow", "keras", "psutil"))):
        raise CommandError("the soak needs more packages: pip install tensorflow keras psutil")
    os.environ["ANYGPU_VISIBLE_DEVICES"] = "-1" if options.stock else best_device()[1]
    os.environ["KERAS_BACKEND"] = "tensorflow"
    settings.cache_clear()
    importlib.import_module("tensorflow").get_logger().setLevel("ERROR")  # each model is a retrace
    from anygpu.tensorflow.loading.startup import plugin

    if plugin is None and not options.stock:
        raise CommandError("TensorFlow did not take the device; `anygpu doctor` says why")
    units: set[str] = set()

    def show(unit: str, done: int, memory: soak.Memory) -> None:
        if unit not in units:
            units.add(unit)
            print(f"{unit + 's':>8} {'host MB':>10} {'tensors kB':>12} {'reserved MB':>12}")
        host, in_use, reserved = (x / soak.MEGABYTE for x in memory)
        print(f"{done:8} {host:10.1f} {in_use * 1024:12.1f} {reserved:12.1f}", flush=True)

    if faults := soak.faults(options.steps, options.models, show):
        raise CommandError("; ".join(faults))
    print("Memory stayed within its limits.")
    return 0
