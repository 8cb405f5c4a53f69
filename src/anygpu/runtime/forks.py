"""A driver's threads do not exist in a forked child, so any call to it there may hang."""

from __future__ import annotations

import ctypes
import os
import weakref
from typing import Protocol

from anygpu.runtime.errors import DeviceError, explain
from anygpu.runtime.native import ffi, lib


class Worker(Protocol):
    def wait(self) -> None: ...


class Forks:
    def __init__(self) -> None:
        self._owners = weakref.WeakSet[object]()
        self._workers = weakref.WeakKeyDictionary[Worker, None]()  # in the order of their coming
        self._driver_user: int | None = None  # the process that first opened a device
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._before_fork, after_in_child=self._after_fork)

    def is_child(self) -> bool:
        """Whether this process was forked from one that had opened a device."""
        return self._driver_user not in (None, os.getpid())

    def before_using_driver(self, device_name: str) -> None:
        if self.is_child():
            raise DeviceError(f"{device_name} cannot be used: {explain(ffi.NULL, lib.AG_FORKED)}")
        self._driver_user = os.getpid()

    def keep_in_children(self, owner: object) -> None:
        """For an object that holds OpenCL objects, whose release would call the driver."""
        self._owners.add(owner)

    def wait_before_forks(self, worker: Worker) -> None:
        """A child that is forked in the middle of a driver's build can hang when it exits."""
        self._workers[worker] = None

    def _before_fork(self) -> None:
        for worker in [] if self.is_child() else list(self._workers):
            worker.wait()

    def _after_fork(self) -> None:
        lib.ag_after_fork()
        for owner in self._owners:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


forks = Forks()
