"""Faster programs for the sizes at which a single op proves hot. They give the same bits.

The shim replays a plan without Python, so each plan has a lease. When a kernel asks for the same
sizes again, that has been used up.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from anygpu.caching import LruCache
from anygpu.messages import say
from anygpu.runtime.execution.binding import Executable, Sizes
from anygpu.runtime.forks import forks
from anygpu.settings import Log

HOT = 1 << 34  # effort, for which a processor takes about as long as for a build
_LEAST_EFFORT = 1 << 23  # that a call counts for
_PER_BYTE = 16  # so a product whose partial sums would fill much memory is hot at once
_LEASES = 8  # until sizes are hot
_MOST_RANGES, _MOST_PROGRAMS, _MOST_LEASED = 64, 4, 1024  # the last two for each range


class Background:
    """One build at a time, beside the script. The interpreter waits for it before it exits."""

    def __init__(self) -> None:
        self._is_busy = threading.Lock()
        forks.wait_before_forks(self)

    def start(self, work: Callable[[], None]) -> bool:
        def run() -> None:
            try:
                work()
            finally:
                self._is_busy.release()

        if not self._is_busy.acquire(blocking=False):
            return False
        with contextlib.suppress(RuntimeError):  # no thread starts while the interpreter exits
            threading.Thread(target=run, name="anygpu", daemon=False).start()
            return True
        self._is_busy.release()
        return False

    def wait(self) -> None:
        with self._is_busy:
            pass


@dataclass
class _Range:
    """Sizes that are all within a factor of four."""

    heat: int = 0
    attempts: int = 0
    is_building: bool = False
    leased: set[tuple[int, tuple[int, ...]]] = field(default_factory=set)
    programs: list[Executable] = field(default_factory=list)

    def match(self, symbols: Sequence[int]) -> tuple[Executable, Sizes] | None:
        return next(((x, sizes) for x in self.programs if (sizes := x.sizes(symbols))), None)


def _effort(general: Executable, sizes: Sizes) -> int:
    kernels = general.program.kernels
    moved = sum(sizes(buffer.nbytes) for x in kernels for buffer in x.buffers)
    return sum(sizes(x.effort) for x in kernels) + _PER_BYTE * moved


class Favourites:
    """The programs that stand in for one general program."""

    def __init__(
        self, compile_for: Callable[[tuple[int, ...]], Executable | None], background: Background
    ) -> None:
        self._compile_for, self._background = compile_for, background
        self._ranges = LruCache[object, _Range](_MOST_RANGES)

    def choose(
        self, general: Executable, sizes: Sizes, symbols: tuple[int, ...], kernel: int | None
    ) -> tuple[Executable, Sizes, int]:
        """The program to run with its sizes, and the lease."""
        own = self._ranges.get(tuple(x.bit_length() // 2 for x in symbols), _Range)
        if found := own.match(symbols):
            return *found, 0
        if own.attempts >= _MOST_PROGRAMS and not own.is_building:
            return general, sizes, 0
        effort = max(_effort(general, sizes), _LEAST_EFFORT)
        lease = max(HOT // _LEASES // effort, 1)
        own.heat += effort * (lease if (kernel, symbols) in own.leased else 1)
        if len(own.leased) == _MOST_LEASED:
            own.leased.clear()
        if kernel is not None:
            own.leased.add((kernel, symbols))
        if own.heat >= HOT and not own.is_building:
            own.is_building = True
            if effort >= HOT:  # this call alone repays the wait
                self._build(own, symbols)
            elif not self._background.start(lambda: self._build(own, symbols)):
                own.is_building = False
        found = own.match(symbols) if effort >= HOT else None
        return (*found, 0) if found else (general, sizes, lease)

    def _build(self, own: _Range, symbols: tuple[int, ...]) -> None:
        try:
            if program := self._compile_for(symbols):
                own.programs.append(program)
        except Exception as error:
            say(f"an op keeps its general program, since building failed: {error!r}", Log.BUILDS)
        finally:
            own.heat, own.attempts, own.is_building = 0, own.attempts + 1, False
