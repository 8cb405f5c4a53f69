"""`anygpu bench` and `anygpu selftest`."""

from __future__ import annotations

import json

import numpy as np
import pytest

from anygpu.analysis import cases, clblast
from anygpu.analysis.cases.products import Product
from anygpu.cli.main import main
from anygpu.kernels.language import functions
from anygpu.runtime.measuring import peaks

COMMAND = "import runpy; runpy.run_module('anygpu', run_name='__main__')"


def test_bench_checks_and_times_beside_tensorflow(python):
    words = ["37x129", "200x1x50 forward and", "scatter", "64x128x64 forward and"]
    found = json.loads(python(COMMAND, "bench", *words, "--rounds=1", "--json").stdout)
    families = [x["name"].split()[0] for x in found["cases"]]
    assert families == ["scatter", "matmul", "lstm", "gru", "attention"]
    assert all("TensorFlow CPU" in x["seconds"] for x in found["cases"])
    product = found["cases"][1]
    flops = 2 * 37 * 129 * 53 / product["seconds"]["anygpu"]
    assert product["share_of_peak"] == pytest.approx(flops / found["peaks"]["flops"])


def test_bench_and_selftest_need_no_tensorflow(python):
    script = """
        import sys
        sys.modules["tensorflow"] = None
        from anygpu.cli.main import main
        assert main(["bench", "gru 200x1x50 forward and", "--rounds=1"]) == 0
        assert main(["selftest", "pad"]) == 0
    """
    text = python(script).stdout
    assert "TensorFlow" not in text
    for words in ("Measured peaks", "Of bandwidth", "gru 200x1x50", "driver", "self-test passed"):
        assert words in text


def test_the_overview_has_every_family():
    families = {case.name.split()[0] for case in cases.OVERVIEW}
    assert families >= {"map", "reduce", "scatter", "matmul", "conv", "lstm", "attention"}
    assert {*cases.OVERVIEW} <= {*cases.CASES}


@pytest.mark.slow
@pytest.mark.skipif(not clblast.library(), reason="needs CLBlast")
def test_clblast_computes_the_same_product(device):
    a, b = (np.arange(n * 7, dtype=np.float32).reshape(7, n) for n in (5, 3))
    theirs = clblast.prepare(clblast.library(), device, Product(5, 7, 3, "a"), [a, b])
    theirs.launch()
    np.testing.assert_array_equal(theirs.results()[0], a.T @ b)


def test_the_peak_kernel_does_the_arithmetic_that_it_counts(device):
    step = peaks._arithmetic(device.profile, "fma")
    written = sum("fma(" in line for line in step.body) * (peaks._ITERATIONS // 16)
    assert step.effort == written * step.items * device.profile.simd_width


def test_selftest_reports_a_wrong_kernel(monkeypatch, device, capsys):
    monkeypatch.setitem(functions._ARITHMETIC, "multiply", "+")
    assert main(["selftest", "map: broadcast", "pad", "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert [x["status"] for x in found["checks"]] == ["failed", "passed"]
    assert "elements are wrong" in found["checks"][0]["reason"]
    assert (found["passed"], found["device"]) == (False, device.info.name)


def test_selftest_lists_its_checks_for_an_unknown_word(capsys):
    assert main(["selftest", "nothing"]) == 1
    assert "map: broadcast" in capsys.readouterr().err
