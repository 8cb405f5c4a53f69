"""What the devices and the host did and when, for whoever listens.

The shim keeps a record of each command, and a thread hands those on in batches. While nobody
listens there is no thread, no record and no timed queue.
"""

from __future__ import annotations

import collections
import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from anygpu.ir.dtypes import Array
from anygpu.runtime.device import Device, pointer_to
from anygpu.runtime.errors import DeviceError
from anygpu.runtime.native import ffi, lib

BUILD, FALLBACK = "build", "fallback"
COPIES = {
    lib.AG_TO_DEVICE: "to the device",
    lib.AG_TO_HOST: "to the host",
    lib.AG_WITHIN_DEVICE: "within the device",
    lib.AG_FILL: "fills",
}
_RECORD = np.dtype([(name, np.int64) for name, _ in ffi.typeof("ag_record").fields])
_BATCH_RECORDS = 1 << 14
_DRAIN_SECONDS = 0.1


class HostWork(NamedTuple):
    kind: str  # BUILD or FALLBACK
    name: str
    why: str  # empty for a first build
    start: int
    end: int


class Batch(NamedTuple):
    """Times are the host's, in nanoseconds. A record's device is its number in TensorFlow."""

    records: Array  # with the fields of `ag_record`
    host: list[HostWork]
    dropped: int  # records for which the shim had no room


Listener = Callable[[Batch], None]


class Timeline:
    def __init__(self) -> None:
        self.devices = weakref.WeakValueDictionary[int, Device]()
        self._listeners: list[Listener] = []
        self._host = collections.deque[HostWork]()
        self._lock = threading.RLock()
        self._is_over = threading.Event()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def is_on(self) -> bool:
        return bool(self._listeners)

    def attach(self, device: Device) -> None:
        """TensorFlow opens its devices in the order in which it numbers them."""
        with self._lock:
            self.devices[len(self.devices)] = device
            if self._listeners:
                self._keep_times(True)

    def note(self, kind: str, name: str, why: str, start: int, end: int | None = None) -> None:
        if self._listeners:
            self._host.append(HostWork(kind, name, why, start, end or time.time_ns()))

    def listen(self, listener: Listener) -> None:
        with self._lock:
            if self._listeners:
                self._flush()
            else:
                self._keep_times(True)
                lib.ag_timeline_switch(1)
                self._is_over = threading.Event()
                threading.Thread(
                    target=self._serve, args=[self._is_over], name="anygpu", daemon=True
                ).start()
            self._listeners.append(listener)

    def leave(self, listener: Listener) -> None:
        """Waits for the devices, so that the listener hears of all that was enqueued."""
        with self._lock:
            if listener not in self._listeners:  # in a forked child
                return
            if len(self._listeners) == 1:
                lib.ag_timeline_switch(0)
                self._is_over.set()
            try:
                self._flush()
            finally:
                self._listeners.remove(listener)
            if not self._listeners:
                self._keep_times(False)

    def _keep_times(self, wanted: bool) -> None:
        for device in list(self.devices.values()):
            with contextlib.suppress(DeviceError):  # the next op reports a lost device
                device.keep_times(wanted)

    def _serve(self, is_over: threading.Event) -> None:
        while not is_over.wait(_DRAIN_SECONDS):
            with self._lock:
                self._drain()

    def _flush(self) -> None:
        for device in list(self.devices.values()):
            lib.ag_finish(device.native)
        self._drain()

    def _drain(self) -> None:
        count = _BATCH_RECORDS
        while count == _BATCH_RECORDS:
            records, dropped = np.empty(_BATCH_RECORDS, _RECORD), ffi.new("uint64_t *")
            count = lib.ag_timeline_take(pointer_to(records), len(records), dropped)
            host = [self._host.popleft() for _ in range(len(self._host))]
            batch = Batch(self._on_host_clock(records[:count]), host, dropped[0])
            for listener in self._listeners:
                listener(batch)

    def _on_host_clock(self, records: Array) -> Array:
        """A command is queued just after it began, so the shortest such gap ties the two clocks."""
        numbers = np.full(len(records), -1)
        for number, device in list(self.devices.items()):
            own = records["device"] == int(ffi.cast("intptr_t", device.native))
            numbers[own] = number
            if (timed := own & (records["queued"] != 0)).any():
                offset = (records["began"] - records["queued"])[timed].max()
                records["start"][timed] += offset
                records["end"][timed] += offset
        records["device"] = numbers
        return records[numbers >= 0]

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self._listeners.clear()


timeline = Timeline()  # the shim has one for the process
