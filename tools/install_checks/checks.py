"""What is installed, and how. Each check gets an empty folder with an awkward name."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from install_checks.places import (
    AWKWARD,
    CheckFailed,
    Place,
    conda_python,
    execute,
    expect,
    linux_venv,
    windows_venv,
)

ROOT = Path(__file__).resolve().parents[2]
TRAINING = Path(__file__).with_name("training.py")
TENSORFLOW = "tensorflow-cpu==2.22.*"  # .ci/run tests the larger `tensorflow` wheel
OLDEST_PYTHON, NEWEST_PYTHON = "3.10", "3.14"
_STOCK = """
import tensorflow as tf
assert not tf.config.list_physical_devices("GPU")
assert tf.function(abs, jit_compile=True).experimental_get_compiler_ir(tf.ones(2))()
"""
_LACKS_VARIABLES = """
import ctypes
library = ctypes.CDLL("libtensorflow_cc.so.2")
assert library.TF_GetInput and not hasattr(library, "TF_GetInputTensorFromVariable")
"""


@dataclass(frozen=True)
class Built:
    folder: Path

    def file(self, pattern: str) -> Path:
        if len(files := list(self.folder.glob(pattern))) != 1:
            raise CheckFailed(f"{self.folder} has {len(files)} files like {pattern}")
        return files[0]

    @property
    def linux(self) -> str:
        return f"{self.file('*manylinux*.whl')}[cpu]"

    @property
    def sdist(self) -> str:
        return f"{self.file('*.tar.gz')}[cpu]"


def _shows(output: str, pattern: str) -> None:
    expect(re.search(pattern, output), f"{output}\nThat output lacks {pattern!r}")


def _trains(place: Place, *models: str, **variables: str) -> None:
    output = place.python(TRAINING, *models, ANYGPU_STRICT="1", **variables)
    _shows(output, r"anygpu: GPU:0 is .* \(Intel\(R\) OpenCL\)")
    _shows(output, "Created TensorFlow device")
    expect("STARVATION" not in output, f"{output}\nThat output has a false alarm")
    expect(any(place.home.glob("cache of*/*/*.binary")), "no kernel reached the cache")
    print(*re.findall(r"(?m)^(?:\w+ network|passed): .*", output), sep="\n")


def _demo_runs(place: Place) -> None:
    (text := place.home / f"{AWKWARD}.txt").write_text(f"{AWKWARD}, " * 20, encoding="utf-8")
    output = place.anygpu("demo", "--epochs", "1", text)
    _shows(output, r"(?s)Training on the OpenCL CPU device.*loss 0\..*ms with anygpu")


def _is_stock(place: Place, *said: str, script: str = "") -> None:
    lines = re.findall(r"(?m)^anygpu.*", place.python("-c", _STOCK + script))
    expect(lines == list(said), f"anygpu said {lines}, and not {list(said)}")


def _files(place: Place) -> set[Path]:
    return {x for x in place.scripts.parent.rglob("*") if x.suffix != ".pyc" and x.is_file()}


def _with_wheel(built: Built, home: Path, *packages: str, python: str = "") -> Place:
    place = linux_venv(home, conda_python(home / "conda", python) if python else sys.executable)
    place.add(built.linux, *packages)
    return place


def linux(built: Built, home: Path) -> None:
    _trains(_with_wheel(built, home, TENSORFLOW), "recurrent")


def windows(built: Built, home: Path, python: str = "3.11", thorough: bool = False) -> None:
    with windows_venv(home, python) as place:
        place.add("tensorflow==2.22.*")
        place.pip("install", "--no-compile", f"{place.spelled(built.file('*win_amd64.whl'))}[cpu]")
        _trains(place, "recurrent", *["residual"] * thorough)
        # A pipe has a legacy code page, which has the first word's letters but not the others'.
        _shows(place.anygpu("cache"), r"cache of Zoë \?{7} \?\?")
        if thorough:
            _shows(place.anygpu("devices"), r"Intel\(R\) OpenCL .* GPU:0")
            _shows(place.anygpu("doctor"), "anygpu works")
            _shows(place.anygpu("selftest", "--small"), "The self-test passed")
            _demo_runs(place)
            place.pip("uninstall", "--yes", "anygpu")
            _is_stock(place)


def windows_zig(built: Built, home: Path) -> None:
    """The DLLs that a source install makes on Windows. Wine 8 cannot run zig, so Linux does."""
    builder = linux_venv(home / "builder")
    builder.add("build", "cmake", "ninja", "scikit-build-core", "ziglang==0.14.*")
    options = ["--wheel", "--no-isolation", "--outdir", str(home / "dist"), str(ROOT)]
    zig = {"CMAKE_ARGS": "-DANYGPU_ZIG=ON", "_PYTHON_HOST_PLATFORM": "win_amd64"}
    builder.python("-m", "build", *options, **zig)
    windows(Built(home / "dist"), home)


def sdist_with_pip(built: Built, home: Path) -> None:
    """It also adds files without changing TensorFlow's, and uninstalling removes all of its own."""
    place = linux_venv(home)
    place.add("pip", TENSORFLOW)
    before = {file: file.stat().st_mtime_ns for file in _files(place)}
    place.pip("install", "--no-compile", built.sdist)
    _demo_runs(place)
    place.pip("uninstall", "--yes", "anygpu")
    changed = [x for x, stamp in before.items() if not x.exists() or x.stat().st_mtime_ns != stamp]
    expect(not changed, f"these files changed: {changed[:5]}")
    left = [x for x in _files(place) if "anygpu" in str(x.relative_to(home))]
    expect(not left, f"these files stayed: {left[:5]}")
    _is_stock(place)


