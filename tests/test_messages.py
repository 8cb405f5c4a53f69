from __future__ import annotations

import io
import sys

import pytest

from anygpu import messages


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(is_terminal, capsys, monkeypatch):
    monkeypatch.setattr(messages, "_PATIENCE", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with messages.progress("building", 5) as advance:
        advance(2)
    line = "anygpu: building, 2 of 5"
    assert capsys.readouterr().err == f"\r{line}\r{' ' * len(line)}\r" * is_terminal


def test_progress_shows_in_a_notebook(monkeypatch):
    stream = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    monkeypatch.setattr(messages, "_PATIENCE", 0)
    monkeypatch.setattr(sys, "stderr", stream)
    with messages.progress("building", 5) as advance:
        advance(2)
        assert stream.getvalue() == "\ranygpu: building, 2 of 5"
