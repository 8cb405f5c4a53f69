"""Turning kernels into OpenCL objects: from memory, from the disk cache, or by building them."""

from __future__ import annotations

import contextlib
import heapq
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, TypeAlias

from anygpu.caching import LruCache
from anygpu.kernels.kernel import Kernel, program_source
from anygpu.kernels.language import library
from anygpu.messages import progress, say
from anygpu.runtime import cache, interrupts, layout
from anygpu.runtime.counters import counters
from anygpu.runtime.devices import drivers
from anygpu.runtime.devices.info import DeviceInfo, profile_for
from anygpu.runtime.errors import BuildError
from anygpu.runtime.forks import forks
from anygpu.runtime.native import ffi
from anygpu.settings import Log, settings

_LEAST_PER_BUILD, _MOST_PER_BUILD = 3, 10  # kernels; each build has a fixed cost
_LEAST_EARLY = 12_000  # characters of a build that starts before all kernels are known
_WORKERS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_RECENT_KERNELS = 512  # kept after the programs that used them are gone
_LOG_CHARACTERS = 600


@dataclass(eq=False)
class _Program:
    native: Any  # pyopencl's, which cannot be referred to weakly


class Built:
    """A kernel on a device. Its address, which plans hold, is valid while this object lives."""

    def __init__(self, kernel: Kernel, program: _Program) -> None:
        self.name, self._program = kernel.name, program
        self.kernel = drivers.opencl()._cl.Kernel(program.native, kernel.name)
        unset = [-(2**63)] * (2 * len(kernel.buffers) + len(kernel.sizes))
        head = layout.KERNEL.words(handle=self.kernel.int_ptr, slice_effort=0, tick_effort=0)
        self._words = ffi.new("int64_t[]", [*head, *unset])
        self.address = int(ffi.cast("intptr_t", self._words))
        forks.keep_in_children(self)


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
        self._pool = ThreadPoolExecutor(_WORKERS, "anygpu")
        self._lock = threading.Lock()

    def begin(self, kernel: Kernel) -> None:
        """Tells of a kernel that `handles` will be asked for. Its build may start at once."""
        if self._lock.locked() or settings().log >= Log.SOURCE:
            return
        forks.before_using_driver(self._name)
        with self._lock:
            if kernel.name in self._kernels or any(kernel.name in x for x in self._begun.values()):
                return
            if built := self._load(kernel):
                self._remember({kernel.name: built})
                return
            self._waiting[kernel.name] = kernel
            batch = list(self._waiting.values())[:_MOST_PER_BUILD]
            is_worth_it = len(batch) == _MOST_PER_BUILD or _length(batch) >= _LEAST_EARLY
            if is_worth_it and sum(not x.done() for x in self._begun) < _WORKERS:
                self._begun[self._start(batch)] = {self._waiting.pop(x.name).name for x in batch}

    def wait(self) -> None:
        """Until no build that `begin` has started is running."""
        for _ in _as_completed(list(self._begun)):
            pass

    def handles(self, kernels: Sequence[Kernel]) -> list[Built]:
        forks.before_using_driver(self._name)
        with self._lock:
            self._waiting.clear()
            found = {x.name: built for x in kernels if (built := self._kernels.get(x.name))}
            wanted = {kernel.name: kernel for kernel in kernels if kernel.name not in found}
            if settings().log >= Log.SOURCE and wanted:
                say(program_source(wanted.values()))
            taken = [x for x, names in self._begun.items() if x.done() or names & wanted.keys()]
            begun = {name for x in taken for name in self._begun.pop(x)}
            others = {name: x for name, x in wanted.items() if name not in begun}
            found |= {name: built for name, x in others.items() if (built := self._load(x))}
            missing = [x for name, x in others.items() if name not in found]
            try:
                refused = self._finish(taken, missing, len(begun) + len(missing), found)
            finally:
                self._remember(found)
            if refused := [x for x in refused if x[0].name in wanted]:
                kernel, reason = refused[0]
                message = f"building the kernel {kernel.name} failed on {self._name}: {reason}"
                raise BuildError(message, [kernel for kernel, _ in refused])
            return [found[kernel.name] for kernel in kernels]

    def _remember(self, kernels: dict[str, Built]) -> None:
        self._kernels.update(kernels)
        for name, built in kernels.items():
            self._recent.put(name, built)

    def _start(self, kernels: list[Kernel]) -> _Build:
        try:
            return self._pool.submit(self._build, kernels)
        except RuntimeError:  # no thread starts while the interpreter exits
            here: _Build = Future()
            here.set_result(self._build(kernels))
            return here

    def _finish(
        self, builds: list[_Build], missing: list[Kernel], total: int, found: dict[str, Built]
    ) -> list[_Refusal]:
        """A build cannot be interrupted, but waiting for it can. It still reaches the cache."""
        refused: list[_Refusal] = []
        try:
            builds.extend(map(self._start, _batches(missing)))
            with progress("building kernels", total) as advance:
                for build in _as_completed(builds):
                    outcomes = build.result()
                    built = {x.name: x for x in outcomes if isinstance(x, Built)}
                    found.update(built)
                    refused.extend(x for x in outcomes if not isinstance(x, Built))
                    counters.kernels_built += len(built)
                    advance(len(outcomes))
        finally:
            for build in builds:
                build.cancel()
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
        except drivers.opencl().Error:  # the driver no longer accepts the binary
            return None
        counters.kernels_loaded += isinstance(built, Built)
        return built if isinstance(built, Built) else None

    def _within_limits(self, kernel: Kernel, program: _Program) -> Built | _Refusal:
        """A kernel that needs many registers may be allowed smaller groups than the device has."""
        built, query = Built(kernel, program), drivers.opencl().kernel_work_group_info
        group, local_bytes = (
            built.kernel.get_work_group_info(x, self._handle)
            for x in (query.WORK_GROUP_SIZE, query.LOCAL_MEM_SIZE)
        )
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

    def _build(self, kernels: list[Kernel]) -> list[Built | _Refusal]:
        """For each kernel, itself built, or the reason why the driver refuses it."""
        cl, source = drivers.opencl(), program_source(kernels)
        try:
            program = self._compile(source)
            built = [self._within_limits(x, program) for x in kernels]
        except cl.Error as error:
            if len(kernels) == 1:
                return [(kernels[0], f"{error} {getattr(error, 'log', '')}".strip())]
            return [outcome for kernel in kernels for outcome in self._build([kernel])]
        if not settings().cache_limit:  # asking for a binary can take as long as building it
            return built
        name = f"{self._folder}/{cache.digest(source)}.binary"
        with contextlib.suppress(cl.Error):
            if binary := bytes(program.native.get_info(cl.program_info.BINARIES)[0]):
                cache.write(name, binary)
                for kernel in kernels:
                    cache.write(self._entry(kernel), name.encode())
        return built


def _length(kernels: Iterable[Kernel]) -> int:
    return sum(len(kernel.source) for kernel in kernels)


def _batches(kernels: Sequence[Kernel]) -> list[list[Kernel]]:
    """Of about one length, so that the workers end together."""
    workers = min(-(-len(kernels) // _LEAST_PER_BUILD), _WORKERS)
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
