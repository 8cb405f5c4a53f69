"""Build the kit: a folder whose one script measures a card on a machine without TensorFlow.

It needs x86-64 Linux, a package index, and this checkout installed with TensorFlow and the extras
`cpu` and `dev`.
"""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tools/kit"))

from anygpu.analysis import steps as saved_steps  # noqa: E402
from anygpu.analysis.errors import AnalysisError  # noqa: E402
from anygpu.ir.symbolic.sizes import hint  # noqa: E402
from anygpu.runtime.device import Device  # noqa: E402
from anygpu.runtime.devices import discovery  # noqa: E402
from anygpu.runtime.devices.info import profile_for  # noqa: E402
from anygpu.runtime.execution import step_file  # noqa: E402
from anygpu.tensorflow.benchmark import tracing  # noqa: E402
from anygpu.tensorflow.benchmark.models import MODELS  # noqa: E402
from cardkit import steps  # noqa: E402
from cardkit.manifest import FILE_NAME, PRECISIONS, Manifest, Step  # noqa: E402

LARGEST = 60 << 20
# The target brings its own NumPy, so the wheels must suit the oldest that it may have.
OLDEST_NUMPY = {"3.10": "1.26", "3.11": "1.26", "3.12": "1.26", "3.13": "2.1", "3.14": "2.3"}
_MACHINE, _GLIBC = "x86_64", 28
_POLICIES = {"float32": "float32", "float16": "mixed_float16"}
# A dynamic scale starts by skipping steps, and the kit checks the updates of a first step.
_LOSS_SCALE = 128.0
_SMALL_BATCHES = {"text_lstm": 2}


def _output(*command: str | Path, text: str = "") -> str:
    variables = {**os.environ, "UV_PYTHON_DOWNLOADS": "never"}
    ended = subprocess.run(command, input=text, env=variables, capture_output=True, text=True)
    if ended.returncode:
        sys.exit(f"{ended.stdout}{ended.stderr}\n{shlex.join(map(str, command))} failed")
    return ended.stdout


def _own_wheel(work: Path) -> Path:
    script = [ROOT / "tools/build_wheels.py", "--only", "linux", "--out", work / "dist"]
    _output(sys.executable, "-m", "uv", "run", "--no-project", "--python", sys.executable, *script)
    (wheel,) = (work / "dist").glob("*.whl")
    return wheel


def _wheels(own: Path, python: str, work: Path, kit: Path) -> list[str]:
    """uv chooses the versions, since pip would read the requirements as for its own Python."""
    target = ["--python-version", python, "--only-binary", ":all:"]
    pinned = _output(
        *(sys.executable, "-m", "uv", "pip", "compile", "-", "--python", sys.executable, *target),
        *("--python-platform", f"{_MACHINE}-manylinux_2_{_GLIBC}", "--no-header", "--no-annotate"),
        *("--no-emit-package", "numpy", "--no-emit-package", "anygpu"),
        text=f"anygpu @ {own.resolve().as_uri()}\nnumpy=={OLDEST_NUMPY[python]}.*\n",
    )
    tags = [f"manylinux_2_{minor}" for minor in range(_GLIBC, 4, -1)] + ["manylinux2014"]
    platforms = [f"--platform={tag}_{_MACHINE}" for tag in tags]
    download = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", work / python]
    _output(*download, *target, *platforms, *pinned.split())
    files = [own, *sorted((work / python).iterdir())]
    return [Path(shutil.copy(file, kit / "wheels")).name for file in files]


def _steps(kit: Path, is_small: bool) -> list[Step]:
    sizes = _SMALL_BATCHES if is_small else {name: x.batch_size for name, x in MODELS.items()}
    wanted = [(name, precision, size) for precision in PRECISIONS for name, size in sizes.items()]
    print("Tracing the models", flush=True)
    traced = tracing.traced(
        [
            tracing.Training(name, _POLICIES[x], size, _LOSS_SCALE if x == "float16" else None)
            for name, x, size in wanted
        ]
    )
    (info,) = discovery.select(discovery.survey(), "cpu")
    device, found = Device(info, profile_for(info)), []
    for (name, precision, size), step in zip(wanted, traced, strict=True):
        print(f"Running {name} in {precision}", flush=True)
        arrays = step.arrays()
        with saved_steps.loaded(device, step, arrays) as ready:
            ready.launch()
            norms = steps.norms(step.graph, arrays, ready.results())
        if not all(0 < norm < float("inf") for norm in norms):
            sys.exit(f"{name} in {precision} does not train on its inputs: its norms are {norms}")
        weights = _trainable_weights(step, MODELS[name].optimizer)
        digest = steps.digest(arrays)
        found.append(Step(name, precision, size, weights, _LOSS_SCALE, digest, norms))
        step_file.write(kit / found[-1].file, step)
    return found


def _trainable_weights(step: step_file.SavedStep, optimizer: str) -> int:
    """Nearly: a batch norm's moving statistics count too."""
    updated = sum(hint(x.size) for x in step.graph.updates.values())
    return updated // (3 if optimizer.startswith("adam") else 1)


def _commit() -> str:
    """An unpacked sdist has none."""
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        return "of an unknown commit"
    return _output("git", "-C", ROOT, "describe", "--always", "--dirty").strip()


def _build(kit: Path, work: Path, options: argparse.Namespace) -> int:
    """Returns the size."""
    shutil.copytree(ROOT / "tools/kit", kit, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "benchmarks/torch_models.py", kit)
    (kit / "wheels").mkdir()
    (kit / "steps").mkdir()
    print("Gathering the wheels", flush=True)
    own = options.wheel or _own_wheel(work)
    wheels = {python: _wheels(own, python, work, kit) for python in options.python}
    Manifest(_commit(), _MACHINE, options.small, wheels, _steps(kit, options.small)).write(kit)
    return sum(file.stat().st_size for file in kit.rglob("*") if file.is_file())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "dist/kit", help="by default dist/kit")
    parser.add_argument("--small", action="store_true", help="small sizes, for a rehearsal")
    parser.add_argument("--wheel", type=Path, help="anygpu's, instead of building it")
    parser.add_argument("--python", nargs="+", choices=OLDEST_NUMPY, default=list(OLDEST_NUMPY))
    options = parser.parse_args()
    out = options.out
    if options.wheel and not options.wheel.is_file():
        sys.exit(f"there is no wheel {options.wheel}")
    if out.exists() and not (out / FILE_NAME).exists() and (out.is_file() or any(out.iterdir())):
        sys.exit(f"{out} exists and is not a kit")
    with tempfile.TemporaryDirectory() as work:
        kit = Path(work, "kit")
        try:
            size = _build(kit, Path(work), options)
        except (AnalysisError, discovery.NoDevice) as error:
            sys.exit(str(error))
        if size >= LARGEST:
            sys.exit(f"the kit would take {size / 2**20:.1f} MiB, and may take {LARGEST >> 20}")
        for part in ("cardkit", "steps", "wheels"):  # an earlier kit's reports stay
            shutil.rmtree(out / part, ignore_errors=True)
        shutil.copytree(kit, out, dirs_exist_ok=True)
    print(f"{out} takes {size / 2**20:.1f} MiB. Copy it, and run `python3 measure.py` in it.")


if __name__ == "__main__":
    main()