def git_with_uv(built: Built, home: Path) -> None:
    """Installs the last commit, whatever the built files hold."""
    execute("git", "clone", "--quiet", ROOT, clone := home.parent / "clone")
    place = linux_venv(home)
    place.add(f"anygpu[cpu] @ git+{clone.as_uri()}", TENSORFLOW)
    _demo_runs(place)


def _conda(home: Path) -> Place:
    python = conda_python(home / "conda", "3.12")
    return Place(home, python, python.parent)


def conda(built: Built, home: Path) -> None:
    place = _conda(home)
    place.add(TENSORFLOW)
    place.pip("install", "--no-compile", built.linux)
    _demo_runs(place)


def user(built: Built, home: Path) -> None:
    """TensorFlow is in the Python's own folder, and anygpu in the user's."""
    place = _conda(home)
    place.add(TENSORFLOW)
    place.scripts, place.variables = home / "user/bin", {"PYTHONUSERBASE": str(home / "user")}
    place.pip("install", "--no-compile", "--user", built.linux)
    _demo_runs(place)


def order(built: Built, home: Path) -> None:
    """anygpu comes first. tf-keras then brings `tensorflow`, which overwrites `tensorflow-cpu`."""
    place = _with_wheel(built, home)
    expect(not any(home.glob("venv/lib/*/site-packages/tensorflow")), "anygpu brought TensorFlow")
    _shows(place.anygpu("doctor", status=1), "TensorFlow: it is not installed")
    place.add(TENSORFLOW)
    _trains(place)
    place.add("tf-keras==2.22.*")
    _trains(place, "recurrent", TF_USE_LEGACY_KERAS="1")
    place.add("--reinstall-package=tensorflow-cpu", TENSORFLOW)
    _trains(place)


def works_with(built: Built, home: Path, *, packages: list[str], python: str = "") -> None:
    _trains(_with_wheel(built, home, *packages, python=python), "recurrent", "residual")


def stands_aside(built: Built, home: Path, *, version: str) -> None:
    place = _with_wheel(built, home, f"tensorflow-cpu=={version}")
    line = f"anygpu: not in use: it needs TensorFlow 2.18 or 2.22, and this is {version}"
    _is_stock(place, line, script=_LACKS_VARIABLES)


QUICK = ("linux", "windows")
CHECKS: dict[str, Callable[[Built, Path], None]] = {
    "linux": linux,
    "windows": windows,
    "windows-commands": partial(windows, python="3.13", thorough=True),
    "windows-zig": windows_zig,
    "sdist": sdist_with_pip,
    "git": git_with_uv,
    "conda": conda,
    "user": user,
    "order": order,
    **{
        f"python-{x}": partial(works_with, packages=[TENSORFLOW], python=x)
        for x in (OLDEST_PYTHON, NEWEST_PYTHON)
    },
    "keras-3.12": partial(works_with, packages=[TENSORFLOW, "keras==3.12.0"]),
    "tensorflow-2.18": partial(works_with, packages=["tensorflow-cpu==2.18.*"]),
    **{
        f"tensorflow-{x[:4]}": partial(stands_aside, version=x)
        for x in ("2.19.1", "2.20.0", "2.21.0")
    },
}
