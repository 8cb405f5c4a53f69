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
        _watcher.enrol(thread)
        yield
    finally:
        _watcher.release(thread)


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


class _Watcher:
    """Raises KeyboardInterrupt in the threads that have asked. Its own runs only while any has."""

    def __init__(self) -> None:
        self._lock, self._threads, self._is_running = threading.Lock(), set[int](), False

    def enrol(self, thread: int) -> None:
        with self._lock, suppress(RuntimeError):  # no thread starts while the interpreter exits
            self._threads.add(thread)
            if not self._is_running:
                threading.Thread(target=self._run, name="anygpu", daemon=True).start()
                self._is_running = True

    def release(self, thread: int) -> None:
        with self._lock:
            if thread not in self._threads:
                _raise_in(thread, None)  # too late, if it has not been raised yet
            self._threads.discard(thread)

    def _run(self) -> None:
        while True:
            time.sleep(POLL_SECONDS)
            is_interrupted = lib.ag_is_interrupted()
            with self._lock:
                while is_interrupted and self._threads:
                    _raise_in(self._threads.pop(), ctypes.py_object(KeyboardInterrupt))
                if not self._threads:
                    self._is_running = False
                    return


_watcher = _Watcher()  # a signal is the whole process's


def _raise_in(thread: int, kind: object) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), kind)
