"""The offline report, the traffic that index expressions imply, and the baseline's comparison."""

from __future__ import annotations

import json
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from graphs import graph_of

from anygpu.analysis import estimate, offline, traffic
from anygpu.analysis.errors import AnalysisError
from anygpu.cli.main import main
from anygpu.compiler.program import compile_graph
from anygpu.ir import compose
from anygpu.ir.dtypes import BFLOAT16, FLOAT16
from anygpu.kernels.profile import PROFILES
from anygpu.kernels.schedules.gpu import tilings

GCN = PROFILES["gfx803"]
TOOLS = Path(__file__).parents[2] / "tools"


def program(function, *shapes, profile=GCN, dtype=np.float32):
    arrays = [np.broadcast_to(np.zeros((), dtype), shape) for shape in shapes]
    return compile_graph(graph_of(function, arrays), profile)


@pytest.fixture(params=offline.TARGETS)
def target(request):
    try:
        offline.reports([], request.param)
    except AnalysisError as error:
        pytest.skip(str(error))
    return request.param


def test_every_card_has_a_profile_a_target_and_figures():
    targets = {x.like or name for name, x in estimate.CARDS.items()}
    assert {*offline.TARGETS} == targets == {*PROFILES} - {"minimal"}
    for name, card in estimate.CARDS.items():
        assert card.like or estimate.profile_of(name) == PROFILES[name]
        assert bool(card.matrix_lanes) == bool(estimate.profile_of(name).matrix)


def test_a_large_product_meets_the_aims_and_a_planted_spill_shows(target):
    product = program(compose.matmul, (4096, 4096), (4096, 4096), profile=PROFILES[target])
    (found,) = estimate.figures(product, target)
    assert list(found.shortfalls()) == []
    assert found.report.local_bytes > 8000 and found.report.multiply_add_share > 0.65
    card = estimate.CARDS[target]
    assert 1 < found.seconds / (4096**3 / (card.lanes * card.hertz)) < 2.5

    (kernel,) = program(lambda x: x + 1, (1_000_001,)).kernels  # too odd for vectors
    hoard = "float kept[2000]; for (int k = 0; k < 2000; k++) kept[k] = b0[k];\n"
    source = kernel.source.replace("const float v1 = b0[", f"{hoard}const float v1 = kept[")
    assert offline.report(kernel, target).spills == 0
    assert offline.report(replace(kernel, source=source), target).spills >= 2000


@pytest.mark.parametrize(
    "target",
    [
        *("sm86", "gfx1100", "dg2"),
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("sm75", "sm120", "gfx1030", "gfx1201")),
    ],
    indirect=True,
)
@pytest.mark.parametrize(
    "dtype", [FLOAT16, pytest.param(BFLOAT16, marks=pytest.mark.slow)], ids=str
)
def test_the_real_instructions_for_halves_compile_and_meet_the_aims(target, dtype):
    """An emulation would need more local memory, and have no multiply-add in the main loop."""
    profile = PROFILES[target]
    product = program(compose.matmul, (4096, 4096), (4096, 4096), profile=profile, dtype=dtype)
    (found,) = estimate.figures(product, target)
    assert list(found.shortfalls()) == []
    assert estimate.matrix_share([found]) == profile.has_matrix_unit(dtype)
    tiling, _ = tilings.choose(found.kernel.sections[0].tunable.work, profile)
    assert found.report.local_bytes == tiling.local_bytes and found.report.multiply_add_share


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm86", "sm120"], indirect=True)
def test_so_does_tf32(target):
    profile = replace(PROFILES[target], tf32=True)
    product = program(compose.matmul, (4096, 4096), (4096, 4096), profile=profile)
    (found,) = estimate.figures(product, target)
    assert list(found.shortfalls()) == [] and estimate.matrix_share([found]) == 1


def every_eighth(x):
    return x.view([1 << 17], lambda i: [8 * i]) + 1


@pytest.mark.parametrize(
    ("function", "shapes", "mebibytes", "coalescing"),
    [
        (lambda x, y: x + y, [(1024, 1024), (1024,)], 8, 1),
        (lambda x: x.transpose([1, 0]) + 1, [(1024, 1024)], 8, 1),
        (lambda x: compose.narrow(x, 0, 0, 256) + 1, [(1024, 1024)], 2, 1),
        (lambda x: x.sum(0), [(1024, 1024)], 4, 1),
        (lambda x: x.sum(1), [(1024, 1024)], 4, 1),
        (compose.matmul, [(1024, 1024), (1024, 1024)], 12, 1),
        (every_eighth, [(1 << 20,)], 1, (4 + 4) / (31 + 4)),
    ],
)
def test_traffic_follows_from_the_index_expressions(function, shapes, mebibytes, coalescing):
    found = traffic.of(program(function, *shapes).kernels[0])
    assert found.moved == pytest.approx(mebibytes << 20, rel=0.01)
    assert found.coalescing == pytest.approx(coalescing)


def test_inspect_names_a_kernel_that_misses_an_aim(capsys):
    assert main(["inspect", "1024x1024x1024", "--json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)
    assert (result["launches"], result["peak_memory"], result["spills"]) == (1, 12 << 20, 0)
    (found,) = estimate.figures(program(every_eighth, (1 << 20,)), "gfx803")
    assert list(found.shortfalls()) == ["is 23% coalesced"]


def test_the_baseline_has_each_model_and_fails_only_what_got_worse():
    baseline = json.loads((TOOLS / "baseline.json").read_text())
    tool = runpy.run_path(TOOLS / "baseline.py")
    assert {*baseline} == {f"{x} for {y}" for x, y in tool["QUICK"] + tool["OTHERS"]}
    regressions, old = tool["regressions"], baseline.popitem()[1]
    assert not list(regressions(old, {name: figure // 2 for name, figure in old.items()}))
    for name, figure in old.items():
        (fault,) = regressions(old, old | {name: figure + figure // 20 + 1})
        assert name in fault
