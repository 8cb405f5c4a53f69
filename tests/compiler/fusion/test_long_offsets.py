"""Long chains of views give NumPy's elements, from source that grows no faster than they do."""

from __future__ import annotations

import itertools
import random

import numpy as np
import pytest
from graphs import assert_same, computed, graph_of

from anygpu.compiler.program import compile_graph
from anygpu.ir import compose
from anygpu.ir.dtypes import INT32
from anygpu.ir.symbolic.sizes import Scope
from anygpu.ir.value import Value
from anygpu.kernels.kernel import program_source
from anygpu.kernels.profile import PROFILES, cpu_profile

SIDES = (6, 10, 7)
SOURCE_FOR_A_LINK = 3000  # characters


def shuffled(x, choose):
    """The new axes never line up with the old ones."""
    rows, shape = x.shape[0], choose.sample(SIDES, 3)
    order = choose.choice(list(itertools.permutations(range(4)))[1:])
    return x.reshape([rows, *shape]).transpose(order).reshape([rows, *SIDES])


def shuffled_and_added(x, choose):
    return shuffled(x, choose) + choose.randrange(3)


def skewed(x, choose):
    """Views follow each other directly, and some of their positions are negative."""
    a, b = choose.sample([1, 2, 3], 2)
    step = choose.choice([-3, -1, 2])

    def source(*at):
        return [(i + at[b] * step // 2) % x.shape[a] if k == a else i for k, i in enumerate(at)]

    if isinstance(x, Value):
        return x.view(x.shape, source)
    return x[tuple(source(*np.indices(x.shape)))]


def gathered(x, choose):
    order = choose.sample(range(SIDES[1]), SIDES[1])
    return shuffled(x, choose).take(
        compose.literal(order, INT32) if isinstance(x, Value) else order, 2
    )


LINKS = [shuffled, shuffled_and_added, skewed, gathered]


def chain(links, length, seed=0):
    def function(x):
        choose = random.Random(seed)
        for _ in range(length):
            x = choose.choice(links)(x, choose)
        return x

    return function


def counted(rows=3):
    return np.arange(rows * np.prod(SIDES), dtype=np.int32).reshape(rows, *SIDES)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("link", LINKS)
def test_the_source_grows_as_the_chain_does(link, symbolic):
    def function(x):
        return chain([link], 24)(x.reshape([x.shape[0], *SIDES]))

    graph = graph_of(function, [counted()], Scope() if symbolic else None)
    source = program_source(compile_graph(graph, PROFILES["gfx803"]).kernels)
    assert len(source) < 24 * SOURCE_FOR_A_LINK


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(k, marks=pytest.mark.slow) for k in range(1, 9))]
)
@pytest.mark.parametrize("profile", ["cpu8", "gfx803"])
def test_a_chain_moves_elements_as_numpy_does(device_as, profile, seed):
    function = chain(LINKS, 20, seed)
    actual = computed(device_as(profile), function, counted(), symbolic=seed % 2 == 0)
    assert_same(actual, [function(counted())])


def test_a_chain_that_starts_from_positions(device):
    def function(x):
        return chain([skewed], 20)(compose.iota(x.shape, 2, INT32)) + x

    expected = chain([skewed], 20)(np.indices((3, *SIDES), np.int32)[2]) + counted()
    assert_same(computed(device, function, counted()), [expected])


def test_views_that_cancel_stay_in_one_kernel():
    def function(x):
        for _ in range(10):
            x = x.transpose([3, 1, 0, 2]) + 1
        return x

    graph = graph_of(function, [counted()], Scope())
    (kernel,) = compile_graph(graph, cpu_profile(2, 8)).kernels
    assert len(kernel.sections) == 1


@pytest.mark.parametrize("profile", ["cpu8", "gfx803"])
def test_nested_divisions_of_negative_positions_are_written_once(device_as, profile):
    def formula(i):
        for k in range(14):
            i = (5 * k - 3 * i) // 2
        return i

    def function(x):
        return compose.from_position(x.shape, formula, INT32) + x

    zeros, device = np.zeros(40, np.int32), device_as(profile)
    (kernel,) = compile_graph(graph_of(function, [zeros]), device.profile).kernels
    assert len(kernel.source) < 14 * 500
    assert_same(computed(device, function, zeros), [formula(np.arange(40, dtype=np.int32))])
