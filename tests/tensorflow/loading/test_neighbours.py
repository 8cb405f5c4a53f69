"""Other plugins, and other releases of TensorFlow. `.ci/wheels --all` installs real releases."""

from __future__ import annotations

import importlib.util
import subprocess
from pathlib import Path

import pytest

from anygpu.doctor import findings
from anygpu.tensorflow.loading import neighbours

GPU_PLUGIN = """
#include "tensorflow/c/experimental/stream_executor/stream_executor.h"

static void nothing() {}
static void count(const SP_Platform *platform, int *devices, TF_Status *status) { *devices = 3; }

static void fill(const SP_Platform *platform, SE_CreateStreamExecutorParams *given, TF_Status *s) {
  void **entry = (void **)&given->stream_executor->allocate;
  while (entry <= (void **)&given->stream_executor->host_callback) *entry++ = (void *)nothing;
}

void SE_InitPlugin(SE_PlatformRegistrationParams *given, TF_Status *status) {
  SP_PlatformFns *calls = given->platform_fns;
  given->platform->name = "OTHER";
  given->platform->type = "GPU";
  calls->get_device_count = count;
  calls->create_device = (void *)nothing, calls->destroy_device = (void *)nothing;
  calls->create_device_fns = (void *)nothing, calls->destroy_device_fns = (void *)nothing;
  calls->create_timer_fns = (void *)nothing, calls->destroy_timer_fns = (void *)nothing;
  calls->create_stream_executor = fill, calls->destroy_stream_executor = (void *)nothing;
  given->destroy_platform = (void *)nothing, given->destroy_platform_fns = (void *)nothing;
}
"""


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "site-packages" / "tensorflow-plugins").mkdir(parents=True)
    return path


def build(source, library):
    headers = Path(importlib.util.find_spec("tensorflow").origin).with_name("include")
    command = ["cc", "-shared", "-fPIC", f"-I{headers}", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    return library


def test_another_gpu_plugin_keeps_its_devices(python, folder):
    other = build(GPU_PLUGIN, folder / "libother.so")
    script = """
        import tensorflow as tf

        assert len(tf.config.list_physical_devices("GPU")) == 3
        assert tf.function(abs, jit_compile=True)._jit_compile
    """
    errors = python(script, PYTHONPATH=folder.parent).stderr.splitlines()
    said = [line for line in errors if line.startswith("anygpu")]
    assert said == [f"anygpu: not in use: another device plugin is installed: {other}"]


def test_only_a_plugin_that_adds_a_device_counts(folder, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(folder.parent)
    build("void TF_InitKernel(void) {}", folder / "libkernels.so")
    (folder / "empty.so").touch()
    (folder / "notes.txt").write_bytes(b"SE_InitPlugin\0")
    assert neighbours.device_plugins() == []
    other = build(GPU_PLUGIN, tmp_path / "libother.so.1")
    for named in (other, tmp_path):
        monkeypatch.setenv("TF_PLUGGABLE_DEVICE_LIBRARY_PATH", str(named))
        assert neighbours.device_plugins() == [other]
    (finding,) = [x for x in findings._tensorflow() if x.subject == "Plugin"]
    assert finding.state == findings.FAILED and str(other) in finding.text


def test_a_release_is_known_by_its_first_two_numbers():
    versions = ["2.2.0", "2.10.1", "2.18.1", "2.21.0", "2.22.0", "2.22.1rc0", "2.220.0", "3.0"]
    assert list(filter(neighbours.is_supported, versions)) == ["2.18.1", "2.22.0", "2.22.1rc0"]
