"""Finding, ranking and choosing devices."""

from __future__ import annotations

from dataclasses import asdict, replace

import pytest

from anygpu.runtime.devices import discovery, drivers
from anygpu.runtime.devices.children import run_python
from anygpu.runtime.devices.discovery import Answer, NoDevice, Survey
from anygpu.runtime.devices.info import profile_for


@pytest.fixture
def machine(device, monkeypatch):
    """The survey of a computer with three GPUs."""

    def gpu(name, vendor, units, shares_memory=False):
        facts = {"compute_units": units, "shares_memory": shares_memory, "megahertz": 1000}
        return replace(device.info, name=name, vendor=vendor, platform="", is_gpu=True, **facts)

    listed = [
        replace(device.info, name="Xeon", vendor="", platform=""),
        gpu("HD 620", "Intel", 24, shares_memory=True),
        gpu("GTX 1050", "NVIDIA Corporation", 5),
        gpu("Radeon RX 580", "Advanced Micro Devices, Inc.", 36),
    ]
    monkeypatch.setattr(drivers, "installed", lambda: ["mock"])
    monkeypatch.setattr(discovery, "_answer", lambda *_: Answer(tuple(listed)))
    return discovery.survey()


@pytest.mark.parametrize(
    ("wanted", "names"),
    [
        (None, ["Radeon RX 580", "GTX 1050", "HD 620"]),
        ("1,0", ["GTX 1050", "Radeon RX 580"]),
        ("0,radeon, 580", ["Radeon RX 580"]),
        ("NVIDIA,cpu", ["GTX 1050", "Xeon"]),
        ("cpu,cpu", ["Xeon", "Xeon"]),
        ("2,-1,0", ["HD 620"]),
        ("", []),
    ],
)
def test_choosing(machine, wanted, names):
    assert [x.name for x in discovery.select(machine, wanted)] == names


@pytest.mark.parametrize("wanted", ["5", "vega"])
def test_a_wrong_choice_lists_the_right_ones(machine, wanted):
    with pytest.raises(NoDevice, match=r"the choices are 0 \(Radeon RX 580\), 1"):
        discovery.select(machine, wanted)


def test_the_cpu_is_not_chosen_unasked(device):
    with pytest.raises(NoDevice, match="set ANYGPU_VISIBLE_DEVICES=cpu"):
        discovery.select(Survey((device.info,), ()), None)


def test_a_gpu_is_scheduled_like_its_family_within_its_limits(machine):
    names = [profile_for(x).name for x in machine.devices]
    assert names == ["like gfx803", "like sm61", "like gen9", "cpu"]
    small = profile_for(replace(machine.devices[0], largest_group=192, extensions=""))
    assert (small.group_size, small.fp64) == (128, False)


def test_a_broken_driver_does_not_hide_a_good_one(device, mock_driver, setenv, tmp_path):
    mock_driver("abort();")
    (tmp_path / "real.icd").write_text(device.info.library)
    (tmp_path / "text.icd").write_text(str(tmp_path / "real.icd"))
    setenv(OCL_ICD_VENDORS=tmp_path)
    found = discovery.survey()
    assert found.devices == (device.info,)
    assert ["libmock.so crashed" in problem for problem in found.problems] == [True]


def test_a_helper_that_a_driver_leaves_running_is_not_waited_for(mock_driver, setenv, tmp_path):
    alive = tmp_path / "alive"
    alive.touch()
    helper = f'if (!fork()) {{ while (!access("{alive}", F_OK)) sleep(1); _exit(0); }}'
    setenv(OCL_ICD_VENDORS=mock_driver(helper))
    try:
        assert discovery.survey() == Survey((), (), idle=(str(tmp_path / "libmock.so"),))
    finally:
        alive.unlink()


def test_a_driver_that_hangs_is_given_up_and_remembered(mock_driver, setenv, monkeypatch):
    setenv(OCL_ICD_VENDORS=mock_driver("for (;;) pause();"))
    monkeypatch.setattr(discovery, "PROBE_SECONDS", 2)
    found = discovery.survey()
    assert not found.devices
    assert found.problems[0].endswith("gave no answer in 2 s")
    monkeypatch.setattr(discovery, "_probe", lambda _: Answer(problem="was asked again"))
    assert discovery.survey() == found
    assert discovery.survey(fresh=True).problems[0].endswith("was asked again")


# Goes before the probe's program: one driver with three cards, whose self-tests are given.
THREE_CARDS = """
import os, time
from dataclasses import replace
from types import SimpleNamespace as Object
from anygpu.runtime.devices import probe
cards = [Object(type=4, version="OpenCL 3.0", opencl_c_version="OpenCL C 1.2")] * 3
probe.drivers.load = lambda _: [Object(get_devices=lambda: cards)]
probe.describe = lambda _, __, k: probe.DeviceInfo(**{{**{facts!r}, "position": k}})
probe._tested = lambda info: (exec({tests!r}[info.position]), info)[1]
"""


@pytest.mark.parametrize(
    ("tests", "working", "problem"),
    [
        (["", "os.abort()", ""], [0, 2], "failed its self-test: its driver crashed"),
        pytest.param(["time.sleep(999)", "", ""], [1, 2], "no answer", marks=pytest.mark.slow),
        (["", "", "import atexit; atexit.register(os.abort)"], [], "driver mock crashed"),
    ],
)
def test_a_card_that_kills_its_probe_hides_no_other(device, monkeypatch, tests, working, problem):
    prefix = THREE_CARDS.format(facts=asdict(replace(device.info, is_gpu=True)), tests=tests)

    def run(program, library, *settled, seconds):
        hangs = "sleep" in tests[0] and not settled
        return run_python(prefix + program, library, *settled, seconds=15 if hangs else seconds)

    monkeypatch.setattr(discovery, "run_python", run)
    monkeypatch.setattr(drivers, "installed", lambda: ["mock"])
    found = discovery.survey(fresh=True)
    assert [x.position for x in found.devices] == working
    assert [problem in x for x in found.problems] == [True]
