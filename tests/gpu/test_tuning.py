"""Tuning. A made-up clock decides the races, so that no test depends on speed."""

from __future__ import annotations

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
from graphs import graph_of

from anygpu.cli.main import main
from anygpu.compiler.program import compile_graph
from anygpu.ir import compose
from anygpu.ir.symbolic.sizes import Scope
from anygpu.kernels.profile import PROFILES
from anygpu.kernels.schedules import choices
from anygpu.runtime.execution import preparing, standalone, step_file
from anygpu.runtime.execution.binding import Slot
from anygpu.runtime.execution.step_file import SavedStep, Spread
from anygpu.runtime.measuring import tuning

RANDOM = np.random.default_rng(0)
ARRAYS = [RANDOM.standard_normal(x, np.float32) for x in ((72, 520), (520, 68))]
GRAPH = graph_of(compose.matmul, ARRAYS)
IN_ORDER, SPLIT = (8, 8, 2, 1, 8, 0), (8, 8, 1, 1, 16, 2)


@pytest.fixture
def card(device, setenv, tmp_path, monkeypatch):
    """Its cache is empty, every product counts as hot, and each candidate beats those before."""
    setenv(ANYGPU_CACHE_DIR=tmp_path, ANYGPU_TUNE=1000, ANYGPU_PROFILE="gfx803")
    monkeypatch.setattr(tuning, "HOT", 1)
    monkeypatch.setattr(tuning, "_if_faster", lambda candidate, default, best: best / 2)
    monkeypatch.setattr(choices, "candidates", lambda *_: [IN_ORDER, SPLIT])
    other = copy.copy(device)
    other.profile = PROFILES["gfx803"]
    return other


def prepared(device, **options):
    executable = preparing.prepare(device, GRAPH, Scope(), [Slot(0), Slot(1)], [Slot(2)], **options)
    with standalone.loaded(device, GRAPH, executable, [], ARRAYS) as ready:
        ready.launch()
        return executable.program.kernels[0].name, ready.results()[0].tobytes()


def searched(device, candidates):
    (tunable,) = tuning.hottest(compile_graph(GRAPH, device.profile))
    return tuning.search(device, tunable, Scope(), candidates, math.inf)


def test_automatic_tuning_keeps_the_bits_and_is_remembered(card, monkeypatch):
    default, tuned = prepared(card), prepared(card, may_tune=True)
    assert tuned[0] != default[0] and tuned[1] == default[1]
    monkeypatch.setattr(tuning, "search", None)
    assert prepared(card, may_tune=True) == tuned
    card.info = replace(card.info, driver="a newer one")
    assert prepared(card) == default


@pytest.mark.parametrize("seconds", [None, 0])
def test_nothing_is_tuned_on_the_cpu_device_unasked_or_without_time(card, setenv, seconds):
    setenv(ANYGPU_TUNE=seconds)
    prepared(card, may_tune=True)
    assert tuning.known(card, True) == {}


def test_the_command_may_reorder_sums_but_determinism_ignores_that(card, tmp_path, capsys):
    path, default = tmp_path / "a.step", prepared(card)
    step_file.write(path, SavedStep(GRAPH, Scope(), (Spread(-1, 1, 0, 1),) * 2))
    assert main(["tune", str(path)]) == 0
    assert "4.00x" in capsys.readouterr().out
    assert list(tuning.known(card, True).values()) == [SPLIT]
    assert prepared(card)[1] != default[1]
    assert prepared(card, may_reorder=False)[1] == default[1]


def test_a_wrong_candidate_cannot_win(card, monkeypatch):
    real = choices.with_choice

    def spoiled(work, title, profile, choice):
        first, *rest = real(work, title, profile, choice)
        body = tuple(x.replace("mad(", "mad(1.01f * ") for x in first.body)
        return [replace(first, body=body) if choice else first, *rest]

    monkeypatch.setattr(choices, "with_choice", spoiled)
    assert searched(card, [IN_ORDER, SPLIT]) == tuning.Outcome((), (), 1, rejected=2)


@pytest.mark.parametrize(
    ("times", "ratio"), [([1, 2, 1.2, 2], 0.6), ([1, 2, 1.95, 2], None), ([2, 2], None)]
)
def test_a_winner_is_clearly_faster_twice(monkeypatch, device, times, ratio):
    clock = iter(times)
    monkeypatch.setattr(tuning.timing, "best_seconds", lambda *_: next(clock))
    side = standalone.Loaded(device, GRAPH, None, None, None)
    assert tuning._if_faster(side, side, 1) == ratio


def test_a_cpu_schedule_can_be_tuned_by_the_command_alone(card, device):
    choice = (device.profile.local_bytes // 2, 2 * device.profile.compute_units)
    assert searched(device, [choice]) == tuning.Outcome((), choice, 2, rejected=0)


@pytest.mark.parametrize(
    ("text", "words"), [(None, "there is no script"), ("exit(3)", "status 3 and ran no Keras step")]
)
def test_a_script_without_steps_is_an_error(tmp_path, capsys, text, words):
    if text:
        (tmp_path / "a.py").write_text(text)
    assert main(["tune", str(tmp_path / "a.py")]) == 1
    assert words in capsys.readouterr().err


@pytest.mark.slow
def test_a_tuned_script_finds_its_schedules_unless_it_is_deterministic(python, tmp_path):
    script = tmp_path / "train.py"
    script.write_text("""
import sys, tensorflow as tf
from anygpu.runtime.measuring import tuning
from anygpu.kernels.schedules import choices
real = choices.with_choice
choices.with_choice = lambda *x: print("chosen", x[-1]) or real(*x)
if sys.argv[1:]:
    tf.config.experimental.enable_op_determinism()
x = tf.ones([512, 512])
assert float(tf.function(lambda x: tf.reduce_max(tf.nn.relu(x @ x)))(x)) == 512
""")
    command = f"""
        import sys
        from anygpu.cli.main import main
        from anygpu.runtime.measuring import tuning
        tuning._if_faster = lambda candidate, default, best: best / 2
        tuning.choices.candidates = lambda *_: [{IN_ORDER}, {SPLIT}]
        sys.exit(main(["tune", {str(script)!r}]))
    """
    variables = {"ANYGPU_PROFILE": "gfx803", "ANYGPU_CACHE_DIR": tmp_path / "cache"}
    assert "1x512x512x512" in python(command, **variables).stdout
    assert f"chosen {SPLIT}" in python(script.read_text(), **variables).stdout
    deterministic = python(script.read_text(), "deterministic", **variables).stdout
    assert f"chosen {IN_ORDER}" in deterministic and str(SPLIT) not in deterministic
