"""`anygpu devices`."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict

from anygpu.cli.common import print_table
from anygpu.messages import size_text
from anygpu.runtime.devices import listing

_HEADINGS = (
    "Index",
    "Device",
    "Vendor",
    "Kind",
    "Driver",
    ">Memory",
    "Features",
    "Profile",
    "In TensorFlow",
)


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, for programs")


def run(options: argparse.Namespace) -> int:
    devices = listing.devices(fresh=True)
    if options.json:
        print(json.dumps({"devices": list(map(asdict, devices)), "notes": devices.notes}, indent=2))
        return 0 if devices else 1
    rows = [
        (
            *(x.index, x.name, x.vendor, x.kind, x.driver, size_text(x.memory)),
            " ".join(x.features),
            x.profile_text,
            ", ".join(x.in_tensorflow) or "not used",
        )
        for x in devices
    ]
    if rows:
        print_table(_HEADINGS, rows)
    print(*devices.notes, sep="\n")
    return 0 if devices else 1
