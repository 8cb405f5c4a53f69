"""Ctrl-C while the main thread is inside TensorFlow, and the shim has called Python.

On the main thread Python raises KeyboardInterrupt by itself, and the shim raises it again once the
callback is over. Other threads never see a signal, so a watcher raises it in those that ask.
"""

from __future__ import annotations

import ctypes
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import TracebackType

from anygpu.messages import say
from anygpu.runtime.native import lib

POLL_SECONDS = 0.05  # no wait should be longer: a thread gets the exception only between waits

_lock = threading.Lock()
_threads: set[int] = set()
_watcher: threading.Thread | None = None


def watch() -> None:
    """A script with a handler of its own decides by itself what Ctrl-C means."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        lib.ag_watch_interrupts()


def _is_main() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def escaped(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """The `onerror` of the shim's callbacks."""
    if issubclass(kind, KeyboardInterrupt):
        lib.ag_callback_interrupted(_is_main())
    else:
        say("".join(traceback.format_exception(kind, error, trace)))


@contextmanager
def allowed() -> Iterator[None]:
    """Ctrl-C raises KeyboardInterrupt in this block, on whichever thread it runs."""
    watch()
    thread = threading.get_ident()
    if _is_main() or lib.ag_is_committed():
        yield
        return
    try:
        _enrol(thread)
        yield
    finally:
        with _lock:
            if thread not in _threads:
                _raise_in(thread, None)  # too late, if it has not been raised yet
            _threads.discard(thread)


@contextmanager
def deferred() -> Iterator[None]:
    """Ctrl-C raises KeyboardInterrupt only after this block."""
    if not _is_main() or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    pressed: list[int] = []
    signal.signal(signal.SIGINT, lambda number, _: pressed.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        watch()
    if pressed:
        raise KeyboardInterrupt


def _enrol(thread: int) -> None:
    global _watcher
    with _lock, suppress(RuntimeError):  # no thread starts while the interpreter exits
        _threads.add(thread)
        if _watcher is None:
            watcher = threading.Thread(target=_interrupt_threads, name="anygpu", daemon=True)
            watcher.start()
            _watcher = watcher


def _interrupt_threads() -> None:
    global _watcher
    while True:
        time.sleep(POLL_SECONDS)
        is_interrupted = lib.ag_is_interrupted()
        with _lock:
            while is_interrupted and _threads:
                _raise_in(_threads.pop(), ctypes.py_object(KeyboardInterrupt))
            if not _threads:
                _watcher = None
                return


def _raise_in(thread: int, kind: object) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), kind)
