"""The kit's script: unpack the wheels, run the parts, and write the report."""

from __future__ import annotations

import argparse
import os
import platform
import re
import signal
import sys
import sysconfig
import tempfile
import time
import zipfile
from importlib import metadata
from pathlib import Path

from cardkit import report, supervisor
from cardkit.manifest import FILE_NAME, ROOT, Manifest
from cardkit.supervisor import GOOD, Part

_OLDEST_NUMPY = (1, 26)
# The function that lists the items, the claim on the time, and the seconds that make a hang.
_PARTS = {
    "machine": ("machine:items", 4, 70),
    "device": ("ours:device", 6, 60),
    "selftest": ("ours:selftest", 15, 45),
    "kernels": ("ours:kernels", 18, 60),
    "steps": ("ours:training_steps", 32, 180),
    "pytorch-kernels": ("pytorch:kernels", 10, 60),
    "pytorch-steps": ("pytorch:training_steps", 15, 90),
}


def _options(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the two reports")
    parser.add_argument("--seconds", type=float, default=540, help="for everything (540)")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS, help="only these")
    options = parser.parse_args()
    if not 0 < options.seconds < float("inf"):
        parser.error("--seconds must be a positive number")
    return options


def _wheels_for_this_python(manifest: Manifest) -> list[str]:
    if (sys.platform, platform.machine()) != ("linux", manifest.machine):
        sys.exit(f"This kit is for Linux on {manifest.machine}.")
    version = sysconfig.get_python_version() + "t" * ("t" in sys.abiflags)
    if version not in manifest.wheels:
        sys.exit(f"This kit is for Python {', '.join(manifest.wheels)}, and this is {version}.")
    try:
        numpy = metadata.version("numpy")
    except metadata.PackageNotFoundError:
        numpy = "none"
    if tuple(map(int, re.findall(r"\d+", numpy)[:2])) < _OLDEST_NUMPY:
        oldest = ".".join(map(str, _OLDEST_NUMPY))
        sys.exit(f"The kit needs NumPy {oldest} or later, and {sys.executable} has {numpy}.")
    return manifest.wheels[version]


def _unpack(wheels: list[str], scratch: Path) -> dict[str, str]:
    """Returns the workers' environment."""
    for name in wheels:
        try:
            with zipfile.ZipFile(ROOT / "wheels" / name) as wheel:
                wheel.extractall(scratch / "packages")
        except (OSError, zipfile.BadZipFile) as error:
            sys.exit(f"Cannot unpack {name}: {error}")
    path = [str(scratch / "packages"), str(ROOT), os.environ.get("PYTHONPATH")]
    return {
        "ANYGPU_CACHE_DIR": str(scratch / "cache"),
        **os.environ,
        "CARDKIT_SCRATCH": str(scratch),
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
    }


def _part(name: str) -> Part:
    listing, weight, item_seconds = _PARTS[name]
    # With -c, the first entry of the path is the current folder, which may hold anything.
    program = "import sys; sys.path[0] = sys.argv.pop(1); import cardkit.worker as w; w.main()"
    command = [sys.executable, "-c", program, str(ROOT), f"cardkit.{listing}"]
    return Part(name, command, weight, item_seconds)


def main(description: str) -> int:
    start, options = time.monotonic(), _options(description)
    if not (ROOT / FILE_NAME).is_file():
        sys.exit(f"{ROOT} has no {FILE_NAME}. A kit is built with tools/build_kit.py.")
    manifest = Manifest.read()
    wheels = _wheels_for_this_python(manifest)
    parts = [_part(name) for name in _PARTS if name in options.parts]

    def save() -> str:
        return report.write(options.out, manifest, parts, time.monotonic() - start)

    def on_result(part: Part, item: str) -> None:
        status = part.results[item]["status"]
        print(f"{time.monotonic() - start:4.0f} s  {part.name}: {item}: {status}", file=sys.stderr)
        save()  # a driver may take the whole machine down

    try:
        save()
    except OSError as error:
        sys.exit(f"Cannot write the reports in {options.out}: {error.strerror}")
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="anygpu-kit-", ignore_cleanup_errors=True) as scratch:
        variables = _unpack(wheels, Path(scratch))
        try:
            supervisor.run_all(parts, start + options.seconds, variables, on_result)
        except KeyboardInterrupt:
            print("Interrupted. The reports have what was measured so far.", file=sys.stderr)
    print(save().encode("ascii", "replace").decode())
    print(f"Wrote {options.out / report.NAME}.md and .json", file=sys.stderr)
    return int(any(x["status"] not in GOOD for part in parts for x in part.results.values()))
