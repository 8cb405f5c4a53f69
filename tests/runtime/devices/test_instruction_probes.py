"""Special instructions are used only where a child process has seen them work."""

from __future__ import annotations

from dataclasses import replace

import pytest

import anygpu
from anygpu.kernels.language import subgroups
from anygpu.runtime.device import Device, DeviceError
from anygpu.runtime.devices import discovery, drivers, instruction_probes
from anygpu.runtime.devices.discovery import Answer
from anygpu.runtime.devices.info import profile_for
from anygpu.runtime.selftest.instructions import INSTRUCTIONS

# Goes before the child's program: instructions whose probes run the given statements.
MOCK = """
import os, time
from anygpu.runtime import device
from anygpu.runtime.selftest import instructions
device.Device = lambda info, profile: None
instructions.INSTRUCTIONS = [
    instructions.Instruction(name, name[:3], bool, lambda _, text=text: exec(text))
    for name, text in {table!r}.items()
]
"""


@pytest.fixture
def survey(device, monkeypatch, setenv, tmp_path):
    """Of a machine with one card, whose instructions do what the keywords say."""
    card = replace(device.info, is_gpu=True, name="GeForce RTX 3060", vendor="NVIDIA")
    setenv(ANYGPU_CACHE_DIR=tmp_path, ANYGPU_VISIBLE_DEVICES=None)
    monkeypatch.setattr(drivers, "installed", lambda: ["mock"])
    monkeypatch.setattr(discovery, "_probe", lambda _: Answer((card,)))
    program = instruction_probes._PROGRAM

    def look(fresh=False, **table):
        monkeypatch.setattr(instruction_probes, "_PROGRAM", MOCK.format(table=table) + program)
        (info,) = discovery.survey(fresh).devices
        return info

    return look


def test_a_crash_or_a_wrong_result_costs_only_that_instruction(survey, monkeypatch):
    monkeypatch.setattr(discovery, "_GOOD_SECONDS", 0)
    info = survey(shuffle_a="os.abort()", shuffle_b="", shuffle_c="", mma80="assert 0, 'wrong'")
    assert (profile_for(info).subgroups, profile_for(info).matrix) == (True, None)
    (shown,) = listed = anygpu.devices()
    assert [x for x in shown.features if not x.startswith("fp")] == ["shuffle_b"]
    assert "shuffle_a failed its probe: its driver crashed" in listed.notes[-2]
    assert "mma80 failed its probe: wrong" in listed.notes[-1]
    assert survey(mma80="") == info  # remembered, although the driver's answer has expired
    again = profile_for(survey(fresh=True, mma80=""))
    assert (again.subgroups, again.matrix) == (False, "mma80")


@pytest.mark.slow
def test_a_probe_that_hangs_is_given_up(survey, monkeypatch):
    monkeypatch.setattr(instruction_probes, "SECONDS", 8)
    info = survey(shuffle_a="time.sleep(999)", mma80="")
    assert info.instructions == "mma80"
    assert info.instruction_faults.endswith("gave no answer in 8 s")


def opened_with(device, name):
    """The CPU runtime as one of Intel's GPUs, and the instruction's probe."""
    if "cl_intel_required_subgroup_size" not in device.info.extensions:
        pytest.skip("needs Intel's CPU runtime")
    (instruction,) = [x for x in INSTRUCTIONS if x.name == name]
    info = replace(device.info, instructions=name)
    # A wave that is wider than the processor's vectors would go through local memory.
    profile = replace(profile_for(info, "gen9"), simd_width=profile_for(info).simd_width)
    return Device(info, profile), instruction.probe


@pytest.mark.parametrize("name", ["shuffle_intel", "shuffle_cl3", "shuffle_cl2"])
def test_the_real_shuffles_of_the_cpu_runtime_pass(device, name):
    opened, probe = opened_with(device, name)
    probe(opened)


def test_a_shuffle_that_reads_the_wrong_lane_fails(device, monkeypatch):
    opened, probe = opened_with(device, "shuffle_intel")
    spoiled = subgroups._SHUFFLE.replace("shuffle(word, lane)", "shuffle(word, lane & 3)")
    monkeypatch.setattr(subgroups, "_SHUFFLE", spoiled)
    with pytest.raises(DeviceError, match="elements are wrong"):
        probe(opened)
