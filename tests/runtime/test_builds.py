"""The disk cache of kernel binaries, and builds that begin before they are asked for."""

from __future__ import annotations

import dataclasses

import pytest
from graphs import assert_same, computed, graph_of, whole

from anygpu.compiler.program import compile_graph
from anygpu.runtime import builds, cache
from anygpu.runtime.counters import counters
from anygpu.runtime.device import Device
from anygpu.runtime.errors import BuildError

BUILT, LOADED = (1, 0), (0, 1)


@pytest.fixture
def folder(device, setenv, tmp_path):
    setenv(ANYGPU_CACHE_DIR=tmp_path / "cache")
    return tmp_path / "cache"


def start(device, **changes):
    """Run a kernel as a new process would, and tell how many were built and how many loaded."""
    fresh, x = Device(dataclasses.replace(device.info, **changes), device.profile), whole(99)
    built, loaded = counters.kernels_built, counters.kernels_loaded
    assert_same(computed(fresh, lambda x: x * 3, x), [x * 3])
    return counters.kernels_built - built, counters.kernels_loaded - loaded


def test_a_binary_is_kept_for_one_driver(device, folder):
    assert [start(device), start(device)] == [BUILT, LOADED]
    assert start(device, driver="a newer one") == BUILT
    assert folder.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("suffix", ["binary", "kernel"])
@pytest.mark.parametrize("damage", [lambda x: x[:-9], lambda x: b""], ids=["cut", "empty"])
def test_a_damaged_file_is_replaced(device, folder, suffix, damage):
    start(device)
    (file,) = folder.glob(f"*/*.{suffix}")
    file.write_bytes(damage(file.read_bytes()))
    assert [start(device), start(device)] == [BUILT, LOADED]


def test_a_binary_that_the_driver_rejects_is_replaced(device, folder):
    start(device)
    (file,) = folder.glob("*/*.binary")
    cache.write(str(file.relative_to(folder)), b"not a program" * 100)
    assert [start(device), start(device)] == [BUILT, LOADED]


def test_a_folder_that_cannot_be_made_costs_only_builds(device, folder):
    folder.write_text("a file is in the way")
    assert [start(device), start(device)] == [BUILT, BUILT]


@pytest.fixture
def kernels(device):
    graphs = (graph_of(lambda x, k=k: x * k, [whole(99)]) for k in (5, 6, 7))
    return [compile_graph(graph, device.profile).kernels[0] for graph in graphs]


@pytest.fixture
def builder(device, folder, monkeypatch):
    """It starts each build that it is told of."""
    monkeypatch.setattr(builds, "_LEAST_LENGTH", 1)
    return Device(device.info, device.profile).builder


def test_a_kernel_that_was_begun_is_built_once(builder, kernels, folder):
    before = counters.kernels_built
    for kernel in (kernels[0], *kernels[:2]):
        builder.begin(kernel)
        builder.wait()
    assert len(list(folder.glob("*/*.kernel"))) == 2
    assert [x.name for x in builder.handles(kernels)] == [x.name for x in kernels]
    assert counters.kernels_built - before == len(list(folder.glob("*/*.binary"))) == 3


def test_a_begun_kernel_that_is_refused_fails_only_those_who_want_it(builder, kernels):
    bad = dataclasses.replace(kernels[0], source=kernels[0].source + "no OpenCL")
    builder.begin(bad)
    with pytest.raises(BuildError, match=bad.name):
        builder.handles([bad, kernels[1]])
    builder.begin(bad)
    builder.wait()
    assert [x.name for x in builder.handles(kernels[2:])] == [kernels[2].name]
