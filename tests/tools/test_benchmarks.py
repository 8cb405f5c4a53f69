"""The tables of `benchmarks/`, and their checks that the columns do the same work."""

from __future__ import annotations

import pytest

import eager
import tables


def cell(*milliseconds, **changes):
    figures = {"first_step": 2.5, "losses": [2.0, 1.9, 1.8], "weights": 1000}
    return figures | {"samples": [x / 1e3 for x in milliseconds]} | changes


def test_a_row_has_medians_spreads_and_ratios_against_the_fastest():
    row = {"anygpu": cell(9, 10, 11, peak=3 << 20), "stock": cell(30, 30, 30)}
    row |= {"xla": cell(20, 20, 20), "pytorch": cell(5, 5, 5, losses=[7, 7, 7])}
    cells = {"rows_lstm": row | {"compiled": {"over": 90}}}
    text = tables.markdown(cells, "A processor")
    times = "10.0 ±5% | 30.0 ±0% | 20.0 ±0% | 5.00 ±0% | timed out (90 s)"
    assert f"| LSTM(64) over 28 steps | 64 | {times} | 3.00 | 2.00 | 0.50 | 3 |" in text
    assert "| 64 | 2.5 | 2.5 |" in text
    assert list(tables.faults(cells)) == []


@pytest.mark.parametrize(
    ("column", "wrong", "words"),
    [
        ("anygpu", cell(1, losses=[2.01, 1.9, 1.8]), "losses"),
        ("xla", cell(1, losses=[2.0, 2.0, 2.0]), "losses"),
        ("pytorch", cell(1, weights=900), "900 weights"),
        ("anygpu", {"error": "exit status 1"}, "exit status 1"),
    ],
)
def test_a_column_that_does_other_work_is_a_fault(column, wrong, words):
    (fault,) = tables.faults({"unet": {"stock": cell(1), column: wrong}})
    assert column in fault and words in fault


def test_eager_work_is_compared_over_all_rounds_and_by_its_results():
    def run(result, *microseconds):
        return {"op": {"samples": [x / 1e6 for x in microseconds], "result": result}}

    *_, row = eager.table([run(1, 8, 10), run(1, 90)], [run(1, 15)])
    assert row.endswith("| 10.0 | 15.0 | 1.50 |")
    assert not list(eager.faults(run(1, 1), run(1.00001, 1)))
    assert list(eager.faults(run(1, 1), run(1.1, 1))) == ["FAILED op: the result is 1.1, against 1"]
