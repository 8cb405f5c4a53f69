"""From the timeline's batches to a report."""

from __future__ import annotations

import copy
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from anygpu.ir.dtypes import Array
from anygpu.reports.figures import (
    Copies,
    DeviceUse,
    Fallback,
    KernelUse,
    Lane,
    MemoryPlot,
    Rebuild,
)
from anygpu.reports.report import Report
from anygpu.reports.tracks import Levels, Spans
from anygpu.runtime.counters import counters
from anygpu.runtime.device import Device
from anygpu.runtime.devices.capacity import usable_memory
from anygpu.runtime.execution.labels import Label, labels
from anygpu.runtime.native import lib
from anygpu.runtime.timeline import COPIES, FALLBACK, Batch, HostWork, timeline

_T = TypeVar("_T", KernelUse, Copies, Fallback, Rebuild)


class Source(NamedTuple):
    """Where in the script a kernel comes from."""

    name: str
    ops: tuple[str, ...]  # types; the one that costs most is first


class Host(Protocol):
    """What only the framework knows."""

    def source_of(self, op: int, label: Label) -> Source: ...
    def is_cluster(self, op: int) -> bool: ...
    def memory_of(self, device: int) -> tuple[int, int] | None:
        """The allocator's bytes now, and at its peak."""


class _Watched:
    def __init__(self, number: int, device: Device, reserved: int, earlier_peak: int) -> None:
        info, self.profile = device.info, device.profile
        driver = f"{info.platform} {info.driver}"
        self.use = DeviceUse(f"GPU:{number}", info.title, info.kind, driver, usable_memory(info))
        self.reserved = self.use.reserved_bytes = reserved
        self.allocator_peak, self.in_use, self.levels = earlier_peak, 0, Levels()


