"""Finding drivers' libraries on Linux and on Windows, and noticing that they changed."""

from __future__ import annotations

import os
import sys
from types import SimpleNamespace

import pytest

from anygpu.runtime.devices import discovery, drivers, linux, windows

NVIDIA, ICD = "libnvidia-opencl.so.1", "etc/OpenCL/vendors/a.icd"
MULTIARCH = "usr/lib/x86_64-linux-gnu"
CONTROL_SET, VENDORS = r"SYSTEM\CurrentControlSet", r"SOFTWARE\Khronos\OpenCL\Vendors"


@pytest.fixture(autouse=True)
def _no_other_drivers(device, monkeypatch, setenv):
    monkeypatch.setattr(drivers, "_from_cpu_extra", list)
    monkeypatch.setattr(sys, "prefix", os.devnull)
    names = "OCL_ICD_VENDORS OCL_ICD_FILENAMES OPENCL_VENDOR_PATH LD_LIBRARY_PATH"
    setenv(**dict.fromkeys(names.split()))


def make(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return str(path)


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(linux, "ROOT", tmp_path)
    make(tmp_path / "etc/ld.so.conf.d/x86_64.conf", f"# Multiarch\n/{MULTIARCH}\n")
    return tmp_path


@pytest.mark.parametrize(
    ("library", "others", "is_found"),
    [
        (f"{MULTIARCH}/{NVIDIA}", {}, True),
        (f"usr/lib/wsl/lib/{NVIDIA}", {}, True),
        (f"usr/local/nvidia/lib64/{NVIDIA}", {}, True),
        (f"mounted/{NVIDIA}", {}, True),
        ("opt/rocm/lib/libamdocl64.so", {}, True),
        (f"{MULTIARCH}/intel-opencl/libigdrcl.so", {"dev/dxg": ""}, True),
        ("usr/lib64/libRusticlOpenCL.so.1", {"dev/dri/renderD128": ""}, True),
        ("usr/lib64/libRusticlOpenCL.so.1", {}, False),
        (f"usr/lib/{NVIDIA}", {ICD: "/gone/libnvidia-opencl.so.470"}, True),
    ],
)
def test_a_library_without_an_icd_file(root, setenv, library, others, is_found):
    setenv(LD_LIBRARY_PATH=f":{root}/mounted")
    path = make(root / library)
    for name, text in others.items():
        make(root / name, text)
    assert drivers.installed() == [path] * is_found


def test_a_library_is_listed_once_however_it_is_named(root, setenv):
    make(root / MULTIARCH / NVIDIA)
    make(root / ICD, f"{NVIDIA} \r\n")
    other = make(root / "other.so")
    (root / "link.so").symlink_to(other)
    setenv(OCL_ICD_FILENAMES=f"{other}:{root}/link.so")
    assert drivers.installed() == [NVIDIA, other]


def test_a_users_own_list_is_not_added_to(root, setenv):
    make(root / MULTIARCH / NVIDIA)
    setenv(OCL_ICD_VENDORS=make(root / "mine.icd", "mine.so"))
    assert drivers.installed() == ["mine.so"]


@pytest.fixture
def pc(tmp_path, monkeypatch, setenv):
    """A Windows whose registry, devices and apps the test fills in."""
    registry, present, packages = {}, {}, {}
    monkeypatch.setattr(windows, "registry_values", lambda path: registry.get(path, {}))
    monkeypatch.setattr(windows, "present_devices", lambda kind: present.get(kind, []))
    monkeypatch.setattr(windows, "package_folder", lambda family: packages.get(family, ""))
    monkeypatch.setattr(drivers, "sys", SimpleNamespace(platform="win32"))
    setenv(SYSTEMROOT=tmp_path)

    def install(library, kind=windows.DISPLAY, is_present=True):
        device, key = rf"PCI\{len(registry)}", rf"{kind}\{len(registry):04}"
        values = {"OpenCLDriverName": library, "DriverDesc": "Radeon", "DriverVersion": "31.0.1"}
        registry[rf"{CONTROL_SET}\Enum\{device}"] = {"Driver": key}
        registry[rf"{CONTROL_SET}\Control\Class\{key}"] = values
        present.setdefault(kind, []).extend([device] * is_present)
        return values

    return SimpleNamespace(install=install, registry=registry, packages=packages)


def test_each_place_where_windows_names_a_driver(pc, tmp_path):
    assert drivers.installed() == [drivers.SYSTEM]
    names = "amd.dll intel.dll System32/old.dll pack/x64/OpenCLOn12.dll removed.dll off.dll"
    amd, intel, old, on12, removed, off = (make(tmp_path / x) for x in names.split())
    pc.install(removed, is_present=False)
    pc.install([amd, "another for 32 bits"])
    pc.install(None)
    pc.install(intel, windows.SOFTWARE_COMPONENT)
    pc.registry[VENDORS] = {"old.dll": 0, amd: 0, off: 1, "uninstalled.dll": 0}
    pc.packages["Microsoft.D3DMappingLayers_8wekyb3d8bbwe"] = str(tmp_path / "pack")
    assert drivers.installed() == [amd, intel, old, on12]


def test_the_loader_is_asked_too_if_windows_shows_no_adapter(pc, tmp_path):
    pc.registry[VENDORS] = {(library := make(tmp_path / "cpu.dll")): 0}
    assert drivers.installed() == [library, drivers.SYSTEM]


def test_a_windows_driver_that_crashes_hides_no_other(pc, device, mock_driver):
    crashing = mock_driver("abort();").read_text().strip()
    pc.install(crashing)
    pc.install(device.info.library)
    found = discovery.survey()
    assert found.devices == (device.info,)
    assert [f"{crashing} crashed" in problem for problem in found.problems] == [True]


@pytest.fixture
def probes(device, monkeypatch, setenv, tmp_path):
    """Surveys twice, and returns how often a driver was probed so far."""
    asked, answer = [], discovery.Answer((device.info,))
    monkeypatch.setattr(discovery, "_probe", lambda library: asked.append(library) or answer)
    setenv(ANYGPU_CACHE_DIR=tmp_path / "cache")

    def count():
        assert discovery.survey() == discovery.survey()
        return len(asked)

    return count


def test_an_update_on_windows_is_noticed_at_once(pc, probes, tmp_path):
    key = pc.install(make(tmp_path / "amd.dll"))
    assert probes() == 1
    key["DriverVersion"] = "32.0.1"
    assert probes() == 2
    make(tmp_path / "amd.dll", "replaced in place")
    assert probes() == 3
    pc.install(key["OpenCLDriverName"])  # a second card
    assert probes() == 4


def test_an_update_on_linux_is_noticed_at_once(root, probes):
    make(root / ICD, NVIDIA)
    make(root / MULTIARCH / NVIDIA)
    assert probes() == 1
    make(root / MULTIARCH / NVIDIA, "replaced in place")
    assert probes() == 2
    make(root / "dev/nvidiactl")
    assert probes() == 3
