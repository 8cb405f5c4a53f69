"""Python's garbage collector, while anygpu compiles."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused() -> Iterator[None]:
    """A graph is many objects that live on, so each collection would walk all of TensorFlow's and
    Keras's objects and free next to nothing."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
