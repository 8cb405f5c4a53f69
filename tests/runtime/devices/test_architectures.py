"""The profile and the count of units, from the names and figures that `clinfo` prints."""

from __future__ import annotations

import pytest
from hypothesis import given, strategies

from anygpu.kernels.profile import PROFILES
from anygpu.runtime.devices.architectures import identify, intel_version
from anygpu.runtime.devices.info import DeviceInfo, profile_for

APP = ("AMD Accelerated Parallel Processing", "Advanced Micro Devices, Inc.")
NEO = ("Intel(R) OpenCL Graphics", "Intel(R) Corporation")
CUDA = ("NVIDIA CUDA", "NVIDIA Corporation")
RADEONSI, IRIS, ON12 = ("rusticl", "AMD"), ("rusticl", "Intel"), ("OpenCLOn12", "Microsoft")

# The driver, name, hardware version and units as reported; then architecture, profile and units.
CARDS = [
    (APP, "Ellesmere", "", 36, "gfx803", "gfx803", 36),
    (APP, "Hawaii", "", 44, "gfx700", "gfx803", 44),
    (APP, "gfx900:xnack-", "", 64, "gfx900", "gfx900", 64),
    (APP, "gfx906:sramecc+:xnack-", "", 60, "gfx906", "gfx900", 60),
    (APP, "gfx90c:xnack-", "", 8, "gfx90c", "gfx900", 8),
    (APP, "gfx942:sramecc+:xnack-", "", 304, "gfx942", "gfx900", 304),
    (APP, "gfx1010:xnack-", "", 18, "gfx1010", "gfx1010", 36),
    (APP, "gfx1030", "", 36, "gfx1030", "gfx1030", 72),
    (APP, "gfx1032", "", 14, "gfx1032", "gfx1030", 28),
    (APP, "gfx1100", "", 48, "gfx1100", "gfx1100", 96),
    (APP, "gfx1151", "", 20, "gfx1151", "gfx1100", 40),
    (APP, "gfx1201", "", 32, "gfx1201", "gfx1201", 64),
    (APP, "gfx1310", "", 48, "gfx1310", "gfx1201", 96),
    (APP, "Cayman", "", 24, "", "gfx803", 24),
    (RADEONSI, "AMD Radeon RX 570 Series (radeonsi, polaris10)", "", 32, "gfx803", "gfx803", 32),
    (RADEONSI, "AMD Radeon Vega 3 Graphics (radeonsi, raven2, ACO)", "", 3, "gfx909", "gfx900", 3),
    (RADEONSI, "AMD Radeon RX 6800 (SIENNA_CICHLID, DRM 3.42)", "", 60, "gfx1030", "gfx1030", 60),
    (RADEONSI, "AMD Radeon RX 7700S (radeonsi, navi33, ACO)", "", 32, "gfx1102", "gfx1100", 32),
    (RADEONSI, "AMD Radeon Graphics (radeonsi, gfx1103_r1, ACO)", "", 12, "gfx1103", "gfx1100", 12),
    (RADEONSI, "AMD Radeon RX 9070 XT (radeonsi, gfx1201, ACO)", "", 64, "gfx1201", "gfx1201", 64),
    (("Apple", "AMD"), "AMD Radeon Pro 5500M Compute Engine", "", 24, "gfx1010", "gfx1010", 24),
    (ON12, "AMD Radeon RX 6800 XT", "", 1, "gfx1030", "gfx1030", 72),
    (NEO, "Intel(R) HD Graphics 620", "", 24, "gen9", "gen9", 3),
    (NEO, "Intel(R) UHD Graphics 630", "9.2", 23, "gen9", "gen9", 3),
    (NEO, "Intel(R) Gen9 HD Graphics NEO", "", 24, "gen9", "gen9", 3),
    (NEO, "Intel(R) Iris(R) Plus Graphics", "11.0", 64, "gen11", "gen9", 8),
    (NEO, "Intel(R) Iris(R) Xe Graphics", "", 96, "gen12", "gen12", 6),
    (NEO, "Intel(R) Graphics [0x46a6]", "", 96, "gen12", "gen12", 6),
    (NEO, "Intel(R) UHD Graphics 770", "12.2", 32, "gen12", "gen12", 2),
    (NEO, "Intel(R) Arc(TM) A770 Graphics", "12.55", 512, "dg2", "dg2", 32),
    (NEO, "Intel(R) Arc(TM) A380 Graphics", "", 128, "dg2", "dg2", 8),
    (NEO, "Intel(R) Arc(TM) Graphics", "12.71", 128, "Xe-LPG", "dg2", 8),
    (NEO, "Intel(R) Data Center GPU Max 1100", "12.60", 448, "Xe-HPC", "dg2", 56),
    (NEO, "Intel(R) Graphics [0xe20b]", "20.1", 160, "Xe2", "dg2", 20),
    (IRIS, "Mesa Intel(R) Xe Graphics (TGL GT2)", "", 6, "gen12", "gen12", 6),
    (CUDA, "GeForce GTX 1050", "6.1", 5, "sm61", "sm61", 5),
    (CUDA, "NVIDIA GeForce GTX 960", "5.2", 8, "sm52", "sm61", 8),
    (CUDA, "Tesla T4", "7.5", 40, "sm75", "sm75", 40),
    (CUDA, "NVIDIA GeForce RTX 3060", "8.6", 28, "sm86", "sm86", 28),
    (CUDA, "NVIDIA GeForce RTX 4070", "8.9", 46, "sm89", "sm86", 46),
    (CUDA, "NVIDIA H100 80GB HBM3", "9.0", 132, "sm90", "sm86", 132),
    (CUDA, "NVIDIA GeForce RTX 5090", "12.0", 170, "sm120", "sm120", 170),
    (ON12, "NVIDIA GeForce RTX 2060", "", 1, "sm75", "sm75", 30),
    (("Apple", "Apple"), "Apple M1", "", 8, "", "minimal", 8),
]  # fmt: skip


@pytest.mark.parametrize("row", CARDS, ids=lambda row: row[1])
def test_a_card_gets_its_profile_and_its_own_size(row):
    (platform, vendor), name, version, units, *expected = row
    info = DeviceInfo(
        library="", platform=platform, position=0, name=name, vendor=vendor, driver="",
        is_gpu=True, shares_memory=False, compute_units=units, megahertz=1000, memory=1 << 30,
        largest_allocation=1 << 28, local_bytes=32 << 10, largest_group=256, vector_width=1,
        extensions="", rounds_division=False, hardware_version=version,
    )  # fmt: skip
    profile = profile_for(info)
    found = [info.architecture.name, profile.name.removeprefix("like "), profile.compute_units]
    assert found == expected


def test_every_profile_is_some_cards():
    assert {row[5] for row in CARDS} == set(PROFILES)


@pytest.mark.parametrize(
    ("word", "version"),
    [
        (0x030DC008, (12, 55)),
        (0x05004000, (20, 1)),
        (0x90000, (9, 0)),
        (0xC0000, (12, 0)),
        (0xC0701, (12, 55)),
    ],
)
def test_both_encodings_of_intels_version(word, version):
    assert intel_version(word) == version


@given(
    strategies.sampled_from(["AMD", "Intel", "NVIDIA", "Qualcomm", ""]),
    strategies.text() | strategies.from_regex(r"gfx\w{0,6}"),
    strategies.just("") | strategies.from_regex(r"[0-9]{1,3}\.[0-9]{1,3}", fullmatch=True),
)
def test_any_device_gets_a_profile(maker, name, version):
    assert identify(maker, name, version).profile in PROFILES
