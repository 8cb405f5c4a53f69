"""Saving a training step, and `anygpu step`."""

from __future__ import annotations

import gzip
import json

import numpy as np
import pytest

from anygpu.cli.main import main
from anygpu.ir import evaluate
from anygpu.ir.symbolic.sizes import Scope
from anygpu.kernels.language import functions
from anygpu.runtime.execution import step_file
from anygpu.runtime.execution.step_file import SavedStep, Spread
from anygpu.runtime.selftest.checks import CHECKS


def saved(check, folder):
    scope, path = Scope(), folder / "check.step"
    step_file.write(path, SavedStep(check.graph(scope), scope, (*map(Spread.of, check.arrays()),)))
    return path


def named(title):
    return next(x for x in CHECKS if x.title == title)


def test_every_family_keeps_its_meaning_in_a_file(tmp_path):
    for check in (x for x in CHECKS if x.is_small):
        step, arrays = step_file.read(saved(check, tmp_path)), check.arrays()
        results = evaluate.run(step.example(), arrays), evaluate.run(check.graph(), arrays)
        for actual, expected in zip(*results, strict=True):
            np.testing.assert_array_equal(actual, expected, check.title, strict=True)
        assert [(x.shape, x.dtype) for x in step.arrays()] == [(x.shape, x.dtype) for x in arrays]


def test_a_keras_step_is_timed_and_checked_without_tensorflow(python, tmp_path):
    train = """
        import keras, numpy as np
        layers = keras.layers
        model = keras.Sequential([keras.Input([None, 3]), layers.GRU(4), layers.Dense(2)])
        model.compile("adam", "mse")
        for length in (5, 7):
            model.train_on_batch(np.random.rand(2, length, 3), np.random.rand(2, 2))
    """
    python(train, ANYGPU_SAVE_STEPS=tmp_path / "steps")
    last = sorted((tmp_path / "steps").glob("*-training.step"))[-1]
    assert step_file.read(last).symbols == [7]
    command = """
        import sys
        sys.modules["tensorflow"] = None
        from anygpu.cli.main import main
        sys.exit(main(["step", sys.argv[1], "--json", "--rounds=1"]))
    """
    (step,) = json.loads(python(command, last).stdout)["steps"]
    assert step["faults"] == [] and step["launches"] > 0 and step["seconds"] > 0
    assert step["updated_elements"] >= 3 * 118  # the weights, and Adam's two moments


def test_a_wrong_kernel_fails_the_check(tmp_path, monkeypatch, capsys):
    path = str(saved(named("map: symbolic sizes"), tmp_path))
    assert main(["step", path, "--rounds=1"]) == 0
    monkeypatch.setitem(functions._ARITHMETIC, "multiply", "+")
    assert main(["step", path, "--rounds=1"]) == 1
    assert "elements are wrong" in capsys.readouterr().out


def changed(**entries):
    return lambda raw: gzip.compress(
        json.dumps(json.loads(gzip.decompress(raw)) | entries).encode()
    )


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda raw: raw[:-9], "damaged"),
        (lambda _: gzip.compress(b"[1]"), "not a saved step"),
        (changed(version=99), "version 99"),
        (changed(graph={"nodes": [["NOTHING", [], [], "float32", None]]}), "malformed"),
        (changed(inputs=[]), "inputs are not described"),
        (changed(sizes=[[[1, ["axis", "a; b", 3]]]]), "not a plain word"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, capsys, damage, words):
    path = saved(named("map: broadcast"), tmp_path)
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert main(["step", str(path)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line and path.name in line
