"""Fixtures for every test. The suite needs no environment variables.

In this process TensorFlow sees the OpenCL CPU device twice: GPU:0 has the CPU schedules and GPU:1
those of a GPU profile. ANYGPU_STRICT is on, and only scripts use the program cache.
Set OCL_ICD_VENDORS to test another OpenCL runtime, ANYGPU_TEST_PROFILE for another GPU profile,
and ANYGPU_CACHE_DIR to keep binaries between runs.
"""

from __future__ import annotations

import atexit
import copy
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap

import hypothesis
import pytest
import wrapt
from profiles import QUICK_PROFILES, SLOW_PROFILES

from anygpu.kernels.profile import PROFILES, cpu_profile
from anygpu.runtime.counters import counters
from anygpu.runtime.device import Device
from anygpu.runtime.devices import discovery
from anygpu.runtime.devices.info import profile_for
from anygpu.runtime.execution import preparing
from anygpu.runtime.native import lib
from anygpu.settings import settings

GPU_PROFILE = os.environ.get("ANYGPU_TEST_PROFILE", "gfx803")
TF_DEVICES = {"cpu": "/GPU:0", GPU_PROFILE: "/GPU:1"}

if "ANYGPU_CACHE_DIR" not in os.environ:
    os.environ["ANYGPU_CACHE_DIR"] = tempfile.mkdtemp(prefix="anygpu-tests-")
    atexit.register(shutil.rmtree, os.environ["ANYGPU_CACHE_DIR"], ignore_errors=True)
os.environ.update(ANYGPU_VISIBLE_DEVICES="cpu,cpu", ANYGPU_STRICT="1", KERAS_BACKEND="tensorflow")
os.environ.pop("ANYGPU_PROFILE", None)
# TensorFlow turns oneDNN on for some processors only, and its kernels make a poor reference: an
# empty convolution has the wrong shape, and bad input is "aborted". Scripts keep the default.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@wrapt.when_imported("tensorflow")
def _set_up_the_plugin(_):
    from anygpu.tensorflow.loading.startup import plugin

    if plugin:
        from anygpu.tensorflow.execution import hot

        plugin.profiles[1] = profile_for(plugin.infos[1], GPU_PROFILE)
        plugin.preparer.key = lambda *_: None  # tests watch the compiler, and change its limits
        hot.HOT = 1 << 62  # or a test's counts would depend on the tests before it


@pytest.fixture(scope="session")
def device():
    """The OpenCL CPU device with its own profile, without TensorFlow."""
    (info,) = discovery.select(discovery.survey(), "cpu")
    return Device(info, profile_for(info))


@pytest.fixture(scope="session")
def device_as(device):
    """From a profile's name ("cpu8", "cpu16" or a GPU's) to a device with that profile."""

    def scheduled(name):
        other = copy.copy(device)
        other.profile = PROFILES.get(name) or cpu_profile(2, int(name.removeprefix("cpu")))
        return other

    return scheduled


_SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in SLOW_PROFILES]


@pytest.fixture(scope="session", params=["cpu8", "cpu16", *QUICK_PROFILES, *_SLOW])
def each_device(request, device_as):
    """Runs a test without TensorFlow under every profile."""
    return device_as(request.param)


@pytest.fixture(scope="session")
def plugin():
    """TensorFlow's side of the two devices. `plugin.devices[0].launches` counts launches."""
    import tensorflow as tf

    from anygpu.tensorflow.loading import startup

    assert len(tf.config.list_logical_devices("GPU")) == 2, 'pip install ".[cpu]" brings a device'
    yield startup.plugin
    # Plainer schedules would otherwise hide a kernel of ours that does not build.
    assert not any(device.retreats for device in startup.plugin.devices.values())


@pytest.fixture(autouse=True)
def no_failed_check_is_left():
    """It would be raised in whichever test next reads from the device."""
    yield
    if (startup := sys.modules.get("anygpu.tensorflow.loading.startup")) and startup.plugin:
        from anygpu.tensorflow.api import capi

        for ordinal in startup.plugin.devices:
            capi.call(lib.ag_raise_failed_check, ordinal)


@pytest.fixture(params=TF_DEVICES)
def gpu(request, plugin):
    """A name for `tf.device`. Runs a test under the CPU schedules and under a GPU profile."""
    return TF_DEVICES[request.param]


@pytest.fixture
def fallbacks(plugin, setenv):
    """Turns ANYGPU_STRICT off. Call it for the ops that fell back since, with their counts."""
    before = counters.fallbacks.copy()

    def counted():
        runs = {}
        for (op, _), count in (counters.fallbacks - before).items():
            runs[op] = runs.get(op, 0) + count
        return runs

    setenv(ANYGPU_STRICT=0)
    return counted


@pytest.fixture
def programs(monkeypatch):
    """Those that are compiled during the test."""
    compiled, compile_graph = [], preparing.compile_graph

    def recording(*arguments):
        compiled.append(compile_graph(*arguments))
        return compiled[-1]

    monkeypatch.setattr(preparing, "compile_graph", recording)
    return compiled


@pytest.fixture
def python(tmp_path):
    """Runs a script in a new interpreter with one strict device, and returns the ended process.

    Keywords set environment variables, and None removes one. The script must exit with `status`.
    """

    def run(script, *arguments, status=0, **variables):
        path = tmp_path / "script.py"
        path.write_text(textwrap.dedent(script))
        usual = {"ANYGPU_VISIBLE_DEVICES": "cpu", "TF_ENABLE_ONEDNN_OPTS": None}
        wanted = {**os.environ, **usual, **variables}
        ended = subprocess.run(
            [sys.executable, path, *map(str, arguments)],
            env={name: str(value) for name, value in wanted.items() if value is not None},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,  # only so that a hang ends
        )
        assert ended.returncode == status, f"{ended.stdout}\n{ended.stderr}"
        return ended

    return run


@pytest.fixture
def mock_driver(tmp_path):
    """Builds a driver that runs a C statement when it is loaded, and returns its .icd file."""

    def build(statement):
        source = "#include <stdlib.h>\n#include <unistd.h>\n"
        source += f"__attribute__((constructor)) static void start(void) {{ {statement} }}\n"
        library, icd = tmp_path / "libmock.so", tmp_path / "mock.icd"
        command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
        subprocess.run(command, input=source, text=True, check=True)
        icd.write_text(f"{library}\n")
        return icd

    return build


@pytest.fixture
def setenv(monkeypatch):
    """Sets anygpu's environment variables in this process. None removes one."""

    def change(**variables):
        for name, value in variables.items():
            if value is None:
                monkeypatch.delenv(name, raising=False)
            else:
                monkeypatch.setenv(name, str(value))
        settings.cache_clear()

    yield change
    settings.cache_clear()
