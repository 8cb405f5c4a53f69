"""Products of 16-bit floats on each matrix unit, whose instruction is emulated here."""

from __future__ import annotations

import copy
import random
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
from graphs import assert_same, computed, graph_of, whole

from anygpu.compiler.fusion.inline import Inliner, Memory
from anygpu.compiler.program import compile_graph
from anygpu.ir import compose
from anygpu.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from anygpu.ir.symbolic.sizes import Scope
from anygpu.kernels.language import matrix_instructions
from anygpu.kernels.profile import PROFILES, MatrixUnit
from anygpu.kernels.schedules.gpu import tilings
from anygpu.kernels.work import Buffer
from anygpu.runtime.builds import Builder
from anygpu.runtime.device import DeviceError
from anygpu.runtime.devices.info import profile_for
from anygpu.runtime.execution import standalone
from anygpu.runtime.selftest.instructions import INSTRUCTIONS

UNITS = (*get_args(MatrixUnit), "dot2")
RARE = ("mma75", "dpas16")
DPAS = "cl_intel_subgroup_matrix_multiply_accumulate"
slow = pytest.mark.slow


def having(device, unit, **changes):
    other = copy.copy(device)
    changes |= {"matrix": None, "dot2": True} if unit == "dot2" else {"matrix": unit}
    other.profile = replace(PROFILES["sm86"], **changes)
    return other


def first_section(profile, function, *arrays):
    kernels = compile_graph(graph_of(function, arrays), profile).kernels
    return next(x for kernel in kernels for x in kernel.sections if x.tunable)


@pytest.mark.parametrize("seed", [0, *(pytest.param(k, marks=slow) for k in range(1, 8))])
@pytest.mark.parametrize("unit", [pytest.param(x, marks=[slow] * (x in RARE)) for x in UNITS])
def test_any_tiling_gives_any_product(device, unit, seed):
    draw, device = random.Random(f"{unit} {seed}"), having(device, unit)
    dtype = draw.choice([FLOAT16, *[BFLOAT16] * device.profile.has_matrix_unit(BFLOAT16)])
    m, k, n = (draw.randint(9, top) * draw.choice([1, 2, 4, 8]) for top in (30, 50, 30))
    a, b, flips = whole(m, k), whole(k, n, low=-2), [draw.random() < 0.5 for _ in range(3)]

    def turned(x, flip):
        return x.transpose([1, 0]) if flip else x

    def layer(a, b, bias, skip):
        a, b = (turned(x, flip).widened() for x, flip in zip((a, b), flips, strict=False))
        return compose.matmul(a, b) + bias + turned(skip, flips[2]).widened()

    bias, skip = whole(n), whole(m, n)
    stored = [turned(x, y).astype(dtype, "C") for x, y in zip((a, b, skip), flips, strict=True)]
    arrays = [*stored[:2], bias, stored[2]]
    tunable = first_section(device.profile, layer, *arrays).tunable
    tiling = draw.choice(list(tilings.every(tunable.work, device.profile)))
    choices = {tunable.key: (*tiling.shape, draw.choice([0, 1, 3]))}
    device.profile = replace(device.profile, choices=choices)
    section = first_section(device.profile, layer, *arrays)
    assert section.group == tiling.group and section.per_instruction > 1
    assert_same(computed(device, layer, *arrays), [a @ b + bias + skip])


@slow
@pytest.mark.parametrize(("unit", "group"), [("wmma11", 32), ("dpas8", 16), ("mma80", 16)])
def test_a_driver_that_allows_only_small_groups_is_served(device, unit, group):
    a, b = whole(35, 21, dtype=FLOAT16), whole(21, 37, dtype=FLOAT16)
    assert_same(computed(having(device, unit, group_size=group), compose.matmul, a, b), [a @ b])


@pytest.mark.parametrize(
    ("sizes", "least"), [((35, 40, 48), 3), pytest.param((35, 21, 37), 6, marks=slow)]
)
def test_a_symbolic_product_serves_other_sizes(device, sizes, least):
    """Vectors only serve the sizes that keep them aligned."""
    device, scope, served = having(device, "mma80"), Scope(), 0

    def operands(change):
        m, k, n = (size + change for size in sizes)
        return whole(m, k, dtype=FLOAT16), whole(k, n, dtype=FLOAT16)

    graph = graph_of(compose.matmul, operands(0), scope)
    executable = standalone.build(device, graph, scope)
    (kernel,) = executable.program.kernels
    assert kernel.sections[0].on_matrix_unit and ("ushort8" in kernel.source) == (least == 3)
    for change in (0, 1, 12, 24, 88, -16):
        (a, b), symbols = operands(change), [x.example + change for x in scope.symbols]
        if executable.sizes(symbols):
            with standalone.loaded(device, graph, executable, symbols, [a, b]) as ready:
                ready.launch()
                assert_same(ready.results(), [a @ b])
            served += 1
    assert served >= least


def masked(filler):
    return lambda x: compose.where(compose.iota(x.shape, 0) < 9, x.widened(), filler)


