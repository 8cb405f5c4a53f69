"""The device's part of a `tf.profiler` trace or a RunMetadata, in the form that CUDA's has."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from anygpu.messages import counted, say
from anygpu.runtime.execution.labels import labels
from anygpu.runtime.native import ffi, lib
from anygpu.runtime.timeline import Batch, timeline
from anygpu.tensorflow.api import capi
from anygpu.tensorflow.subgraphs.naming import kernel_names

_MOST_EVENTS = 1_000_000  # XProf's viewer stops at about as many
# TensorFlow merges this plane into the host's threads, which ties each kernel to its step.
_LAUNCHES = "/host:CUPTI"
_HASH_SEED = 0xC70F6907  # libstdc++'s
_COPIES = {
    lib.AG_TO_DEVICE: ("MemcpyH2D", "kind_src:pageable kind_dst:device"),
    lib.AG_TO_HOST: ("MemcpyD2H", "kind_src:device kind_dst:pageable"),
    lib.AG_WITHIN_DEVICE: ("MemcpyD2D", "kind_src:device kind_dst:device"),
    lib.AG_FILL: ("Memset", "kind:device"),
}


class Event(NamedTuple):
    device: int
    name: str
    thread: int
    began: int  # on the host
    start: int
    end: int
    stats: dict[str, str]


class Trace:
    """A listener that keeps every command."""

    def __init__(self) -> None:
        self._batches: list[tuple[Any, dict[tuple[int, int], str]]] = []
        self._count = self._dropped = 0

    def __call__(self, batch: Batch) -> None:
        commands = batch.records[batch.records["kind"] < lib.AG_RESERVED]
        kept = commands[: _MOST_EVENTS - self._count]
        self._count += len(kept)
        self._dropped += batch.dropped + len(commands) - len(kept)
        names = {}
        for op, label in set(kept[kept["kind"] == lib.AG_KERNEL][["op", "label"]].tolist()):
            name, types = kernel_names.source_of(op, labels.label_of(label))
            names[op, label] = f"{name}:{types[0] if types else 'Unknown'}"
        if len(kept):
            self._batches.append((kept, names))

    def events(self) -> Iterator[Event]:
        if self._dropped:
            say(f"the trace lacks {counted(self._dropped, 'command')}; profile fewer steps")
        for records, names in self._batches:
            fields = records[["kind", "device", "op", "label", "amount", *Event._fields[2:-1]]]
            for kind, device, op, number, amount, thread, began, start, end in fields.tolist():
                if kind == lib.AG_KERNEL:
                    name, group, _ = labels.label_of(number)
                    details = f"grid:{amount // group},1,1 block:{group},1,1"
                    stats = {"tf_op": names[op, number], "kernel_details": details}
                else:
                    name, details = _COPIES[kind]
                    which = "memset_details" if kind == lib.AG_FILL else "memcpy_details"
                    stats = {which: f"{details} size:{amount}"}
                yield Event(device, name, thread, began, start, end, stats)

    def xspace(self) -> bytes:
        from tensorflow.tsl.profiler.protobuf import xplane_pb2

        space, planes = xplane_pb2.XSpace(), dict[int, _Plane]()
        host = _Plane(space.planes.add(name=_LAUNCHES))
        for number, event in enumerate(self.events(), 1):
            if event.device not in planes:
                planes[event.device] = _device_plane(space, event.device)
            tie = {"correlation_id": number}
            planes[event.device].add(0, event.name, event.start, event.end, {**event.stats, **tie})
            launch = {**tie, "device_id": event.device}
            host.add(_line_of(event.thread), event.name, event.began, event.began, launch)
        return bytes(space.SerializeToString())

    def add_to(self, step_stats: Any) -> None:
        """As TensorFlow lays out CUDA's part of a session's RunMetadata."""
        rows: dict[str, Any] = {}
        for event in self.events():
            row = "stream:all" if "tf_op" in event.stats else "memcpy"
            if (name := f"/device:GPU:{event.device}/{row}") not in rows:
                rows[name] = step_stats.dev_stats.add(device=name)
            details = (x for key, x in event.stats.items() if key != "tf_op")
            rows[name].node_stats.add(
                node_name=event.stats.get("tf_op", event.name),
                timeline_label=" ".join([event.name, *details]),
                scheduled_micros=event.began // 1000,
                all_start_micros=event.start // 1000,
                op_end_rel_micros=(micros := -((event.start - event.end) // 1000)),
                all_end_rel_micros=micros,
            )


class _Plane:
    """Names and texts are kept once, and referred to by number."""

    def __init__(self, plane: Any, line_name: str = "") -> None:
        self.plane, self._line_name = plane, line_name
        self._lines: dict[int, Any] = {}
        self._events: dict[str, int] = {}
        self._texts: dict[str, int] = {}

    def text(self, text: str) -> int:
        return _interned(text, self._texts, self.plane.stat_metadata)

    def add(self, row: int, name: str, start: int, end: int, stats: Mapping[str, Any]) -> None:
        if row not in self._lines:
            self._lines[row] = self.plane.lines.add(
                id=row, name=self._line_name, timestamp_ns=start
            )
        added = self._lines[row].events.add(
            metadata_id=_interned(name, self._events, self.plane.event_metadata),
            offset_ps=1000 * max(start - self._lines[row].timestamp_ns, 0),
            duration_ps=1000 * (end - start),
        )
        for key, value in stats.items():
            stat = added.stats.add(metadata_id=self.text(key))
            if isinstance(value, str):
                stat.ref_value = self.text(value)
            else:
                stat.uint64_value = value


@functools.lru_cache(256)
def _line_of(thread: int) -> int:
    """Linux wheels number a thread by C++'s hash of it. With another number, a launch would only
    get a line of its own, outside the steps."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            hashed = ctypes.CDLL("libstdc++.so.6")._ZSt11_Hash_bytesPKvmm
            hashed.restype, word = ctypes.c_int64, ctypes.c_size_t
            return int(hashed(ctypes.byref(word(thread)), word(8), word(_HASH_SEED)))
    return thread


