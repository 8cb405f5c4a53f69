"""Which card comes first, on what real drivers report for real cards."""

from __future__ import annotations

from dataclasses import replace
from types import SimpleNamespace

import pytest

import anygpu
from anygpu.runtime.devices import discovery, drivers
from anygpu.runtime.devices.info import describe

AMD, INTEL, NVIDIA = "Advanced Micro Devices, Inc.", "Intel(R) Corporation", "NVIDIA Corporation"
APP, NEO = "AMD Accelerated Parallel Processing", "Intel(R) OpenCL Graphics"


def listed(platform, name, vendor, units, megahertz, unified=False, board="", bus=None, kind=4):
    device = SimpleNamespace(
        platform=SimpleNamespace(name=platform), name=name, vendor=vendor, driver_version="1",
        type=kind, host_unified_memory=unified, max_compute_units=units,
        max_clock_frequency=megahertz, global_mem_size=4 << 30, max_mem_alloc_size=1 << 30,
        local_mem_size=32 << 10, max_work_group_size=256, native_vector_width_float=1,
        extensions="cl_khr_fp64 " + "cl_amd_device_attribute_query" * bool(board),
        single_fp_config=0, board_name_amd=board,
    )  # fmt: skip
    if bus is not None:
        device.topology_amd = SimpleNamespace(bus=bus, device=0)
    return describe(device, platform, bus or 0)


HD620 = listed(NEO, "Intel(R) HD Graphics 620", INTEL, 24, 1050, unified=True)
IRIS_XE = listed(NEO, "Intel(R) Iris(R) Xe Graphics", INTEL, 96, 1300, unified=True)
ARC = listed(NEO, "Intel(R) Arc(TM) A380 Graphics", INTEL, 128, 2000)
RX560 = listed(APP, "Baffin", AMD, 16, 1275, board="Radeon RX 560 Series", bus=1)
VEGA11 = listed(APP, "gfx902:xnack-", AMD, 11, 1400, board="AMD Radeon Vega 11 Graphics", bus=9)
VEGA8_MESA = listed("rusticl", "AMD Radeon Vega 8 Graphics (radeonsi, raven, ACO)", "AMD", 8, 1100)
RX580 = listed(APP, "gfx803", AMD, 36, 1340, board="Radeon RX 580 Series", bus=3)
SECOND_RX580 = listed(APP, "gfx803", AMD, 36, 1340, board="Radeon RX 580 Series", bus=4)
MESA_NAME = "AMD Radeon RX 580 Series (radeonsi, polaris10, LLVM 15.0.7, DRM 3.49, 6.1.0)"
RX580_MESA, SECOND_MESA = (listed("rusticl", MESA_NAME, "AMD", 36, 1340, bus=k) for k in (0, 1))
RX5700 = listed(APP, "gfx1010:xnack-", AMD, 18, 1725, board="AMD Radeon RX 5700", bus=5)
RX6600_MESA = listed("rusticl", "AMD Radeon RX 6600 (radeonsi, navi23, ACO)", "AMD", 28, 2491)
B580 = listed(NEO, "Intel(R) Arc(TM) B580 Graphics", INTEL, 160, 2850)
RTX2060 = listed("NVIDIA CUDA", "NVIDIA GeForce RTX 2060", NVIDIA, 30, 1680)
GT710 = listed("NVIDIA CUDA", "GeForce GT 710", NVIDIA, 1, 954)
WARP = listed("OpenCLOn12", "Microsoft Basic Render Driver", "Microsoft", 1, 12)
CPU = listed("Intel(R) OpenCL", "Intel(R) Core(TM) i5-7200U", INTEL, 4, 2500, True, kind=2)


@pytest.fixture
def plug_in(monkeypatch, setenv):
    def these(*infos, **variables):
        setenv(**{"ANYGPU_VISIBLE_DEVICES": None, **variables})
        monkeypatch.setattr(drivers, "installed", lambda: ["mock"])
        monkeypatch.setattr(discovery, "_answer", lambda *_: discovery.Answer(infos))
        return anygpu.devices()

    return these


