"""Every kernel family on Oclgrind, which sees races, overruns and uninitialised values."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from profiles import QUICK_PROFILES, SLOW_PROFILES

from anygpu.runtime.selftest.checks import CHECKS

pytestmark = pytest.mark.skipif(
    not (shutil.which("oclgrind") and shutil.which("llvm-dis-14")),
    reason="needs oclgrind and llvm-14",
)


@pytest.fixture
def simulate(tmp_path):
    """Oclgrind's exit status stays 0 whatever it finds, so the tests read what it says."""

    def run(*arguments):
        variables = {
            "OCLGRIND_DATA_RACES": "1",
            "OCLGRIND_UNINITIALIZED": "1",
            "OCLGRIND_LOCAL_MEM_SIZE": "65536",  # emulated matrix instructions need some
            "OCLGRIND_BUILD_OPTIONS": "-w",
            "ANYGPU_CACHE_DIR": str(tmp_path),
        }
        command = [sys.executable, Path(__file__).with_name("simulate.py"), *arguments]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

    return run


def assert_clean(ended):
    titles = [line for line in ended.stderr.splitlines() if line.startswith("== ")]
    reports = [x for x in ended.stderr.splitlines() if x not in titles and "warning" not in x]
    assert not reports and ended.returncode == 0, ended.stderr[-6000:]
    return titles


def test_no_family_has_a_fault_under_any_kind_of_profile(simulate):
    titles = assert_clean(simulate(",".join(QUICK_PROFILES)))
    for family in {check.family for check in CHECKS if check.is_small}:
        for profile in ("gfx803", "minimal"):
            assert any(title.startswith(f"== {profile}, {family}:") for title in titles)


@pytest.mark.slow
@pytest.mark.parametrize("profile", SLOW_PROFILES)
def test_the_other_profiles_have_no_fault(simulate, profile):
    assert len(assert_clean(simulate(profile))) >= len({x.family for x in CHECKS if x.is_small})


@pytest.mark.parametrize(
    "variant", ["tiles", "matrix", pytest.param("plainer", marks=pytest.mark.slow)]
)
def test_the_other_schedules_have_no_fault(simulate, variant):
    assert len(assert_clean(simulate(variant))) >= 9


@pytest.mark.slow
def test_column_sums_and_shared_launches_have_no_fault(simulate):
    """Only tensors that are large for a simulator get these schedules."""
    titles = [x.title for x in CHECKS if x.family == "columns" or x.name == "side by side"]
    assert len(assert_clean(simulate("gfx803", *titles))) == len(titles) > 1


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("race", "data race at local memory"),
        pytest.param("overrun", "Invalid write", marks=pytest.mark.slow),
        pytest.param("uninitialised", "Uninitialized value", marks=pytest.mark.slow),
    ],
)
def test_a_planted_fault_is_caught(simulate, fault, report):
    ended = simulate("minimal", fault)
    assert report in ended.stderr
    with pytest.raises(AssertionError):
        assert_clean(ended)
