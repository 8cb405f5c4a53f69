"""The GPU schedules: every tiling, vectors, subgroups, and the way down when a driver refuses."""

from __future__ import annotations

import copy
import random
from dataclasses import replace

import numpy as np
import pytest
from graphs import assert_same, computed, graph_of, whole

from anygpu.compiler.program import compile_graph
from anygpu.ir import compose
from anygpu.ir.symbolic.sizes import Scope
from anygpu.kernels.profile import PROFILES, plainer
from anygpu.kernels.schedules.gpu import tilings
from anygpu.runtime import builds
from anygpu.runtime.devices import probe
from anygpu.runtime.errors import BuildError
from anygpu.runtime.execution import preparing, standalone
from anygpu.runtime.execution.binding import Slot
from anygpu.runtime.selftest.checks import CHECKS
from anygpu.runtime.selftest.runner import perform

GCN = PROFILES["gfx803"]


def kernels(function, *arrays, profile=GCN):
    return compile_graph(graph_of(function, arrays), profile).kernels


def with_profile(device, profile):
    other = copy.copy(device)
    other.profile, other.retreats = profile, set()
    return other


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(k, marks=pytest.mark.slow) for k in range(6, 40))]
)
def test_any_tiling_gives_any_product(device, seed):
    draw = random.Random(seed)
    m, k, n = (draw.randint(9, top) * draw.choice([1, 4, 4]) for top in (50, 140, 50))
    flips = draw.random() < 0.5, draw.random() < 0.5
    a, b = whole(m, k), whole(k, n, low=-2)
    stored = [
        np.ascontiguousarray(x.T) if flip else x for x, flip in zip((a, b), flips, strict=True)
    ]

    def layer(a, b, bias):
        a, b = (x.transpose([1, 0]) if flip else x for x, flip in zip((a, b), flips, strict=True))
        return compose.matmul(a, b) + bias

    arrays = [*stored, whole(n)]
    tunable = kernels(layer, *arrays)[0].sections[0].tunable
    tiling = draw.choice(list(tilings.every(tunable.work, GCN)))
    profile = replace(GCN, choices={tunable.key: (*tiling.shape, draw.choice([0, 1, 3]))})
    assert kernels(layer, *arrays, profile=profile)[0].group == tiling.group
    assert_same(computed(with_profile(device, profile), layer, *arrays), [a @ b + arrays[2]])


def test_a_vector_that_would_be_misaligned_is_not_used(device_as):
    def shifted(a, b):
        return compose.matmul(compose.narrow(a, 1, 2, 32), b)

    a, b = whole(40, 36), whole(32, 44)
    source = kernels(shifted, a, b)[0].source
    assert "float next_a =" in source and "float4 next_b =" in source
    assert_same(computed(device_as("gfx803"), shifted, a, b), [a[:, 2:34] @ b])


@pytest.mark.parametrize("name", ["gfx803", "gen9", "sm61"])
def test_a_whole_group_sums_by_shuffles_with_one_barrier(device_as, name):
    x = whole(3, 2001)
    (kernel,) = kernels(lambda x: x.sum(1), x, profile=PROFILES[name])
    assert (kernel.source.count("SHUFFLE("), kernel.source.count("barrier(")) == (1, 1)
    assert_same(computed(device_as(name), lambda x: x.sum(1), x), [x.sum(1)])


@pytest.mark.parametrize("name", PROFILES)
def test_a_small_result_with_a_long_sum_fills_the_device(name):
    profile = PROFILES[name]
    a, b = (np.broadcast_to(np.float32(0), x) for x in ((64, 100_000), (100_000, 64)))
    for function, arrays in [
        (compose.matmul, (a, b)),
        (lambda x: x.sum(0), (b,)),
        (lambda x: x.sum(), (b,)),
    ]:
        first = kernels(function, *arrays, profile=profile)[0]
        assert first.items // first.group >= profile.compute_units


@pytest.mark.parametrize("level", [0, 1])
@pytest.mark.parametrize(
    "words",
    [
        ("contraction: ragged", "shared columns", "masked cell"),
        pytest.param(("",), marks=pytest.mark.slow),
    ],
    ids=["some", "all"],
)
def test_the_plainer_schedules_pass_the_self_test(device, level, words):
    plain = with_profile(device, plainer(device.profile)[level])
    chosen = [x for x in CHECKS if x.is_small and any(word in x.title for word in words)]
    outcomes = [perform(check, plain) for check in chosen]
    assert outcomes and [x for x in outcomes if x.status == "failed"] == []


@pytest.mark.slow
def test_the_whole_self_test_passes(each_device):
    outcomes = [perform(check, each_device) for check in CHECKS]
    assert [x for x in outcomes if x.status == "failed"] == []


@pytest.fixture
def limited(device, monkeypatch, setenv, tmp_path):
    """A device whose driver reports this largest group for every kernel."""
    setenv(ANYGPU_CACHE_DIR=tmp_path)

    def make(largest_group=1024, local_bytes=device.info.local_bytes):
        monkeypatch.setattr(builds.Built, "largest_group", lambda *_: largest_group)
        other = with_profile(device, GCN)
        info = replace(device.info, local_bytes=local_bytes)
        other.builder = builds.Builder(device.context, device.handle, info)
        return other

    return make


def multiplied(device):
    arrays = whole(70, 33), whole(33, 90)
    graph = graph_of(compose.matmul, arrays)
    executable = preparing.prepare(device, graph, Scope(), [Slot(0), Slot(1)], [Slot(2)])
    with standalone.loaded(device, graph, executable, [], arrays) as ready:
        ready.launch()
        assert_same(ready.results(), [arrays[0] @ arrays[1]])
    return executable.program.kernels[0]


@pytest.mark.parametrize(
    ("limit", "group", "words"),
    [
        ({"largest_group": 128}, 64, "groups of 256, and the driver allows it 128"),
        ({"largest_group": 32}, 16, "(no tiles)"),
        ({"local_bytes": 6000}, 64, "bytes of local memory"),
    ],
)
def test_a_refused_kernel_gives_way_and_the_user_is_told_once(limited, capsys, limit, group, words):
    device = limited(**limit)
    assert [multiplied(device).group for _ in range(2)] == [group, group]
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line and "Slower schedules" in line


def test_a_driver_that_allows_only_small_groups_is_still_offered(limited, device):
    limited(largest_group=32)
    info = probe._tested(replace(device.info, is_gpu=True, largest_group=64))
    assert (info.fault, info.largest_group) == ("", 32)


def test_the_first_refusal_is_raised_if_no_schedule_is_accepted(limited):
    with pytest.raises(BuildError, match="groups of 256"):
        multiplied(limited(largest_group=1))
