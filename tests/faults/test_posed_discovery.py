"""Discovery of the cards that the layer poses as, each listed and self-tested by a real probe."""

from __future__ import annotations

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import anygpu
from anygpu.runtime.builds import Builder
from anygpu.runtime.devices import discovery, drivers, linux
from anygpu.runtime.devices.info import profile_for
from faults import cards


@pytest.fixture
def pose(layer, setenv, device):
    """`device` is opened first, so that this process's own loader never sees the layer."""

    def as_card(card, **habits):
        setenv(**{**cards.posing(card, layer, **habits), "ANYGPU_VISIBLE_DEVICES": None})

    return as_card


def unnamed(card):
    """Only the vendor's query can then tell the architecture."""
    return replace(card, name=f"{card.vendor} Graphics")


@pytest.mark.parametrize(
    ("card", "profile", "units"),
    [
        (cards.RX_580, "gfx803", 36),
        (cards.RYZEN_APU, "gfx900 (nearest to gfx90c)", 8),
        (unnamed(cards.HD_620), "gen9", 3),
        (unnamed(cards.ARC_A770), "dg2", 32),
        (unnamed(cards.RTX_3060), "sm86", 28),
    ],
    ids=cards.CARDS,
)
def test_a_card_that_is_listed_twice_is_one_gpu_with_its_own_profile(pose, card, profile, units):
    pose(card, is_listed_twice=True)
    (shown,), (info,) = anygpu.devices(), discovery.survey().devices
    assert (shown.in_tensorflow, shown.profile_text) == (("GPU:0",), profile)
    assert profile_for(info).compute_units == units


def test_nvidia_in_a_container_without_an_icd_file(pose, device, setenv, monkeypatch, tmp_path):
    pose(cards.RTX_3060)
    library = tmp_path / "usr/lib64/libnvidia-opencl.so.1"
    library.parent.mkdir(parents=True)
    # The runtime finds its files beside itself, so this library only links it.
    runtime = Path(linux.locate(device.info.library) or device.info.library)
    linking = [f"-Wl,--no-as-needed,-rpath,{runtime.parent}", runtime]
    subprocess.run(["cc", "-shared", *linking, "-o", library], check=True)
    setenv(OCL_ICD_VENDORS=None)
    monkeypatch.setattr(linux, "ROOT", tmp_path)
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(drivers, "_from_cpu_extra", list)
    (info,) = discovery.select(discovery.survey(), None)
    assert (info.name, info.library) == ("NVIDIA GeForce RTX 3060", str(library))


def test_a_device_of_opencl_1_1_is_skipped_with_the_reason(pose):
    pose(cards.CLOVER)
    found = discovery.survey()
    assert not found.devices and not found.problems
    with pytest.raises(discovery.NoDevice, match=r"only OpenCL 1.1, and anygpu needs 1.2.*23\.1"):
        discovery.select(found, None)


@pytest.mark.parametrize(("vendor", "flushes"), [("Intel", False), ("NVIDIA", True)])
def test_intels_gpus_are_not_asked_to_flush_denormals(device, vendor, flushes):
    info = replace(device.info, is_gpu=True, name="", vendor=vendor)
    builder = Builder(device.context, device.handle, info)
    assert (b"-cl-denorms-are-zero" in builder._options) == flushes
