"""`anygpu doctor`, on this machine and on descriptions of others."""

from __future__ import annotations

import os
from importlib import metadata

import pytest

from anygpu.cli import doctor
from anygpu.cli.main import main
from anygpu.doctor import findings, machine, remedies
from anygpu.doctor.machine import Machine
from anygpu.runtime.devices import discovery


@pytest.fixture
def examine(monkeypatch, setenv, tmp_path, capsys):
    """The failures, and all the output, on a machine whose drivers are those in `tmp_path`."""
    setenv(OCL_ICD_VENDORS=tmp_path, ANYGPU_VISIBLE_DEVICES=None)
    monkeypatch.setattr(findings, "_loader", lambda: findings.Finding(findings.OK, "loader", ""))

    def on(described):
        monkeypatch.setattr(doctor, "this_machine", lambda: described)
        assert main(["doctor"]) == 1
        output = capsys.readouterr().out
        return [x[8:] for x in output.splitlines() if x.startswith("FAILED")], output

    return on


def test_a_working_installation_runs_a_kernel(device, capsys):
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert f"GPU:0 is {device.info.title}" in output
    assert "ok      Kernel: TensorFlow ran a matrix product" in output


@pytest.mark.parametrize(
    ("described", "fix"),
    [
        (Machine("Linux", "debian", ("AMD",)), "sudo apt install mesa-opencl-icd"),
        (Machine("Linux", "fedora", ("Intel",)), "sudo dnf install intel-compute-runtime"),
        (Machine("Linux", "", ("NVIDIA",)), "NVIDIA's proprietary driver"),
        (Machine("Windows", "", ("AMD",)), "Adrenalin"),
        (Machine("WSL", "debian", ("AMD",)), "on Windows itself"),
        (Machine("WSL", "debian", ("Intel",)), "intel-opencl-icd"),
        (Machine("macOS"), "part of macOS"),
        (Machine("Linux", "arch", ("AMD",), closed=("/dev/kfd",)), "usermod -aG render"),
        (Machine("Linux", "arch", ("AMD",), lacks_device_files=True), "--device /dev/dri"),
        (Machine("Linux"), "ANYGPU_VISIBLE_DEVICES=cpu"),
    ],
)
def test_without_a_driver_the_fix_fits_the_system_and_the_card(examine, described, fix):
    assert any(fix in x for x in examine(described)[1].splitlines() if "Fix: " in x)


@pytest.mark.parametrize(
    ("maker", "facts", "said", "not_said"),
    [
        ("AMD", {"release": "bookworm"}, "-t bookworm-backports mesa-opencl-icd", "install mesa"),
        ("AMD", {"release": "bullseye"}, "Mesa 23.1 or later (this release's is too old", "apt"),
        ("AMD", {"release": "trixie"}, "Mesa 23.1 or later (sudo apt install", "backports"),
        ("AMD", {"is_container": True}, "in the image (apt install mesa-opencl-icd)", "sudo"),
        ("NVIDIA", {"is_container": True}, "NVIDIA_DRIVER_CAPABILITIES=compute", "install"),
    ],
)
def test_advice_that_can_be_followed(maker, facts, said, not_said):
    advice = remedies.for_driver(Machine("Linux", "debian", **facts), maker)
    assert said in advice and not_said not in advice


def test_a_container_is_mended_from_outside(examine):
    described = Machine("Linux", "debian", ("AMD",), ("/dev/kfd",), is_container=True)
    output = examine(described)[1]
    assert "--group-add" in output and "usermod" not in output


@pytest.mark.parametrize(
    ("statement", "fault"), [("abort();", "crashed"), ("for (;;) pause();", "gave no answer")]
)
def test_a_broken_driver_is_named(examine, mock_driver, monkeypatch, statement, fault):
    mock_driver(statement)
    if "pause" in statement:
        monkeypatch.setattr(discovery, "PROBE_SECONDS", 2)
    failures, output = examine(Machine("Linux"))
    assert any(f"libmock.so {fault}" in x for x in failures)
    assert "reinstall that driver" in output


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"ANYGPU_LOG": "loud"}, "Settings: ANYGPU_LOG=loud is unknown"),
        ({"ANYGPU_PROFILE": "gfx1"}, "Settings: there is no profile"),
        ({"ANYGPU_VISIBLE_DEVICES": "-1"}, "Choice: ANYGPU_VISIBLE_DEVICES=-1 hides every device"),
    ],
)
def test_a_wrong_setting(examine, setenv, variables, words):
    setenv(**variables)
    assert any(x.startswith(words) for x in examine(Machine("Linux"))[0])


def test_an_old_tensorflow_and_a_cache_that_is_a_file(examine, monkeypatch, setenv, tmp_path):
    def version(name):
        if name not in ("tensorflow-directml", "anygpu"):
            raise metadata.PackageNotFoundError(name)
        return "1.15.8"

    monkeypatch.setattr(metadata, "version", version)
    (tmp_path / "file").touch()
    setenv(ANYGPU_CACHE_DIR=tmp_path / "file")
    failures, output = examine(Machine("Windows"))
    assert "tensorflow-directml 1.15.8" in failures[0]
    assert "pip uninstall tensorflow-directml" in output
    assert "warning Cache: cannot write to" in output


@pytest.mark.skipif(os.name != "posix", reason="it lays out a Linux system")
def test_reading_a_linux_system(tmp_path):
    files = {
        "etc/os-release": "ID=ubuntu\nID_LIKE=debian\nVERSION_CODENAME=noble",
        ".dockerenv": "",
        **{f"sys/bus/pci/devices/{k}/class": x for k, x in enumerate(["0x030000", "0x020000"])},
        **{f"sys/bus/pci/devices/{k}/vendor": x for k, x in enumerate(["0x1002", "0x8086"])},
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine.linux(tmp_path) == Machine("Linux", "debian", ("AMD",), (), True, True, "noble")