class Gatherer:
    """A listener. Its clock starts now, or when the first device opens."""

    def __init__(self, host: Host, skipped_patches: Sequence[str] = ()) -> None:
        """`skipped_patches` may still grow, as a script imports Keras."""
        self._host, self._skipped_patches, self._totals = host, skipped_patches, Report()
        self._began = time.time_ns() if timeline.devices else None
        self._built, self._loaded = counters.kernels_built, counters.kernels_loaded
        self._devices = {
            k: _Watched(k, device, device.reserved, (host.memory_of(k) or (0, 0))[1])
            for k, device in list(timeline.devices.items())
        }
        self._kernels: dict[str, KernelUse] = {}
        self._copies: dict[str, Copies] = {}
        self._fallbacks: dict[tuple[str, str], Fallback] = {}
        self._rebuilds: dict[tuple[str, str], Rebuild] = {}
        self._lanes: dict[str, Spans] = defaultdict(Spans)
        self._names: dict[str, int] = {}
        self._last_step: Array = np.empty(0, np.int64)
        self._new_builds: list[int] = []  # the starts of those that no step has followed yet

    def __call__(self, batch: Batch) -> None:
        if self._began is None and timeline.devices:
            starts = [*batch.records["began"][:1].tolist(), *(x.start for x in batch.host)]
            self._began = min(starts, default=time.time_ns())
        self._totals.dropped_records += batch.dropped
        for number, device in list(timeline.devices.items()):
            if number not in self._devices:
                self._devices[number] = _Watched(number, device, 0, 0)
            records = batch.records[batch.records["device"] == number]
            self._launches(self._devices[number], records[records["kind"] == lib.AG_KERNEL])
            self._moves(self._devices[number], records)
            self._memory(self._devices[number], records, self._host.memory_of(number))
        self._host_work(batch.host)
        self._steps(batch.records[batch.records["kind"] == lib.AG_STEP])

    def _steps(self, records: Array) -> None:
        """The wait before a step that had to be built is set-up, such as tracing."""
        starts = np.sort(np.append(records["began"], self._last_step).astype(np.int64))
        after_builds = np.searchsorted(starts, self._new_builds)
        is_steady = ~np.isin(np.arange(1, len(starts)), after_builds)
        self._totals.steady_seconds += float(np.diff(starts)[is_steady].sum()) / 1e9
        self._new_builds = [x for x in self._new_builds if not (starts >= x).any()][:1]
        self._last_step = starts[-1:]
        for op, count in zip(*np.unique(records["op"], return_counts=True), strict=True):
            if self._host.is_cluster(int(op)):
                self._totals.compiled_steps += int(count)
            else:
                self._totals.single_ops += int(count)

    def _number(self, name: str) -> int:
        return self._names.setdefault(name, len(self._names))

    def _launches(self, watched: _Watched, records: Array) -> None:
        if not len(records):
            return
        pairs, which = np.unique(records["op"] << 32 | records["label"], return_inverse=True)
        seconds, names, groups = (records["end"] - records["start"]) / 1e9, [], []
        totals = zip(pairs.tolist(), np.bincount(which), np.bincount(which, seconds), strict=True)
        for pair, count, spent in totals:
            label = labels.label_of(pair & 0xFFFFFFFF)
            source = self._host.source_of(pair >> 32, label)
            use = self._kernels.setdefault(source.name, KernelUse(source.name, [], []))
            use.ops += [op for op in source.ops if op not in use.ops]
            use.kernels += [label.kernel] * (label.kernel not in use.kernels)
            use.launches += int(count)
            use.seconds += float(spent)
            names.append(self._number(source.name))
            groups.append(label.group)
        watched.use.launches += len(records)
        watched.use.kernel_seconds += float(seconds.sum())
        if watched.profile.is_gpu:
            is_narrow = records["amount"] < np.array(groups)[which] * watched.profile.compute_units
            watched.use.narrow_seconds += float(seconds[is_narrow].sum())
        lane = self._lanes[f"{watched.use.device} kernels"]
        lane.add(records["start"], records["end"], np.array(names)[which])

    def _moves(self, watched: _Watched, records: Array) -> None:
        for kind, direction in COPIES.items():
            if len(own := records[records["kind"] == kind]):
                seconds = float((own["end"] - own["start"]).sum()) / 1e9
                total = self._copies.setdefault(direction, Copies(direction))
                total.count += len(own)
                total.bytes += int(own["amount"].sum())
                total.seconds += seconds
                watched.use.copy_seconds += seconds
                names = np.full(len(own), self._number(direction))
                self._lanes[f"{watched.use.device} copies"].add(own["start"], own["end"], names)

    def _memory(self, watched: _Watched, records: Array, stats: tuple[int, int] | None) -> None:
        """The allocator is asked between batches, so the steps' needs fill in the peaks.

        Its own peak is exact, but tells of this report's time only if it has risen.
        """
        kinds, use = records["kind"], watched.use
        steps = records[kinds == lib.AG_STEP]
        marks = records[(kinds == lib.AG_RESERVED) | (kinds == lib.AG_RELEASED)]
        if len(steps):
            marks = np.sort(np.append(marks, steps[steps["amount"].argmax()]), order="began")
        now, peak = stats or (0, 2**63)
        has_risen = stats is not None and peak > watched.allocator_peak
        for mark in marks:
            kind, amount, in_use = int(mark["kind"]), int(mark["amount"]), watched.in_use
            if kind == lib.AG_STEP:
                in_use = peak if has_risen else min(max(amount, in_use), peak)
            else:
                watched.reserved += amount if kind == lib.AG_RESERVED else -amount
            watched.levels.add(int(mark["began"]), min(in_use, watched.reserved), watched.reserved)
            use.peak_bytes = max(use.peak_bytes, min(in_use, watched.reserved))
            use.reserved_bytes = max(use.reserved_bytes, watched.reserved)
        if stats:
            watched.in_use, watched.allocator_peak = stats
            use.peak_bytes = max(use.peak_bytes, peak if has_risen else now)
        watched.levels.add(time.time_ns(), watched.in_use, watched.reserved)

    def _host_work(self, done: list[HostWork]) -> None:
        spans = defaultdict(list)
        for kind, name, why, start, end in done:
            seconds, row = (end - start) / 1e9, list[Fallback | Rebuild]()
            if kind == FALLBACK:
                row.append(self._fallbacks.setdefault((name, why), Fallback(name, why)))
            else:
                self._totals.build_seconds += seconds
                self._new_builds.append(start)
                if why:
                    row.append(self._rebuilds.setdefault((name, why), Rebuild(name, why)))
            for total in row:
                total.count += 1
                total.seconds += seconds
            spans[f"{kind}s"].append((start, end, self._number(name)))
        for lane, rows in spans.items():
            self._lanes[lane].add(*np.array(rows).T)

    def report(self, is_complete: bool) -> Report:
        report, zero = copy.copy(self._totals), self._began or time.time_ns()
        report.is_complete, report.seconds = is_complete, (time.time_ns() - zero) / 1e9
        report.kernels_built = counters.kernels_built - self._built
        report.kernels_loaded = counters.kernels_loaded - self._loaded
        report.skipped_patches = list(self._skipped_patches)
        report.devices = [x.use for x in self._devices.values()]
        report.kernels = _slowest_first(self._kernels.values())
        report.copies = _slowest_first(self._copies.values())
        report.fallbacks = _slowest_first(self._fallbacks.values())
        report.rebuilds = _slowest_first(self._rebuilds.values())
        names = list(self._names)
        report.timeline = [Lane(k, x.listed(zero, names)) for k, x in sorted(self._lanes.items())]
        report.memory = [
            MemoryPlot(x.use.device, x.levels.listed(zero)) for x in self._devices.values()
        ]
        return report


def _slowest_first(rows: Iterable[_T]) -> list[_T]:
    return sorted(rows, key=lambda row: -row.seconds)
