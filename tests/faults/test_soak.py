"""`anygpu soak`, in its quick form."""

from __future__ import annotations

import pytest
import tensorflow as tf

from anygpu.cli.main import main
from anygpu.tensorflow.benchmark import soak

pytest.importorskip("psutil")


def test_a_short_soak_passes(fallbacks, setenv, capsys):
    setenv(ANYGPU_VISIBLE_DEVICES="cpu,cpu")  # so that it is put back afterwards
    assert main(["soak", "--steps", "300", "--models", "4"]) == 0
    assert "within its limits" in capsys.readouterr().out


def test_a_leak_is_found(plugin):
    kept = []
    faults = soak._faults(
        "step", 2, lambda _: kept.append(tf.ones(1 << 14) * 2) or 0, 1 << 30, print
    )
    assert "the tensors grew" in faults[0]
