"""A file that the first release wrote must open for ever, whole. `write.py` has its program."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pytest

from anygpu.cli.main import main
from anygpu.runtime.execution import standalone, step_file

FILE = Path(__file__).with_name("many_primitives.step")
# TensorFlow's CPU kernel gives these for the seed (3, 11).
UNIFORM = [0.70439816, 0.03887546, 0.87905967, 0.54394102, 0.46572876]
UNIFORM += [0.77681613, 0.07532549, 0.25828516, 0.34655225]


def expected(weights, keys, _, images, filters, rows, sequence):
    states = [np.zeros((3, 4))]
    for x in sequence:
        states.append(np.tanh(x + states[-1] @ weights))
    padded = np.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    return [
        np.tensordot(windows, filters, [(4, 5, 3), (0, 1, 2)]).max((1, 2)),
        np.eye(6)[keys].T @ rows,
        rows.cumsum(1)[keys] * [1, 2, 3, 5, 7],
        np.hstack([np.sort(rows), rows.astype(np.float16)]),
        UNIFORM,
        states[1:],
        weights - states[-1].T @ states[-1] / 4,
    ]


@pytest.mark.parametrize(("profile", "length"), [("cpu8", 8), ("gfx803", 11)])
def test_it_computes_what_its_program_does(device_as, profile, length):
    step, device = step_file.read(FILE), device_as(profile)
    arrays = step.arrays()
    arrays[2], arrays[6] = np.int32([3, 11]), np.resize(arrays[6], (length, 3, 4))
    executable = standalone.build(device, step.graph, step.scope)
    with standalone.loaded(device, step.graph, executable, [length], arrays) as ready:
        ready.launch()
        for actual, wanted in zip(ready.results(), expected(*arrays), strict=True):
            np.testing.assert_allclose(actual, wanted, 0, 2e-5 * np.abs(wanted).max())


def test_it_keeps_its_sizes_and_statistics_and_the_command_takes_it():
    step = step_file.read(FILE)
    assert (step.symbols, len(step.spreads)) == ([8], 7)
    weights, keys = step.spreads[:2]
    figures = [weights.lowest, weights.highest, weights.mean, weights.deviation]
    assert figures == pytest.approx([-0.7431226, 0.4114346, -0.1368095, 0.3273252])
    assert (keys.lowest, keys.highest) == (0, 5)
    assert main(["step", str(FILE), "--rounds=1"]) == 0
