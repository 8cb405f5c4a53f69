"""Turning kernels into OpenCL objects: from memory, from the disk cache, or by building them."""

from __future__ import annotations

import contextlib
import heapq
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, TypeAlias

from anygpu.caching import LruCache
from anygpu.kernels.kernel import Kernel, program_source
from anygpu.kernels.language import library
from anygpu.messages import progress, say
from anygpu.runtime import cache, interrupts
from anygpu.runtime.compilers import pool
from anygpu.runtime.counters import counters
from anygpu.runtime.devices import drivers
from anygpu.runtime.devices.info import DeviceInfo, profile_for
from anygpu.runtime.errors import BuildError, DeviceError
from anygpu.runtime.forks import forks
from anygpu.runtime.kernel_objects import Built
from anygpu.settings import Log, settings

_LEAST_PER_BUILD, _MOST_PER_BUILD = 3, 10  # kernels; each build has a fixed cost
_LEAST_LENGTH = 12_000  # characters that are worth a build, however few kernels they are
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_RECENT_KERNELS = 512  # kept after the programs that used them are gone
_LOG_CHARACTERS = 600


@dataclass(eq=False)
class _Program:
    native: Any  # pyopencl's, which cannot be referred to weakly


_Refusal: TypeAlias = tuple[Kernel, str]  # with the driver's reason
_Build: TypeAlias = "Future[list[Built | _Refusal]]"


