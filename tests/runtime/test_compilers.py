"""Builds in child processes, and what happens when those fail."""

from __future__ import annotations

import dataclasses
import os
import select
import signal
import subprocess
import sys

import pytest
from graphs import assert_same, computed, graph_of, whole

from anygpu.compiler.program import compile_graph
from anygpu.runtime import builds
from anygpu.runtime.compilers import pool
from anygpu.runtime.device import Device
from anygpu.runtime.errors import BuildError

X = whole(99)


@pytest.fixture
def fresh(device, monkeypatch, setenv, tmp_path):
    """A device with an empty cache. `built_here` has the sources that its own process builds."""
    if not pool.are_needed(device.info):
        pytest.skip("this driver builds on threads")
    setenv(ANYGPU_CACHE_DIR=tmp_path)
    monkeypatch.setattr(builds, "_CORES", 2)
    opened = Device(device.info, device.profile)
    opened.built_here, compile_ = [], opened.builder._compile

    def noted(*contents):
        opened.built_here += [x for x in contents if isinstance(x, str)]
        return compile_(*contents)

    opened.builder._compile = noted
    return opened


def kernel_for(device, factor):
    return compile_graph(graph_of(lambda x: x * factor, [X]), device.profile).kernels[0]


def multiply(device, factor):
    device.builder.begin_together([kernel_for(device, factor)])
    assert_same(computed(device, lambda x: x * factor, X), [X * factor])


def test_one_child_serves_builds_that_follow_each_other(fresh):
    multiply(fresh, 3)
    assert_same(computed(fresh, lambda x: x * 5, X), [X * 5])
    assert not fresh.built_here
    (child,) = fresh.builder._compilers._idle
    child.socket.close()
    assert child.process.wait(60) == 0


def test_a_lone_build_starts_no_child(fresh):
    assert_same(computed(fresh, lambda x: x * 3, X), [X * 3])
    assert len(fresh.built_here) == 1 and not fresh.builder._compilers._idle


def test_a_child_that_has_ended_is_replaced(fresh):
    multiply(fresh, 3)
    (child,) = fresh.builder._compilers._idle
    child.process.kill()
    child.process.wait()
    multiply(fresh, 5)
    assert not fresh.built_here


@pytest.mark.parametrize("fault", ["no Python", "no script", "a bad binary"])
def test_this_process_builds_what_a_child_does_not(fresh, monkeypatch, tmp_path, fault):
    if fault == "no Python":
        monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    elif fault == "no script":
        monkeypatch.setattr(pool.child, "__file__", str(tmp_path / "missing"))
    else:
        monkeypatch.setattr(pool.Compilers, "binary", lambda *_: b"not a program" * 100)
    multiply(fresh, 3)
    assert len(fresh.built_here) == 1


def test_a_refusal_has_the_drivers_words(fresh):
    good = kernel_for(fresh, 3)
    bad = dataclasses.replace(good, source=good.source + "no_such_type x;")
    fresh.builder.begin_together([bad])
    with pytest.raises(BuildError, match="no_such_type"):
        fresh.builder.handles([bad])


# Its build writes the builder's id to a pipe, which then stays open for as long as that lives.
ENDLESS_DRIVER = """
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>
void clGetPlatformIDs(void) {}
void clGetDeviceIDs(void) {}
void clCreateContext(void) {}
void clCreateProgramWithSource(void) {}
void clBuildProgram(void) {
  dprintf(open("pipe", O_WRONLY), "%d", getpid());
  for (;;) pause();
}
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has such children")
def test_a_child_ends_with_its_parent_in_the_middle_of_a_build(tmp_path):
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "driver.so"]
    subprocess.run(command, input=ENDLESS_DRIVER, text=True, check=True)
    os.mkfifo(tmp_path / "pipe")
    pipe = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)

    def read():
        return os.read(pipe, 99) if select.select([pipe], [], [], 120)[0] else None

    script = f"import {pool.__name__} as pool; pool.Compilers('./driver.so', '').binary('x', True)"
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path) as parent:
        builder = read()
        parent.kill()
    assert builder
    if not (has_ended := read() == b""):
        os.kill(int(builder), signal.SIGKILL)
    os.close(pipe)
    assert has_ended
