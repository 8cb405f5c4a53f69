"""Intel's runtime in a folder with a space. `.ci/wheels` trains a model from one."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

import pytest

from anygpu.runtime.devices.intel_paths import readable


@pytest.fixture
def library(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (folder := tmp_path / "my files").mkdir()
    (folder / "cl.cfg").write_text("settings")
    (folder / "libintelocl.so").write_text("code")
    return str(folder / "libintelocl.so")


def refuse(*_):
    raise OSError("another file system")


@pytest.mark.parametrize("link", [os.link, refuse])
def test_the_library_is_loaded_from_a_folder_without_spaces(library, link, monkeypatch):
    monkeypatch.setattr(os, "link", link)
    twin = Path(readable(library))
    assert " " not in str(twin.resolve())
    twin.unlink()  # as a cleaner of temporary files would
    assert readable(library) == str(twin)
    assert {x.name: x.read_text() for x in twin.parent.iterdir()} == {
        "cl.cfg": "settings",
        "libintelocl.so": "code",
    }


def test_a_folder_that_others_can_write_to_is_refused(library):
    Path(readable(library)).parent.chmod(0o777)
    with pytest.raises(OSError, match="not private"):
        readable(library)


def test_other_paths_stay():
    for path in ("/my files/libpocl.so", "/opt/libintelocl.so", "libintelocl.so"):
        assert readable(path) == path
