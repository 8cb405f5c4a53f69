"""A speed patch applies only to source that it knows."""

from __future__ import annotations

import itertools
import sys
import types

import pytest

from anygpu.doctor import findings
from anygpu.reports.report import Report
from anygpu.tensorflow.patches.speed import catalog, hashes

PATCH = catalog.SpeedPatch("example", "lib.opt", "none.none", {"lib.opt": "Descent.update"})
SOURCE = '''
class Descent:
    @traced
    def update(self, x):
        """Moves x."""
        return x - self.rate

    def other(self):
        return 1
'''


@pytest.fixture
def digest_of(tmp_path):
    def digest(text):
        (tmp_path / "lib").mkdir(exist_ok=True)
        (tmp_path / "lib/opt.py").write_bytes(text.encode())
        return hashes.digest(PATCH, tmp_path)

    return digest


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("\n", "\r\n", False),
        ("Moves x.", "Moves\n\n        x \u2192 x'.", False),
        ("        return x", "\n        # Downhill.\n        return x", False),
        ("return 1", "return 2", False),
        ("x - self", "x + self", True),
        ("@traced", "@compiled", True),
        ("(self, x)", "(self, x=0)", True),
        ("def update", "def apply", True),
    ],
)
def test_only_the_code_of_a_listed_definition_counts(digest_of, old, new, counts):
    assert (digest_of(SOURCE) != digest_of(SOURCE.replace(old, new))) == counts


@pytest.mark.parametrize("patch", catalog.PATCHES, ids=lambda x: x.name)
def test_the_installed_release_is_known_and_has_what_is_listed(patch):
    if (root := hashes.installed(patch.package)) is None:
        pytest.skip(f"it needs {patch.package}")
    assert hashes.is_known(patch), "see tools/patch_hashes.py"
    lines = [*hashes.source(patch, root), "#"]
    absent = [x for x, after in itertools.pairwise(lines) if x[0] == after[0] == "#"]
    present = {x.replace("TensorFlowTrainer", "Trainer") for x in lines if x not in absent}
    unexplained = [x for x in absent if x.replace("TensorFlowTrainer", "Trainer") not in present]
    assert all(x.endswith(("AutocastScope", "_tf_shuffle")) for x in unexplained)
    assert len(unexplained) <= 1


@pytest.fixture
def changed_keras(tmp_path, monkeypatch):
    """A release whose RMSprop has another formula."""
    installed = hashes.installed
    for module in {x for patch in catalog.PATCHES for x in patch.sources if x.startswith("keras.")}:
        file = f"{module.replace('.', '/')}.py"
        if (original := installed("keras") / file).exists():
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).write_bytes(original.read_bytes().replace(b"1 - rho", b"2 - rho"))
    monkeypatch.setattr(hashes, "installed", lambda x: tmp_path if x == "keras" else installed(x))


def test_a_patch_steps_aside_for_a_changed_release(changed_keras, plugin):
    from anygpu.tensorflow.patches.installing import Patches

    (patch,) = (x for x in catalog.PATCHES if x.name == "sparse_rmsprop")
    module, patches = types.ModuleType(patch.module), Patches()
    module.RMSprop = type("RMSprop", (), {"update_step": sys.exit})
    patches.apply_speed(patch, module)
    assert module.RMSprop.update_step is sys.exit
    assert not patches.replaced
    text = repr(Report(skipped_patches=patches.skipped))
    assert "sparse_rmsprop for keras is off, because anygpu does not know" in text


def test_the_doctor_names_the_patches_that_step_aside(changed_keras, setenv):
    setenv(ANYGPU_SPEED_PATCHES=None)
    found = findings._speed_patches()
    assert [x.text.split()[3] for x in found] == ["eager_updates", "sparse_rmsprop"]
    assert all(x.state == findings.WARNING and "3.12.0 to 3.16" in x.fixes[0] for x in found)


@pytest.mark.parametrize(("switch", "state"), [(None, findings.OK), (0, findings.WARNING)])
def test_the_doctor_knows_the_switch(setenv, switch, state):
    setenv(ANYGPU_SPEED_PATCHES=switch)
    assert [x.state for x in findings._speed_patches()] == [state]
