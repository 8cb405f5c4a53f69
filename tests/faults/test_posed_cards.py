"""Memory, waits, resets and training on the cards that the layer poses as."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from faults import cards
from faults.cards import MIB

SMALL_CARD = replace(cards.RX_580, memory=2048 * MIB, largest_allocation=523029376, taken=200 * MIB)


def slow(*values, **keywords):
    return pytest.param(*values, marks=pytest.mark.slow, **keywords)


@pytest.mark.parametrize(
    ("card", "checks"),
    [
        ("rx580", "check_memory spills reset"),
        ("apu", "an_apu largest"),
        ("a770", "events sleep reset"),
        ("rtx3060", "events sleep reset"),
    ],
)
def test_the_runtime(script, layer, card, checks):
    script("posed_card", *checks.split(), **cards.posing(cards.CARDS[card], layer))


@pytest.mark.parametrize(
    ("card", "checks"),
    [
        pytest.param(SMALL_CARD, "small_card receipts checkpoint", id="a small AMD card"),
        pytest.param(cards.HD_620, "hang", id="hd620"),
        slow(cards.RYZEN_APU, "an_apu", id="apu"),
    ],
)
def test_tensorflow(script, layer, card, checks):
    script("posed_step", *checks.split(), **cards.posing(card, layer))


def losses(*arguments, **variables):
    ended = subprocess.run(
        [sys.executable, "-m", *arguments],
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        timeout=3600,  # only so that a hang ends
    )
    assert ended.returncode == 0, ended.stderr
    print(ended.stdout)
    return ended.stdout, [
        float(x) for x in re.findall(r"^epoch \d+: loss (\S+)", ended.stdout, re.M)
    ]


DEMO = ["--epochs", "3", "--steps", "10"]


@pytest.fixture(scope="module")
def stock_losses():
    return losses("anygpu.examples.characters", *DEMO, "--sample=0", ANYGPU_VISIBLE_DEVICES="-1")[1]


@pytest.mark.parametrize("name", [x if x == "rx580" else slow(x) for x in cards.CARDS])
def test_the_demo_trains_to_the_losses_of_the_cpu(layer, stock_losses, name):
    card = cards.CARDS[name]
    output, got = losses("anygpu", "demo", *DEMO, **cards.posing(card, layer))
    assert f"({card.platform})" in output and "Training on the GPU" in output
    assert re.findall("ran on the CPU: (.*)", output) == ["Qr x1"]  # the orthogonal initializer
    assert stock_losses[0] > stock_losses[1] > stock_losses[2]
    np.testing.assert_allclose(got, stock_losses, rtol=0, atol=0.0015)  # they have three decimals
