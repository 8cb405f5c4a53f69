"""Generated programs, and those that once failed, against stock TensorFlow."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from pathlib import Path

import pytest

from programs import labels
from programs.checking import Checker
from programs.grammar import Term, generate
from programs.source import text_of

SEEDS = range(36)
FOUND = sorted(Path(__file__).with_name("found").glob("*.txt"))
HEAD = """
SIZES, MODE, GRADIENTS, ALIASED = [(2, 2)], "any size", False, False
def program(a, b, r, h, ids, k):
"""
ON_OURS = "tf.config.list_logical_devices('GPU')"


@contextlib.contextmanager
def checking(*profiles):
    with contextlib.closing(Checker(profiles)) as checker:
        yield checker


@pytest.mark.parametrize(("profile", "seeds"), [("cpu", SEEDS[::2]), ("gfx803", SEEDS[1::2])])
def test_programs_agree_and_really_run_on_the_device(profile, seeds):
    texts = [text_of(generate(seed)) for seed in seeds]
    texts += [path.read_text() for path in FOUND]
    with checking(profile) as checker:
        for text in texts:
            assert not checker.check(text), text
    counts = checker.counts[profile]
    assert counts[labels.COMPARED] == len(texts)
    assert not counts[labels.UNTRACED]
    assert counts[labels.KERNELS] >= 0.8 * len(texts)
    assert all(counts[x] for x in (labels.PRIMITIVE, labels.BRANCH, labels.GRADIENTS, labels.ERROR))


@pytest.mark.slow
def test_a_planted_fault_is_found_and_shrunk():
    program, planted = generate(0), Term("statement", f"h = h + len({ON_OURS})")
    program = replace(program, body=replace(program.body, parts=(*program.body.parts, planted)))
    with checking("cpu") as checker:
        fault = checker.check(text_of(program))["cpu"]
        small, fault = checker.shrink(program, "cpu", fault)
    assert fault.startswith("wrong value")
    assert (small.body.parts, len(small.sizes)) == ((planted,), 1)


@pytest.mark.slow
def test_a_crash_and_a_hang_are_reported_and_survived():
    with contextlib.closing(Checker(["cpu"], patience=20)) as checker:
        for kind, call in [("crash", "os._exit(9)"), ("hang", "time.sleep(999)")]:
            text = f"import os, time{HEAD}    if {ON_OURS}: {call}\n    return [a + 1]"
            assert checker.check(text)["cpu"].startswith(kind)
        assert not checker.check(f"{HEAD}    return [a + 1]")
