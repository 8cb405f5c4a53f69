"""Running Python in a child process, for whatever may crash or hang."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from typing import Any, NamedTuple


class Ended(NamedTuple):
    status: int | None  # None if it ran out of time
    output: list[str]
    errors: list[str]

    def problem(self, seconds: float) -> str:
        if self.status is None:
            return f"gave no answer in {seconds} s"
        return " ".join([f"crashed with status {self.status}", *self.errors[-1:]])


def tell(mark: str, answer: object) -> None:
    """For a child. The mark starts the line; drivers print to standard output too."""
    print(f"\n{mark}{json.dumps(answer)}", flush=True)


def marked(lines: list[str], mark: str) -> list[Any]:
    return [json.loads(x[len(mark) :]) for x in lines if x.startswith(mark)]


def python_command(program: str) -> list[str]:
    """A child that imports from where this process does, but not from the script's folder."""
    path = [entry for entry in sys.path[1:] if isinstance(entry, str) and entry]
    return [sys.executable, "-c", f"import sys; sys.path[:] = {path!a}\n{program}"]


def run_python(program: str, *arguments: str, seconds: float, **variables: str) -> Ended:
    """The child writes to files. A driver may start a helper that outlives the child, and reading
    a pipe would wait for that helper: on Windows, even after the time is up.
    """
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        try:
            status = subprocess.run(
                [*python_command(program), *arguments],
                env={**os.environ, "PYTHONIOENCODING": "utf-8", **variables},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                timeout=seconds,
            ).returncode
        except subprocess.TimeoutExpired:
            status = None
        output.seek(0)
        errors.seek(0)
        texts = (file.read().decode(errors="replace") for file in (output, errors))
        return Ended(status, *(text.strip().splitlines() for text in texts))
