from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

import pytest

from faults import cards

TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="session")
def layer(tmp_path_factory):
    """A value for OPENCL_LAYERS."""
    if sys.platform != "linux":
        pytest.skip("the layer needs pthreads and a loader that takes layers")
    return cards.build_layer(tmp_path_factory.mktemp("layer"))


@pytest.fixture
def script(tmp_path):
    """Runs the checks of a script in this folder. `pytest -s` shows what they measured."""

    def run(name, *words, devices=1, **variables):
        path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
        visible = ",".join(["cpu"] * devices)
        variables = {"PYTHONPATH": path, "ANYGPU_VISIBLE_DEVICES": visible, **variables}
        ended = subprocess.run(
            [sys.executable, "-m", f"faults.{name}", *words],
            env={**os.environ, **{key: str(value) for key, value in variables.items()}},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=1200,  # only so that a hang ends
        )
        print(ended.stdout)
        assert ended.returncode == 0 and "all passed" in ended.stdout, ended.stderr

    return run
