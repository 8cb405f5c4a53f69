"""The comparison that decides whether a program of the suite agrees."""

import numpy as np
import pytest

import run

STOCK = [np.array([100.0, 0.001]), np.array([3, 4])]


@pytest.mark.parametrize(
    ("ours", "expected"),
    [
        ([[100.1, 0.002], [3, 4]], ""),
        ([[101.0, 0.001], [3, 4]], "result 0 is off by 1 of 1e+02"),
        ([[100.0, np.nan], [3, 4]], "result 0 is off by nan of 1e+02"),
        ([[100.0, 0.001], [3, 5]], "result 1 differs"),
        ([[100.0, 0.001]], "the results' shapes differ"),
    ],
)
def test_a_difference_is_named(ours, expected):
    assert run.difference([np.array(x) for x in ours], STOCK, np.inf) == expected


def test_the_norm_decides_how_much_one_element_counts():
    stock = np.ones(400)
    ours = stock + 0.01 * (np.arange(400) == 7)
    assert run.difference([ours], [stock], np.inf) == "result 0 is off by 0.01 of 1"
    assert run.difference([ours], [stock], 2) == ""
    assert run.difference([stock * 1.01], [stock], 2) == "result 0 is off by 0.2 of 20"


def test_zeros_prove_nothing():
    assert "all zeros" in run.difference([np.zeros(3)], [np.zeros(3)], 2)