@pytest.mark.parametrize(
    ("operand", "is_exact"),
    [
        (lambda x: x.widened(), True),
        (masked(0.5), True),
        (masked(0.1), False),
        (masked(1e6), False),
        (lambda x: x.widened() * 1.001, False),
        (lambda x: x.cast(BFLOAT16).widened(), False),
    ],
)
def test_only_operands_that_need_no_rounding_go_on_the_unit(operand, is_exact):
    """Fusion stores most operands first, so this asks about the elements themselves."""
    x = whole(40, 40, dtype=FLOAT16)
    work = first_section(PROFILES["sm86"], compose.matmul, x, x).tunable.work
    graph = graph_of(operand, [x])
    memory = Memory({graph.parameters[0]: Buffer(FLOAT16, x.size)})
    element = Inliner(memory).read(graph.outputs[0], work.m.expr() * 40 + work.k.expr())
    found = tilings.Arithmetic.of(replace(work, a=element), PROFILES["sm86"])
    assert found.dtype == (FLOAT16 if is_exact else FLOAT32)


def test_float32_is_rounded_only_under_tf32(device):
    a, b = whole(40, 24), whole(24, 48, low=-2)
    a[0, 0] = np.array(0x7FFFFFFF, np.uint32).view(FLOAT32)  # rounding must not make it a number
    exact, rounded = a * np.float32(1 + 3 * 2**-12), a * np.float32(1 + 2**-10)
    rounded[np.abs(a) == 3] = a[np.abs(a) == 3] * np.float32(1 + 2**-9 / 3)
    assert_same(computed(having(device, "mma80"), compose.matmul, exact, b), [exact @ b])
    actual = computed(having(device, "mma80", tf32=True), compose.matmul, exact, b)
    assert_same(actual, [rounded @ b])


@pytest.mark.parametrize("profile", ["gfx803", "gen9", "sm86"])
@pytest.mark.parametrize("channels", [24, 48, 96])
def test_tiles_fit_channels_that_are_no_power_of_two(profile, channels):
    dtype = FLOAT16 if profile == "sm86" else FLOAT32
    a, b = (np.broadcast_to(np.zeros((), dtype), x) for x in ((3 << 15, 288), (288, channels)))
    section = first_section(PROFILES[profile], compose.matmul, a, b)
    assert section.multiply_adds == a.size * channels


@pytest.mark.parametrize(
    ("m", "k", "n"), [(300, 40, 24), (48, 300, 48), pytest.param(24, 50, 301, marks=slow)]
)
def test_such_tiles_give_the_product(device_as, m, k, n):
    device, a, b = device_as("gen9"), whole(m, k), whole(k, n, low=-2)
    tunable = first_section(device.profile, compose.matmul, a, b).tunable
    shape = (*(x // 4 if x < 50 else 32 for x in (m, n)), 1, 1, 16, 0)
    device.profile = replace(device.profile, choices={tunable.key: shape})
    assert first_section(device.profile, compose.matmul, a, b).group % 3 == 0
    assert_same(computed(device, compose.matmul, a, b), [a @ b])


def probe_of(name):
    return next(x.probe for x in INSTRUCTIONS if x.name == name)


@pytest.mark.parametrize("unit", [pytest.param(x, marks=[slow] * (x != "mma75")) for x in UNITS])
def test_the_emulation_passes_the_probe(device, unit):
    probe_of(unit)(having(device, unit))


def test_tf32_needs_a_probe_of_its_own(device):
    device = having(device, "mma80")
    device.info = replace(device.info, instructions="mma80")
    with pytest.raises(DeviceError, match="no schedule"):
        probe_of("tf32")(device)
    assert not device.profile.tf32


@slow
def test_the_emulation_of_tf32_passes_the_probe(device):
    probe_of("tf32")(having(device, "mma80"))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("lane / 4 + r / 2 * 8", "lane / 4 * 2 + r / 2"),
        pytest.param("+ x.s0 *", "+ (fabs(x.s0) < 0x1p-14f ? 0 : x.s0) *", marks=slow),
        pytest.param("+ x.s0 *", "+ (isinf(x.s0) ? 65504 : x.s0) *", marks=slow),
    ],
    ids=["layout", "denormals", "infinity"],
)
def test_a_faulty_instruction_fails_the_probe(device, monkeypatch, old, new):
    text = matrix_instructions.definition
    monkeypatch.setattr(matrix_instructions, "definition", lambda *x: text(*x).replace(old, new))
    device = having(device, "mma75")
    device.builder = Builder(device.context, device.handle, device.info)
    with pytest.raises(DeviceError, match="elements are wrong"):
        probe_of("mma75")(device)


@pytest.mark.parametrize(
    ("vendor", "name", "extensions", "tried"),
    [
        ("NVIDIA", "GeForce RTX 4070", "", "mma80 mma75"),
        ("NVIDIA", "GeForce RTX 2060", "", "mma75"),
        ("NVIDIA", "GeForce GTX 1660", "", ""),
        ("AMD", "gfx1201", "", "wmma12 dot2"),
        ("AMD", "gfx1103", "", "wmma11 dot2"),
        ("AMD", "gfx1031", "", "dot2"),
        ("AMD", "gfx1010", "", ""),
        ("Intel", "Arc A770", DPAS, "dpas8"),
        ("Intel", "Arc B580", DPAS, "dpas16"),
        ("Intel", "Arc Graphics", "", ""),
    ],
)
def test_a_card_has_only_the_unit_that_passed(device, vendor, name, extensions, tried):
    info = replace(device.info, vendor=vendor, name=name, extensions=extensions, is_gpu=True)
    assert [x.name for x in INSTRUCTIONS if x.kind == "product" and x.suits(info)] == tried.split()
    assert (profile_for(info).matrix, profile_for(info).dot2) == (None, False)
    for unit in tried.split():
        profile = profile_for(replace(info, instructions=unit))
        assert profile.dot2 if unit == "dot2" else profile.matrix == unit
