"""The `anygpu` command."""

from __future__ import annotations

import pytest

from anygpu.cli.main import main

COMMAND = "import runpy; runpy.run_module('anygpu', run_name='__main__')"


def table(text):
    lines = [[cell.strip() for cell in x.split("|")] for x in text.splitlines() if "|" in x]
    return [dict(zip(lines[0], cells, strict=True)) for cells in lines[1:]]


def test_devices(device, capsys):
    assert main(["devices"]) == 0
    (used,) = [x for x in table(capsys.readouterr().out) if x["In TensorFlow"] != "not used"]
    assert (used["Device"], used["In TensorFlow"]) == (device.info.name, "GPU:0, GPU:1")


def test_devices_without_a_driver(setenv, tmp_path, capsys):
    setenv(OCL_ICD_VENDORS=tmp_path, ANYGPU_VISIBLE_DEVICES=None)
    assert main(["devices"]) == 1
    assert "`anygpu doctor` says what your GPU needs" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"", "is empty"),
        (b" \n" * 500, "is empty"),
        (b"Too short.", "has 10 characters"),
        (b"caf\xe9 " * 500, "is not UTF-8 text: see byte 3"),
        ("wide text ".encode("utf-16-le") * 500, "is not UTF-8 text"),
    ],
    ids=["missing", "empty", "blank", "short", "latin-1", "utf-16"],
)
def test_the_demo_says_what_is_wrong_with_a_text(tmp_path, capsys, content, message):
    path = tmp_path / "book.txt"
    if content is not None:
        path.write_bytes(content)
    assert main(["demo", str(path)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert "book.txt" in line


def test_the_example_learns_a_text_and_writes_it(python, tmp_path):
    (tmp_path / "book.txt").write_text("the naïve fox jumps. " * 40, encoding="utf-8")
    script = "import runpy; runpy.run_module('anygpu.examples.characters', run_name='__main__')"
    output = python(script, "book.txt", "--epochs=1", "--steps=60", PYTHONUTF8=1).stdout
    assert output.count("the naïve fox jumps.") > 5


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["bench", "nothing"], {}, "no case matches"),
        (["bench"], {"ANYGPU_VISIBLE_DEVICES": "-1"}, "hides them all"),
        (["bench"], {"ANYGPU_VISIBLE_DEVICES": "voodoo"}, "no device matches 'voodoo'"),
        (["devices"], {"ANYGPU_LOG": "loud"}, "ANYGPU_LOG=loud"),
        (["inspect"], {"PATH": ""}, "needs clang"),
    ],
)
def test_a_mistake_is_one_line(setenv, capsys, arguments, variables, message):
    setenv(**variables)
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
