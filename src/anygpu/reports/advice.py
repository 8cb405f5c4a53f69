"""What a report's figures suggest doing. Each rule is silent unless its figure calls for it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from anygpu.messages import counted
from anygpu.reports.figures import FUNCTION, Figures

_MANY = 100  # runs; with fewer, a share of the time says little about a longer script


def for_report(report: Figures) -> Iterator[str]:
    if report.not_in_use:
        yield "`anygpu doctor` checks the installation, and names the fix."
        return
    if not report.launches:
        yield (
            "No kernel ran on the device. Look in the script for tf.device('/CPU:0') or "
            "set_visible_devices."
        )
    yield from _on_fallbacks(report)
    yield from _on_builds(report)
    yield from _on_pace(report)
    for use in report.devices:
        if use.launches >= _MANY and use.narrow_seconds > use.kernel_seconds / 2:
            yield (
                f"{use.narrow_seconds / use.kernel_seconds:.0%} of the kernel time is in launches "
                f"too small to fill {use.device}. A larger batch would cost little more per step."
            )
        if use.peak_bytes > 0.85 * use.memory:
            yield f"{use.device} is nearly full. A smaller batch or mixed precision needs less."


def _on_fallbacks(report: Figures) -> Iterator[str]:
    if not report.fallbacks:
        return
    running = report.seconds - report.build_seconds
    costly = [x.op for x in report.fallbacks if x.count >= _MANY or x.seconds > running / 10]
    remedy = (
        "use an op that `anygpu ops` lists, move it into the tf.data pipeline, or put it under "
        "tf.device('/CPU:0') to accept it."
    )
    if costly:
        yield f"The device waits each time {' or '.join(dict.fromkeys(costly))} runs: {remedy}"
    else:
        yield f"The fallbacks cost little here. If one comes to matter, {remedy}"


def _on_builds(report: Figures) -> Iterator[str]:
    if report.kernels_built and report.build_seconds > report.seconds / 5:
        yield (
            f"The next run loads the {counted(report.kernels_built, 'new kernel')} from the cache, "
            "and starts sooner."
        )
    counts = Counter[str]()
    for rebuild in report.rebuilds:
        counts[rebuild.name] += rebuild.count * rebuild.name.startswith(FUNCTION)
    if counts and max(counts.values()) >= 3:
        yield (
            f"One function was compiled {max(counts.values()) + 1} times. Pad its inputs to one "
            "shape, and pass it tensors in place of Python numbers."
        )


def _on_pace(report: Figures) -> Iterator[str]:
    times, running = report.times, report.seconds - report.build_seconds
    if times["copies"] > running / 4 and sum(x.count for x in report.copies) >= _MANY:
        yield (
            f"Copies take {times['copies'] / running:.0%} of the time. Keep data on the device, "
            "send images as uint8, and call .numpy() less often."
        )
    busy = times["kernels"] + times["copies"] + times["fallbacks"]
    if report.steady_seconds <= max(2 * busy, report.seconds / 10):
        return
    if report.single_ops >= max(10 * _MANY, 20 * report.compiled_steps):
        yield (
            f"{report.single_ops:,} ops ran one at a time, and the device mostly waited for "
            "Python. Put the step in a tf.function, which anygpu compiles as a whole."
        )
    elif report.compiled_steps >= _MANY:
        yield (
            "The device mostly waited for Python. Try a larger batch, prefetch() in the input "
            "pipeline, or steps_per_execution in compile()."
        )
