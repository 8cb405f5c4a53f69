"""The lines that anygpu prints. They go to standard error, which scripts do not parse."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from anygpu.settings import Log, SettingError, settings

_PATIENCE = 1.0  # seconds before progress shows


def _is_shown(level: Log) -> bool:
    try:
        return settings().log >= level
    except SettingError:  # which is itself about to be said
        return level <= Log.NORMAL


def say(text: str, level: Log = Log.NORMAL) -> None:
    """Print a line if ANYGPU_LOG is at this level or above. A closed stream fails no script."""
    if sys.stderr is not None and _is_shown(level):  # it is None under pythonw
        with suppress(OSError, ValueError):
            # In one write, or TensorFlow's threads can log between the text and its newline.
            sys.stderr.write(printable(f"anygpu: {text}\n", sys.stderr))
            sys.stderr.flush()


def printable(text: str, stream: TextIO) -> str:
    """The text, less what a legacy console's code page lacks."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, "replace").decode(encoding)


def size_text(count: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def time_text(seconds: float) -> str:
    if seconds >= 1 or not seconds:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"


def counted(count: int, noun: str) -> str:
    plural = noun[:-1] + "ies" if noun.endswith("y") else noun + "es"[not noun.endswith("ch") :]
    return f"{count:,} {noun if count == 1 else plural}"


@contextmanager
def progress(activity: str, total: int) -> Iterator[Callable[[int], None]]:
    """A counter on a terminal, which is erased at the end. Call the result as work gets done."""
    start, done, shown = time.monotonic(), 0, ""

    def advance(count: int) -> None:
        nonlocal done, shown
        done += count
        is_watched = sys.stderr is not None and sys.stderr.isatty() and _is_shown(Log.NORMAL)
        if is_watched and time.monotonic() - start >= _PATIENCE:
            shown = f"anygpu: {activity}, {done} of {total}"
            print(f"\r{shown}", end="", file=sys.stderr, flush=True)

    try:
        yield advance
    finally:
        if shown:
            print(f"\r{' ' * len(shown)}\r", end="", file=sys.stderr, flush=True)
