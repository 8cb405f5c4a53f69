"""Recording a report: for a `with anygpu.profile()` block, or of the process for `anygpu run`."""

from __future__ import annotations

import atexit
import contextlib
import os
import time
from collections.abc import Iterator, Sequence

from anygpu.reports import handover
from anygpu.reports.gathering import Gatherer
from anygpu.reports.report import Report
from anygpu.runtime.timeline import Batch, timeline
from anygpu.tensorflow.api import internals
from anygpu.tensorflow.subgraphs.naming import kernel_names

_SNAPSHOT_SECONDS = 3  # a process that is killed leaves a report that is this old


class _TensorFlow:
    source_of = staticmethod(kernel_names.source_of)
    is_cluster = staticmethod(kernel_names.is_cluster)
    memory_of = staticmethod(internals.memory_of)


@contextlib.contextmanager
def profile(absence: str, skipped_patches: Sequence[str]) -> Iterator[Report]:
    """`absence` is why anygpu is not in use, if it is not."""
    if absence:
        yield Report(not_in_use=absence, is_complete=True)
        return
    report, gatherer = Report(), Gatherer(_TensorFlow(), skipped_patches)
    timeline.listen(gatherer)
    try:
        yield report
    finally:
        timeline.leave(gatherer)
        vars(report).update(vars(gatherer.report(is_complete=True)))


def report_this_process(skipped_patches: Sequence[str]) -> None:
    gatherer, due, process = Gatherer(_TensorFlow(), skipped_patches), 0.0, os.getpid()

    def listener(batch: Batch) -> None:
        nonlocal due
        gatherer(batch)
        if time.monotonic() >= due:
            handover.write(gatherer.report(is_complete=False))
            due = time.monotonic() + _SNAPSHOT_SECONDS

    def finish() -> None:
        if os.getpid() == process:
            timeline.leave(listener)
            handover.write(gatherer.report(is_complete=True))

    timeline.listen(listener)
    atexit.register(finish)
