"""The kit's handling of crashes, hangs and time, its checks and its report. `.ci/kit` runs it."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest

from anygpu.analysis.cases.products import Product
from cardkit import kernels, report, steps, supervisor
from cardkit.manifest import ROOT, Manifest
from cardkit.supervisor import Part

MANIFEST = Manifest("abc", "x86_64", False, {sysconfig.get_python_version(): []}, [])
WORKER = """
import ctypes, os, subprocess, sys, time
from cardkit.worker import Skipped, serve

def good(): return {"status": "passed", "process": os.getpid()}
def segfault(): ctypes.string_at(0)
def quit(): os._exit(0)
def error(): raise RuntimeError("the device\\nis lost")
def skip(): raise Skipped("no float64")
def hang():
    print("helper", subprocess.Popen(["sleep", "600"]).pid, flush=True)
    time.sleep(600)

names, path, first = sys.argv[1].split(), sys.argv[2], int(sys.argv[3])
def listing():
    if names[0].startswith("!"):
        globals()[names[0][1:]]()
    return {f"{k} {name}": globals()[name] for k, name in enumerate(names)}
serve(listing, path, first)
"""


def part(names, item_seconds=120):
    return Part(names, [sys.executable, "-c", WORKER, names], 1, item_seconds)


def run(*parts, seconds=600):
    heard, variables = [], {**os.environ, "PYTHONPATH": str(ROOT)}
    supervisor.run_all(parts, time.monotonic() + seconds, variables, lambda _, x: heard.append(x))
    return heard


def statuses(each):
    return [x["status"] for x in each.results.values()]


def test_a_crash_or_an_error_costs_one_item_and_the_rest_get_a_new_process():
    mixed = part("good segfault quit good error good skip good")
    assert run(mixed) == list(mixed.results)
    assert statuses(mixed) == "passed crashed crashed passed failed passed skipped passed".split()
    _, segfault, quit_, before, error, after, _, last = mixed.results.values()
    assert "Segmentation" in segfault["reason"] and "in segfault" in " ".join(segfault["log"])
    assert quit_["reason"] == "exit status 0"
    assert error["reason"] == "RuntimeError: the device is lost"
    assert before["process"] != after["process"] == last["process"]


def test_a_hang_is_ended_with_its_helpers():
    hanging = part("hang good", item_seconds=3)
    run(hanging)
    assert statuses(hanging) == ["hung", "passed"]
    helper = int(hanging.results["0 hang"]["log"][0].removeprefix("helper"))
    with pytest.raises(psutil.NoSuchProcess):
        for _ in range(600):  # a container's first process may never collect it
            if psutil.Process(helper).status() == psutil.STATUS_ZOMBIE:
                raise psutil.NoSuchProcess(helper)
            time.sleep(0.05)


def test_a_part_that_cannot_start_is_recorded_once():
    parts = [part(names) for names in ("!segfault", "!error", "!skip", "good")]
    run(*parts)
    assert list(map(statuses, parts)) == [["crashed"], ["failed"], ["skipped"], ["passed"]]


def test_a_part_that_never_ends_leaves_the_others_their_share():
    endless, other = part("hang good"), part("good")
    run(endless, other, seconds=5)
    assert ({*statuses(endless)}, statuses(other)) == ({"out of time"}, ["passed"])


def test_the_report_pairs_the_sides_and_names_what_went_wrong(tmp_path):
    def timed(seconds, **more):
        return {"status": "passed", "seconds": seconds, **more}

    results = {
        "kernels": {
            "a [float32]": timed(0.004, flop=8e9),
            "a [float16]": {"status": "crashed", "reason": "Aborted"},
            "b [float32]": {"status": "out of time"},
        },
        "pytorch-kernels": {"a [float32]": timed(0.003), "a [tf32]": timed(0.001)},
        "pytorch-steps": {"start": {"status": "skipped", "reason": "not installed"}},
    }
    parts = [replace(part(name), results=items) for name, items in results.items()]
    text = report.write(tmp_path / "new", MANIFEST, parts, 1)
    for words in (
        "| a [float32] | 4 | 2 | 3 | 1 | 75% |",
        "| a [float16] | crashed |  |  |  |  |",
        "kernels, a [float16]: **crashed**: Aborted",
        "kernels: **out of time** for 1 of",
        "pytorch-steps: **skipped**: not installed",
    ):
        assert words in text
    assert sorted(x.suffix for x in (tmp_path / "new").iterdir()) == [".json", ".md"]
    assert json.loads((tmp_path / "new/anygpu-kit.json").read_text())["parts"] == results


def test_wrong_results_fail_the_checks(tmp_path, monkeypatch):
    monkeypatch.setenv("CARDKIT_SCRATCH", str(tmp_path))
    a, b = arrays = (case := Product(5, 7, 3)).arrays()
    assert not kernels.fault_in([a @ b], case, arrays, "float32")
    assert "wrong" in kernels.fault_in([a[:, 1:] @ b[1:]], case, arrays, "float16")
    assert not steps.fault_in([2.001, 1e-8], [2, 1e-8], "float32")
    for wrong in (0, 1.2e-8, np.nan, np.inf):
        assert steps.fault_in([2, wrong], [2, 1e-8], "float16")


@pytest.mark.parametrize(
    ("manifest", "arguments", "words"),
    [
        (None, [], "has no kit.json"),
        (replace(MANIFEST, wheels={"3.2": []}), [], "is for Python 3.2, and this is"),
        (replace(MANIFEST, machine="vax"), [], "Linux on vax"),
        (replace(MANIFEST, wheels={x: ["lost.whl"] for x in MANIFEST.wheels}), [], "lost.whl"),
        (MANIFEST, ["--out", "measure.py"], "Cannot write the reports"),
    ],
)
def test_a_kit_that_cannot_run_says_why(tmp_path, manifest, arguments, words):
    shutil.copytree(ROOT, tmp_path, dirs_exist_ok=True)
    if manifest:
        manifest.write(tmp_path)
    command = [sys.executable, "measure.py", *arguments]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    (line,) = ended.stderr.splitlines()
    assert ended.returncode == 1 and words in line
