"""Reports from made-up figures: advice, bounded series, and the page in a browser."""

from __future__ import annotations

import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from anygpu.reports import handover
from anygpu.reports.figures import (
    FUNCTION,
    Copies,
    DeviceUse,
    Fallback,
    KernelUse,
    Lane,
    MemoryPlot,
    Rebuild,
)
from anygpu.reports.report import Report
from anygpu.reports.tracks import Levels, Spans

ODD = '</script><img src=x onerror="document.title=1">"&\u00e9'
USE = DeviceUse("GPU:0", "Card", "discrete GPU", "Driver", 1000, launches=5000, kernel_seconds=9)
HEALTHY = Report(is_complete=True, seconds=10, steady_seconds=10, devices=[USE], compiled_steps=200)
FULL = replace(
    HEALTHY,
    devices=[replace(USE, name=ODD)],
    kernels=[KernelUse(ODD, ["MatMul", "Relu"], ["matmul_0"], 5000, 9)],
    fallbacks=[Fallback("Qr", ODD, 2, 0.1)],
    rebuilds=[Rebuild(ODD, "a cause", 1, 0.5)],
    timeline=[Lane("GPU:0 kernels", [[2.5, 7.5, 1, 1, ODD], [9, 9, 0.5, 7, "short"]])],
    memory=[MemoryPlot("GPU:0", [[0, 0, 0], [5, 200, 400]])],
)


def using(**figures):
    return {"devices": [replace(USE, **figures)]}


@pytest.mark.parametrize(
    ("figures", "words"),
    [
        ({}, None),
        (using(narrow_seconds=6), "too small to fill GPU:0. A larger batch"),
        (using(narrow_seconds=4), None),
        (using(peak_bytes=900), "nearly full"),
        (using(launches=0), "No kernel ran"),
        (using(kernel_seconds=1), "steps_per_execution"),
        ({**using(kernel_seconds=1), "steady_seconds": 1.5}, None),
        ({**using(kernel_seconds=1), "single_ops": 9000}, "tf.function"),
        ({**using(copy_seconds=4), "copies": [Copies("to the host", 500)]}, "Copies take 40%"),
        ({"fallbacks": [Fallback("Svd", "", 200, 0.5)]}, "waits each time Svd runs"),
        ({"fallbacks": [Fallback("Qr", "", 2, 0.01)]}, "cost little"),
        ({"build_seconds": 4, "kernels_built": 30}, "loads the 30 new kernels"),
        ({"rebuilds": [Rebuild(f"{FUNCTION}x", "", 4)]}, "compiled 5 times"),
        ({"rebuilds": [Rebuild("MatMul", "", 4)]}, None),
    ],
)
def test_advice_comes_only_where_a_figure_calls_for_it(figures, words):
    assert [words in x for x in replace(HEALTHY, **figures).advice] == [True] * bool(words)


def test_the_text_is_short_and_has_no_control_characters():
    kernels = [KernelUse(f"layer{k}\x1b[2J", ["Exp"], [], 1, 1) for k in range(500)]
    text = repr(replace(HEALTHY, kernels=kernels))
    assert "Top kernels (5 of 500)" in text
    assert len(text.splitlines()) < 20
    assert "\x1b" not in text


def test_a_report_comes_back_from_its_file(setenv, tmp_path):
    setenv(ANYGPU_REPORT_DIR=tmp_path)
    handover.write(HEALTHY)
    handover.write(FULL)
    (tmp_path / "0-helper.json").write_text("{}")
    assert handover.read(tmp_path) == [FULL]


def test_a_long_run_takes_bounded_room_and_loses_no_time_or_peak():
    random, spans, levels = np.random.default_rng(0), Spans(), Levels()
    lengths = random.integers(1, 1000, 200_000)
    lengths[123_456] = 10**6
    ends = np.cumsum(lengths + random.integers(0, 1000, len(lengths)))
    for part in np.split(np.arange(len(ends)), 40):
        spans.add((ends - lengths)[part], ends[part], (part == 123_456).astype(int))
    for k in range(50_000):
        levels.add(k * 1000, 99 if k == 777 else 1, 100)
    listed, points = spans.listed(0, ["short", "long"]), levels.listed(0)
    assert 1000 < len(listed) <= 4000
    assert sum(count for *_, count, _ in listed) == len(lengths)
    busy = sum((end - start) * share for start, end, share, *_ in listed)
    assert busy == pytest.approx(lengths.sum() / 1e9, rel=1e-4)
    assert [x[-1] for x in listed].count("long") == 1
    assert 250 < len(points) <= 1000
    assert [used for _, used, _ in points].count(99) == 1


PROBE = """
const frame = document.querySelector("iframe");
frame.addEventListener("load", () => {
  const page = frame.contentDocument, box = (x) => page.querySelector(x).getBoundingClientRect();
  const lane = box(".lane"), span = box(".lane div"), zoom = page.querySelector("input");
  const seen = {
    start: (span.left - lane.left) / lane.width, width: span.width / lane.width,
    used: box(".used").height / box(".reserved").height, text: page.body.innerText,
    tip: page.querySelector(".lane div").title, title: page.title,
    foreign: page.querySelectorAll("img, link, [src], [href]").length,
  };
  zoom.value = 3;
  zoom.dispatchEvent(new Event("input"));
  seen.zoom = box(".lane").width / lane.width;
  document.body.textContent = JSON.stringify(seen);
});
frame.srcdoc = frame.dataset.page;
"""


def test_the_page_in_a_browser(tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("it needs Chromium")
    frame = f'<iframe width="800" data-page="{html.escape(FULL.html())}"></iframe>'
    (tmp_path / "probe.html").write_text(f"<body>{frame}<script>{PROBE}</script></body>")
    flags = """--headless --disable-gpu --disable-quic --no-first-run --disable-sync
        --disable-background-networking --disable-component-update --no-proxy-server""".split()
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *flags, "--dump-dom", (tmp_path / "probe.html").as_uri()]
    dumped = subprocess.run(command, capture_output=True, check=True, timeout=300).stdout.decode()
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dumped, re.DOTALL)[1]))
    measured = [seen[x] for x in ("start", "width", "used", "zoom")]
    assert measured == pytest.approx([0.25, 0.5, 0.5, 8], rel=0.01)
    assert seen["text"].count(ODD) == 5
    assert seen["tip"].startswith(ODD)
    assert (seen["foreign"], seen["title"]) == (0, "anygpu.profile()")