def _device_plane(space: Any, number: int) -> _Plane:
    """It has one line, since a device has one queue."""
    own = _Plane(space.planes.add(id=number, name=f"/device:GPU:{number}"), "Stream #0(Compute)")
    info = timeline.devices[number].info
    for name, text in {"gpu_device_name": info.title, "device_vendor": info.maker}.items():
        own.plane.stats.add(metadata_id=own.text(name), str_value=text)
    own.plane.stats.add(metadata_id=own.text("memory_size"), uint64_value=info.memory)
    return own


def _interned(text: str, numbers: dict[str, int], metadata: Any) -> int:
    if text not in numbers:
        numbers[text] = number = len(numbers) + 1
        metadata[number].id, metadata[number].name = number, text
    return numbers[text]


class Profiler:
    """What TensorFlow calls. It allows one trace at a time."""

    def __init__(self) -> None:
        self._trace, self._encoded = Trace(), b""
        self._callbacks = {
            name: ffi.callback(member.type, getattr(self, f"_{name}"))
            for name, member in ffi.typeof("ag_profiler").fields
        }
        lib.ag_set_profiler(ffi.new("ag_profiler *", self._callbacks))

    def _start(self, status: Any) -> None:
        with capi.reporting_to(status):
            timeline.listen(self._trace)

    def _stop(self, status: Any) -> None:
        with capi.reporting_to(status):
            trace, self._trace = self._trace, Trace()
            timeline.leave(trace)
            self._encoded = trace.xspace()

    def _collect(self, buffer: Any, room: int, _: Any) -> int:
        encoded = self._encoded
        if buffer and room >= len(encoded):
            ffi.memmove(buffer, encoded, len(encoded))
            self._encoded = b""
        return len(encoded)
