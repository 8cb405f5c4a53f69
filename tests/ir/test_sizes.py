"""Symbolic sizes against Python's integers."""

from __future__ import annotations

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anygpu.ir.symbolic.positions import Place
from anygpu.ir.symbolic.ranges import fits, magnitudes, wrapped
from anygpu.ir.symbolic.sizes import (
    Axis,
    Scope,
    Undecided,
    ceil_div,
    fold,
    greatest,
    least,
    never_negative,
    same,
    same_shape,
    substitute,
)
from anygpu.ir.symbolic.valuation import Valuation

COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
SYMBOLS = ["s0", "s1"]
# Each with its meaning for integers.
FUNCTIONS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "min": (least, min),
    "max": (greatest, max),
    "//": (operator.floordiv, operator.floordiv),
    "%": (operator.mod, operator.mod),
}


def trees(*names):
    divisors = st.integers(1, 6) | st.sampled_from(
        [*SYMBOLS, ("*", "s0", "s1"), ("+", "s1", 1), -2]
    )
    return st.recursive(
        st.sampled_from(names) | st.integers(-4, 8),
        lambda x: (
            st.tuples(st.sampled_from(["+", "-", "*", "min", "max"]), x, x)
            | st.tuples(st.sampled_from(["//", "%"]), x, divisors)
        ),
        max_leaves=6,
    )


def value(tree, names, plain):
    if isinstance(tree, tuple):
        return FUNCTIONS[tree[0]][plain](*(value(x, names, plain) for x in tree[1:]))
    return names.get(tree, tree)


def symbolic(example):
    scope = Scope()
    s0, s1 = map(scope.symbol, example)
    return scope, {"s0": s0, "s1": s1, "i": Axis("i", s0).expr(), "j": Axis("j", 4).expr()}


def points(s0, s1):
    return [{"s0": s0, "s1": s1, "i": i, "j": j} for i in range(s0) for j in range(4)]


pairs = st.tuples(st.integers(1, 9), st.integers(1, 9))
positions = trees(*SYMBOLS, "i", "j")
thorough = settings(max_examples=300)


@thorough
@given(positions, pairs)
def test_simplifying_keeps_the_value_and_the_sign(tree, sizes):
    scope, names = symbolic((3, 5))
    size = value(tree, names, False)
    for point in points(*sizes):
        expected = value(tree, point, True)
        assert fold(size, lambda x, at=point: at[getattr(x, "name", x.key)]) == expected
        assert expected >= 0 or not never_negative(size)
    assert not scope.guards


@thorough
@given(trees(*SYMBOLS), pairs)
def test_a_size_has_its_value_once_the_symbols_have_theirs(tree, sizes):
    scope, names = symbolic((3, 5))
    size, point = value(tree, names, False), points(*sizes)[0]
    assert Valuation(sizes)(size) == value(tree, point, True)
    assert substitute(size, dict(zip(scope.symbols, sizes, strict=True))) == value(
        tree, point, True
    )


@thorough
@given(positions, positions, st.sampled_from(COMPARISONS), pairs, st.lists(pairs, max_size=5))
def test_a_comparison_is_right_wherever_its_guards_hold(a, b, compare, example, others):
    scope, names = symbolic(example)
    try:
        answer = compare(value(a, names, False), value(b, names, False))
    except Undecided:
        assert "'i'" in str((a, b)) or "'j'" in str((a, b))
        return
    for sizes in (example, *others):
        holds = Valuation(sizes).satisfies(scope.guards.values())
        assert holds or sizes != example
        for point in points(*sizes) if holds else ():
            assert compare(value(a, point, True), value(b, point, True)) == answer


@thorough
@given(positions, st.integers(1, 40), st.sampled_from(["int8", "uint8"]), pairs, pairs)
def test_a_size_that_fits_a_type_does_so_wherever_the_guards_hold(
    tree, scale, name, example, other
):
    scope, names = symbolic(example)
    size, limits = value(tree, names, False) * scale, np.iinfo(name)
    is_within, bound = fits(size, np.dtype(name)), next(magnitudes(size))
    for sizes in (example, other):
        holds = is_within and Valuation(sizes).satisfies(scope.guards.values())
        for point in points(*sizes):
            number = value(tree, point, True) * scale
            assert abs(number) <= Valuation(sizes)(bound)
            assert limits.min <= number <= limits.max or not holds
            assert wrapped(number, np.dtype(name)) == np.int64(number).astype(name)


def test_a_flat_position_splits_without_a_division():
    _, names = symbolic((3, 5))
    flat = names["j"] * names["s0"] + names["i"]
    assert same(flat // names["s0"], names["j"])
    assert same(flat % names["s0"], names["i"])
    assert same(ceil_div(4 * names["s1"], 4), names["s1"])


def test_taking_the_value_of_a_size_fixes_it():
    scope, names = symbolic((3, 5))
    assert int(names["s1"] * 2) == 10
    assert [Valuation([3, n]).satisfies(scope.guards.values()) for n in (5, 6)] == [True, False]
    with pytest.raises(Undecided):
        int(names["i"])


def test_blocks_that_are_put_in_front_of_a_batch_come_back_out():
    _, names = symbolic((3, 5))
    block = Axis("image", 4 * names["s0"]).expr() // names["s0"]
    assert same((2 * names["j"] + block // 2) // 2, names["j"])
    assert not never_negative(2 - block)


def test_a_size_that_is_rounded_up_keeps_its_sign():
    _, names = symbolic((3, 5))
    assert same(-(-names["s0"] // 4), ceil_div(names["s0"], 4))


def test_a_place_keeps_the_coordinates_that_a_reshape_leaves_alone():
    """Nothing but the place shows that the last one is within its axis."""
    _, names = symbolic((3, 5))
    s0, s1, i, j = names.values()
    place = Place((j, i, column := i * j), (4, s0, s1 + 2))
    assert same_shape(place.within((4 * s0, 1, s1 + 2)), (j * s0 + i, 0, column))
    assert same_shape(place.within((2, 2, s0, s1 + 2)), (j // 2, j % 2, i, column))