class Builder:
    def __init__(self, context: Any, handle: Any, info: DeviceInfo) -> None:
        self._context, self._handle, self._name = context, handle, info.name
        # TensorFlow's CPU kernels flush float32 denormals too. But Intel's GPUs would then also
        # flush float16 below 6e-5, where many gradients lie.
        flushes = not (info.is_gpu and info.maker == "Intel")
        options = library.options(info.instructions.split(), profile_for(info).simd_width)
        options += [*["-cl-denorms-are-zero"] * flushes, "-w"]
        options += ["-cl-fp32-correctly-rounded-divide-sqrt"] * info.rounds_division
        options += ["-DMESA"] * info.is_mesa
        options += ["-DINTEL_CPU"] * (not info.is_gpu and info.platform.startswith("Intel"))
        self._local_bytes = info.local_bytes
        self._options = " ".join(options).encode()
        self._folder = cache.digest(
            info.platform, info.name, info.driver, info.vector_width, options
        )
        self._kernels: weakref.WeakValueDictionary[str, Built] = weakref.WeakValueDictionary()
        self._programs: weakref.WeakValueDictionary[str, _Program] = weakref.WeakValueDictionary()
        self._recent = LruCache[str, Built](_RECENT_KERNELS)
        self._waiting: dict[str, Kernel] = {}  # for enough others to make a build worth its cost
        self._begun: dict[_Build, set[str]] = {}
        self._uncounted: set[str] = set()  # built, but not yet asked for
        self._compilers, self._workers = None, _CORES
        if _CORES > 1 and pool.are_needed(info):
            self._compilers = pool.Compilers(info.library, self._options.decode())
            self._workers = min(_CORES, pool.MOST)
        self._threads = ThreadPoolExecutor(self._workers, "anygpu")
        self._lock = threading.Lock()
        forks.wait_before_forks(self)

    def begin(self, kernel: Kernel) -> None:
        """Tells of a kernel that `handles` will be asked for. Its build may start at once."""
        forks.before_using_driver(self._name)
        with self._lock:
            self._waiting |= {x.name: x for x in self._missing([kernel], {})}
            batch = list(self._waiting.values())[:_MOST_PER_BUILD]
            is_worth_it = len(batch) == _MOST_PER_BUILD or _length(batch) >= _LEAST_LENGTH
            if is_worth_it and sum(not x.done() for x in self._begun) < self._workers:
                self._start(batch)

    def begin_together(self, kernels: Sequence[Kernel]) -> None:
        """Starts one build of kernels that will probably be asked for."""
        forks.before_using_driver(self._name)
        with self._lock:
            if missing := self._missing(kernels, {}):
                self._start(missing)

    def wait(self) -> None:
        """Until the builds that have begun are over."""
        for _ in _as_completed(list(self._begun)):
            pass

    def handles(self, kernels: Sequence[Kernel]) -> list[Built]:
        """A build cannot be interrupted, but waiting for it can. It still reaches the cache."""
        forks.before_using_driver(self._name)
        found: dict[str, Built] = {}
        own: list[_Build] = []
        try:
            with self._lock:
                batches = _batches(self._missing(kernels, found), self._workers)
                is_alone = len(batches) + len(self._begun) == 1
                own.extend(self._start(batch, is_alone) for batch in batches)
                self._waiting.clear()
                wanted = {kernel.name for kernel in kernels} - found.keys()
                builds = {x: names for x, names in self._begun.items() if names & wanted}
            refused = self._finish(builds, found)
        finally:
            for build in own:
                build.cancel()
        with self._lock:
            new = self._uncounted & {kernel.name for kernel in kernels}
            self._uncounted -= new
            counters.kernels_built += len(new)
        if refused := [x for x in refused if x[0].name in wanted]:
            kernel, reason = refused[0]
            message = f"building the kernel {kernel.name} failed on {self._name}: {reason}"
            raise BuildError(message, [kernel for kernel, _ in refused])
        if not wanted <= found.keys():  # another thread has cancelled its build
            return self.handles(kernels)
        return [found[kernel.name] for kernel in kernels]

    def _missing(self, kernels: Sequence[Kernel], found: dict[str, Built]) -> list[Kernel]:
        """Those that no build has begun for. The ones that memory or the disk has are `found`."""
        for build in [x for x in self._begun if x.done()]:
            self._take(build)
        begun, missing = set[str]().union(*self._begun.values()), []
        for name, kernel in {x.name: x for x in kernels if x.name not in begun}.items():
            if built := self._kernels.get(name) or self._load(kernel):
                found[name] = self._remember(built)
            else:
                missing.append(kernel)
        return missing

    def _remember(self, built: Built) -> Built:
        self._kernels[built.name] = built
        self._recent.put(built.name, built)
        return built

    def _start(self, kernels: list[Kernel], is_alone: bool = False) -> _Build:
        if settings().log >= Log.SOURCE:
            say(program_source(kernels))
        try:
            build = self._threads.submit(self._build, kernels, is_alone)
        except RuntimeError:  # no thread starts while the interpreter exits
            build = Future()
            build.set_result(self._build(kernels))
        self._begun[build] = {kernel.name for kernel in kernels}
        self._waiting = {k: x for k, x in self._waiting.items() if k not in self._begun[build]}
        return build

    def _take(self, build: _Build) -> None:
        """Of one that is over. Whoever waits for it hears of its faults."""
        if self._begun.pop(build, None) and not build.cancelled() and not build.exception():
            for built in (x for x in build.result() if isinstance(x, Built)):
                self._uncounted.add(self._remember(built).name)

    def _finish(self, builds: Mapping[_Build, set[str]], found: dict[str, Built]) -> list[_Refusal]:
        """It waits without the lock, so other threads get the kernels that exist."""
        refused: list[_Refusal] = []
        with progress("building kernels", sum(map(len, builds.values()))) as advance:
            for build in _as_completed(builds):
                with self._lock:
                    self._take(build)
                outcomes = [] if build.cancelled() else build.result()
                found.update({x.name: x for x in outcomes if isinstance(x, Built)})
                refused.extend(x for x in outcomes if not isinstance(x, Built))
                advance(len(outcomes))
        return refused

    def _entry(self, kernel: Kernel) -> str:
        """The file that names the binary which holds this kernel."""
        return f"{self._folder}/{cache.digest(program_source([kernel]))}.kernel"

    def _load(self, kernel: Kernel) -> Built | None:
        name = (cache.read(self._entry(kernel)) or b"").decode()
        program = self._programs.get(name)
        try:
            if name and not program and (binary := cache.read(name)):
                program = self._programs[name] = self._compile([self._handle], [binary])
            built = self._within_limits(kernel, program) if program else None
        except (drivers.opencl().Error, DeviceError):  # the driver no longer accepts the binary
            return None
        if not isinstance(built, Built):
            return None
        if settings().log >= Log.SOURCE:
            say(program_source([kernel]))
        counters.kernels_loaded += 1
        return built

    def _within_limits(self, kernel: Kernel, program: _Program) -> Built | _Refusal:
        """A kernel that needs many registers may be allowed smaller groups than the device has."""
        built = Built(kernel.name, 2 * len(kernel.buffers) + len(kernel.sizes), program)
        group, local_bytes = built.largest_group(self._handle), built.local_bytes(self._handle)
        if group < kernel.group:
            return kernel, f"it needs groups of {kernel.group}, and the driver allows it {group}"
        if local_bytes > self._local_bytes:
            return kernel, f"it needs {local_bytes} bytes of local memory, of {self._local_bytes}"
        return built

    def _compile(self, *contents: Any) -> _Program:
        # pyopencl's public Program adds a cache of its own, and warns about harmless build logs.
        program = drivers.opencl()._cl._Program(self._context, *contents)
        try:
            program._build(options=self._options, devices=[self._handle])
        except drivers.opencl().Error as error:
            error.log = self._log(program)
            raise
        return _Program(program)

    def _log(self, program: Any) -> str:
        cl = drivers.opencl()
        try:
            log = str(program.get_build_info(self._handle, cl.program_build_info.LOG))
        except (cl.Error, UnicodeError):
            return ""
        errors = [line for line in log.splitlines() if "error" in line.lower()]
        return " ".join(errors or log.split())[:_LOG_CHARACTERS]

    def _build(self, kernels: list[Kernel], is_alone: bool = True) -> list[Built | _Refusal]:
        """For each kernel, itself built, or the reason why the driver refuses it."""
        cl, source = drivers.opencl(), program_source(kernels)
        binary = self._compilers.binary(source, not is_alone) if self._compilers else b""
        try:
            program = self._compile([self._handle], [binary]) if binary else self._compile(source)
            built = [self._within_limits(x, program) for x in kernels]
        except (cl.Error, DeviceError) as error:
            if binary:  # from now on this process builds by itself
                self._compilers = None
                return self._build(kernels)
            if len(kernels) == 1:
                return [(kernels[0], f"{error} {getattr(error, 'log', '')}".strip())]
            return [outcome for kernel in kernels for outcome in self._build([kernel])]
        if not settings().cache_limit:  # asking for a binary can take as long as building it
            return built
        name = f"{self._folder}/{cache.digest(source)}.binary"
        with contextlib.suppress(cl.Error):
            if binary := binary or bytes(program.native.get_info(cl.program_info.BINARIES)[0]):
                cache.write(name, binary)
                for kernel in kernels:
                    cache.write(self._entry(kernel), name.encode())
        return built


def _length(kernels: Iterable[Kernel]) -> int:
    return sum(len(kernel.source) for kernel in kernels)


def _batches(kernels: Sequence[Kernel], workers: int) -> list[list[Kernel]]:
    """Of about one length, so that the workers end together."""
    worthwhile = max(-(-len(kernels) // _LEAST_PER_BUILD), _length(kernels) // _LEAST_LENGTH)
    workers = min(worthwhile, len(kernels), workers)
    batches: list[list[Kernel]] = [
        [] for _ in range(max(workers, -(-len(kernels) // _MOST_PER_BUILD)))
    ]
    lengths = [(0, k) for k in range(len(batches))]
    for kernel in sorted(kernels, key=lambda kernel: -len(kernel.source)):
        length, shortest = lengths[0]
        batches[shortest].append(kernel)
        heapq.heapreplace(lengths, (length + len(kernel.source), shortest))
    return batches


def _as_completed(builds: Iterable[_Build]) -> Iterator[_Build]:
    running = set(builds)
    while running:
        done, running = wait(running, interrupts.POLL_SECONDS, FIRST_COMPLETED)
        yield from done
