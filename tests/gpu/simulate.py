"""Runs the self-test's small checks on Oclgrind: `simulate.py PROFILE[,PROFILE...] [WORD...]`.

Oclgrind's own variables choose what it looks for. It writes what it finds to standard error, after
the name of the check. The words "race", "overrun" and "uninitialised" plant that fault instead.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import threading
from dataclasses import replace
from typing import get_args

import numpy as np

from anygpu.compiler import chains
from anygpu.compiler.program import compile_graph
from anygpu.ir.symbolic.sizes import Scope
from anygpu.kernels import kernel
from anygpu.kernels.language import matrix_instructions
from anygpu.kernels.profile import PROFILES, MatrixUnit, plainer
from anygpu.runtime.device import Device
from anygpu.runtime.devices import drivers, info
from anygpu.runtime.selftest import runner
from anygpu.runtime.selftest.checks import CHECKS

LIBRARY = "/usr/lib/oclgrind/liboclgrind-rt-icd.so"

# The check, and a change to the text of its kernels.
FAULTS = {
    "race": ("contraction: few columns", "barrier(CLK_LOCAL_MEM_FENCE);\n  }", "}"),
    "overrun": ("map: transpose", "if (item >= 6030) return;", ""),
    "uninitialised": ("reduce: columns", "float total_0 = 0.0f;", "float total_0 = spare[item];"),
}


# Small sizes never choose these tiles.
LARGE_TILES = [(16, 16, 2, 2, 8, 0), (16, 16, 2, 1, 16, 0), (8, 8, 1, 2, 32, 0)]


class Always(dict):
    def get(self, _):
        return self["choice"]


def variants(name):
    """Profiles, each with the words of the checks that it is for."""
    if name == "plainer":
        return [(x, ["contraction", "reduce"]) for x in plainer(PROFILES["gfx803"])]
    if name == "matrix":
        without_emulation()
        units = [replace(PROFILES["sm86"], matrix=unit) for unit in get_args(MatrixUnit)]
        products = [(x, ["contraction: float16", "transposed bfloat16"]) for x in units[1:]]
        return [*products, (replace(PROFILES["sm86"], tf32=True), ["attention"])]
    if name == "tiles":
        forced = (replace(PROFILES["gfx803"], choices=Always(choice=x)) for x in LARGE_TILES)
        return [(x, ["contraction: ragged", "in vectors", "transposed vectors"]) for x in forced]
    return [(PROFILES[name], [""])]


def without_emulation():
    """The barriers in a matrix instruction's emulation would hide a race in the schedule. This
    stand-in only reads its operands, so its results are wrong and just Oclgrind's reports count."""

    def stand_in(name, unit, dtype, lanes, widths):
        lanes = (f"{x}.s{k}" for x, width in zip("ab", widths, strict=False) for k in range(width))
        return f"#define {name}(a, b, c, registers) (c + (float)({' ^ '.join(lanes)}))"

    matrix_instructions.definition = stand_in
    runner.difference = lambda *_: ""


def plant(old, new):
    def faulty(steps, profile):
        built = kernel.side_by_side(steps, profile)
        source = built.source.replace(old, new)
        source = source.replace(") {\n", ") {\n  __local float spare[256];\n", "spare" in new)
        return replace(built, source=source)

    chains.side_by_side = faulty


def without_freezes(builder):
    """Oclgrind 21.10 computes rubbish for LLVM's `freeze`, which optimised divisions bring.
    Unoptimised code takes it twenty times as long, so each becomes a cast that does nothing.
    It also crashes on a `shufflevector` with unused lanes, so those take lane 0."""
    compile_, build, lock = builder._compile, builder._build, threading.Lock()

    def through(tool, data):
        return subprocess.run([tool], input=data, capture_output=True, check=True).stdout

    def mended(source):
        (binary,) = compile_(source).native.get_info(drivers.opencl().program_info.BINARIES)
        text = through("llvm-dis-14", bytes(binary))
        text = re.sub(rb"= freeze (.+?) (%[\w.]+)", rb"= bitcast \1 \2 to \1", text)
        text = re.sub(rb"shufflevector .*", lambda x: x[0].replace(b"i32 undef", b"i32 0"), text)
        return compile_([builder._handle], [through("llvm-as-14", text)])

    def alone(*arguments):  # two builds at once crash it
        with lock:
            return build(*arguments)

    builder._build = alone
    builder._compile = lambda *x: mended(*x) if len(x) == 1 else compile_(*x)


def with_filled_buffers(device):
    """Oclgrind sizes its record of what is initialised by a buffer's first write, which for the
    shim is one byte, and keeps it after a release. So global memory starts as NaNs, which spoil
    any result that reads them, and is never released."""
    allocate = device.allocate

    def filled(nbytes):
        address = allocate(nbytes)
        device.write(address, np.full(nbytes, 255, np.uint8))
        return address

    device.allocate, device.release = filled, lambda _: None


def passes(check, device, done):
    """Profiles often agree on a small check's kernels, and those run only once."""
    kernels = compile_graph(check.graph(Scope()), device.profile).kernels
    if (key := (check.title, *(x.source for x in kernels))) in done:
        return True
    done.add(key)
    print(f"== {device.profile.name}, {check.title}", file=sys.stderr, flush=True)
    if (outcome := runner.perform(check, device)).status == "failed":
        print(outcome.reason, file=sys.stderr, flush=True)
    return outcome.status != "failed"


def main(names, *words):
    if names == "matrix":  # following such values through the stand-in crashes Oclgrind 21.10
        os.environ.pop("OCLGRIND_UNINITIALIZED", None)
    facts = info.describe(drivers.load([LIBRARY])[0].get_devices()[0], LIBRARY, 0)
    # As a GPU, it gets buffers of its own, whose initialisation Oclgrind can follow.
    device, done, results = Device(replace(facts, is_gpu=True), PROFILES["minimal"]), set(), []
    without_freezes(device.builder)
    with_filled_buffers(device)
    for profile, usual in (x for name in names.split(",") for x in variants(name)):
        device.profile = profile
        for word in words or usual:
            if word in FAULTS:
                word, *change = FAULTS[word]
                plant(*change)
            chosen = (x for x in CHECKS if word in x.title and (x.is_small or word == x.title))
            results += [passes(x, device, done) for x in chosen]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