@pytest.mark.parametrize(
    ("cards", "expected", "why"),
    [
        ([HD620, RX560, CPU], [RX560, HD620], "a discrete GPU comes before an integrated one"),
        ([VEGA11, GT710], [GT710, VEGA11], "a discrete GPU comes before an integrated one"),
        ([VEGA8_MESA, RX560], [RX560, VEGA8_MESA], "a discrete GPU comes before"),
        ([VEGA11, CPU], [VEGA11], "it is the only GPU"),
        ([IRIS_XE, ARC], [ARC, IRIS_XE], "a discrete GPU comes before"),
        ([RX560, RX580, RX5700], [RX5700, RX580, RX560], "more arithmetic speed"),
        ([RX580_MESA, RX580], [RX580], "it is the only GPU"),
        ([RX580_MESA, RX560], [RX580_MESA, RX560], "more arithmetic speed"),
        ([RX5700, RX6600_MESA, B580], [B580, RX6600_MESA, RX5700], "more arithmetic speed"),
        ([RTX2060, RX5700, RX580], [RX5700, RTX2060, RX580], "more arithmetic speed"),
        ([WARP, HD620], [HD620], "it is the only GPU"),
    ],
)
@pytest.mark.parametrize("direction", [1, -1])
def test_the_order_and_its_reason(plug_in, cards, expected, why, direction):
    shown = plug_in(*cards[::direction])
    assert discovery.select(discovery.survey(), None) == expected
    assert [x.name for x in shown if x.in_tensorflow] == [x.title for x in expected]
    assert shown.notes[0].startswith(f"GPU:0 is {expected[0].title}, because")
    assert why in shown.notes[0]


def test_two_equal_cards_under_two_drivers_are_two(plug_in):
    shown = plug_in(RX580_MESA, SECOND_MESA, RX580, SECOND_RX580)
    assert [x.driver for x in shown] == [f"{APP} 1"] * 2


@pytest.mark.parametrize(
    "cards", [[RX580], [RX580, SECOND_RX580], [RX580_MESA, SECOND_MESA], [HD620, CPU]]
)
def test_two_copies_of_a_driver_show_each_device_once(plug_in, cards):
    shown = plug_in(*cards, *(replace(x, library="an older copy", driver="0") for x in cards))
    assert list(discovery.survey().devices) == cards
    assert "also seen" not in repr(shown)


@pytest.mark.parametrize(
    ("card", "variables", "text"),
    [
        (RX5700, {}, "gfx1010"),
        (RX6600_MESA, {}, "gfx1030 (nearest to gfx1032)"),
        (GT710, {}, "sm61 (unknown architecture)"),
        (CPU, {}, "cpu"),
        (HD620, {"ANYGPU_PROFILE": "sm86"}, "sm86 (set by ANYGPU_PROFILE)"),
    ],
)
def test_the_list_names_the_profile(plug_in, card, variables, text):
    assert [x.profile_text for x in plug_in(card, **variables)] == [text]


def test_a_cards_other_driver_can_be_chosen(plug_in):
    assert 'ANYGPU_VISIBLE_DEVICES="rusticl" uses that driver' in repr(plug_in(RX580, RX580_MESA))
    (card,) = plug_in(RX580, RX580_MESA, ANYGPU_VISIBLE_DEVICES="rusticl")
    assert (card.driver, card.in_tensorflow) == ("rusticl 1", ("GPU:0",))


@pytest.mark.parametrize(
    "variables",
    [
        {"ANYGPU_VISIBLE_DEVICES": '"HD Graphics 620" '},
        {"ANYGPU_VISIBLE_DEVICES": " 'INTEL'"},
        {"ANYGPU_VISIBLE_DEVICES ": " 1 , -1"},
        {"DML_VISIBLE_DEVICES": '"1"'},
    ],
)
def test_a_choice_as_windows_users_type_it(plug_in, variables):
    shown = plug_in(HD620, RX560, CPU, **variables)
    assert [x.in_tensorflow for x in shown] == [(), ("GPU:0",), ()]
    assert f"because {next(iter(variables)).strip()} is" in shown.notes[0]


def test_the_list_reads_well(plug_in):
    first, second, note = repr(plug_in(HD620, RX560)).splitlines()
    facts = f"discrete GPU, 4.0 GiB, {APP} 1, fp64, profile gfx803"
    assert first == f"0: Radeon RX 560 Series ({facts}): GPU:0"
    assert second.startswith("1: Intel(R) HD Graphics 620 (integrated GPU")
    assert "ANYGPU_VISIBLE_DEVICES chooses another" in note
    wrong = repr(plug_in(HD620, RX560, ANYGPU_VISIBLE_DEVICES="geforce"))
    assert "the choices are 0 (Radeon RX 560 Series), 1 (Intel(R) HD Graphics 620)" in wrong
