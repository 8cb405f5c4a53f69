"""The lines that anygpu prints. They go to standard error, which scripts do not parse."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TextIO, TypeVar

from anygpu.settings import Log, SettingError, settings

_T = TypeVar("_T")
_PATIENCE, _REFRESH = 1.0, 0.1  # seconds before progress shows, and between its updates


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


def _is_watched() -> bool:
    """Jupyter's and Colab's streams are no terminals, but redraw a line as those do."""
    stream = sys.stderr
    is_notebook = type(stream).__module__.startswith("ipykernel.")
    return stream is not None and (is_notebook or stream.isatty()) and _is_shown(Log.NORMAL)


@contextmanager
def progress(activity: str, total: int) -> Iterator[Callable[[int], None]]:
    """A counter on a terminal or in a notebook, erased at the end. Call the result as work ends."""
    due, done, shown = time.monotonic() + _PATIENCE, 0, ""

    def advance(count: int) -> None:
        nonlocal due, done, shown
        done += count
        if time.monotonic() >= due and _is_watched():
            due, shown = time.monotonic() + _REFRESH, f"anygpu: {activity}, {done} of {total}"
            print(f"\r{shown}", end="", file=sys.stderr, flush=True)

    try:
        yield advance
    finally:
        if shown:
            print(f"\r{' ' * len(shown)}\r", end="", file=sys.stderr, flush=True)


def tracked(activity: str, items: Sequence[_T]) -> Iterator[_T]:
    """The items, with the progress of going through them."""
    with progress(activity, len(items)) as advance:
        for item in items:
            yield item
            advance(1)
