"""Compiling kernels for a GPU that is not there, and reading what the compiler made of them."""

from __future__ import annotations

import functools
import json
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import NamedTuple

from anygpu.analysis.errors import AnalysisError
from anygpu.kernels.kernel import Kernel, program_source
from anygpu.kernels.language.library import options as build_options
from anygpu.kernels.profile import PROFILES
from anygpu.messages import progress
from anygpu.runtime import cache


class _Multiprocessor(NamedTuple):
    """What one of NVIDIA's can hold."""

    groups: int
    warps: int
    local_bytes: int
    ptx_for: str  # clang 19 does not know the newest, whose ptxas takes older PTX


class _Subslice(NamedTuple):
    """Intel's unit that runs whole work-groups."""

    device: str  # for ocloc
    execution_units: int
    threads: int  # of each execution unit
    local_bytes: int


_AMD = ("gfx803", "gfx900", "gfx1010", "gfx1030", "gfx1100", "gfx1201")
_NVIDIA = {
    "sm61": _Multiprocessor(32, 64, 96 << 10, "sm_61"),
    "sm75": _Multiprocessor(16, 32, 64 << 10, "sm_75"),
    "sm86": _Multiprocessor(16, 48, 100 << 10, "sm_86"),
    "sm120": _Multiprocessor(24, 48, 100 << 10, "sm_86"),
}
_INTEL = {
    "gen9": _Subslice("kbl", 8, 7, 64 << 10),
    "gen12": _Subslice("tgllp", 16, 7, 64 << 10),
    "dg2": _Subslice("acm-g10", 16, 8, 128 << 10),
}
TARGETS = (*_AMD, *_NVIDIA, *_INTEL)

_PER_CALL = 24  # kernels; a compiler takes as long to start as to compile a few
_ROCM_FOLDERS = (
    "usr/lib/*/amdgcn/bitcode",
    "usr/lib/llvm-*/lib/clang/*/amdgcn/bitcode",
    "opt/rocm*/amdgcn/bitcode",
)
_LIBCLC = Path("/usr/lib/clc/nvptx64--nvidiacl.bc")


@dataclass(frozen=True)
class Report:
    registers: int  # of 32 bits, for each work-item. Intel's compiler tells only the allowance.
    spills: int  # registers spilled, plus words of private memory
    local_bytes: int
    waves: float  # that a SIMD, an NVIDIA scheduler or an Intel EU can hold
    multiply_add_share: float | None  # of the main loop's instructions; None if no loop has any


def report(kernel: Kernel, target: str) -> Report:
    return reports([kernel], target)[kernel.name]


def reports(kernels: Iterable[Kernel], target: str) -> dict[str, Report]:
    """By name. They are cached under the source, the tools and this file."""
    compile_ = _compiler(target)
    tools = [(x, os.stat(x).st_mtime_ns) for x in compile_.args[0] if os.path.isfile(x)]
    folder = cache.digest(target, tools, Path(__file__).read_bytes())
    distinct = {kernel.name: kernel for kernel in kernels}
    files = {k: f"{folder}/{cache.digest(program_source([x]))}.kernel" for k, x in distinct.items()}
    found = {k: Report(*json.loads(raw)) for k, x in files.items() if (raw := cache.read(x))}
    missing = [kernel for name, kernel in distinct.items() if name not in found]
    batches = [missing[k : k + _PER_CALL] for k in range(0, len(missing), _PER_CALL)]
    with (
        ThreadPoolExecutor(os.cpu_count()) as pool,
        progress(f"compiling for {target}", len(missing)) as advance,
    ):
        for batch, results in zip(batches, pool.map(compile_, batches), strict=True):
            for kernel, result in zip(batch, results, strict=True):
                found[kernel.name] = result
                cache.write(files[kernel.name], json.dumps(astuple(result)).encode())
            advance(len(batch))
    return found


def _options(target: str) -> list[str]:
    """Those of a card on which every probe has passed."""
    profile = PROFILES[target]
    shuffle = "amd" if target in _AMD else "ptx" if target in _NVIDIA else "intel"
    instructions = [f"shuffle_{shuffle}", *filter(None, [profile.matrix])]
    instructions += ["dot2"] * profile.dot2 + ["tf32"] * (profile.matrix == "mma80")
    return [*build_options(instructions, profile.simd_width), "-cl-denorms-are-zero"]


def _compiler(target: str) -> functools.partial[list[Report]]:
    """Its first argument lists the tools."""
    clang = shutil.which("clang-19") or shutil.which("clang")
    if target in _INTEL:
        if not (ocloc := shutil.which("ocloc")):
            raise AnalysisError("this needs ocloc (Debian: intel-opencl-icd)")
        return functools.partial(_for_intel, [ocloc, *_options(target)], _INTEL[target])
    if target in _NVIDIA:
        # CUDA 13 no longer compiles for Pascal, so the wheel's ptxas comes first.
        wheel = Path(sysconfig.get_path("purelib"), "nvidia/cuda_nvcc/bin")
        ptxas = shutil.which("ptxas", path=wheel) or shutil.which("ptxas")
        if not (clang and ptxas and _LIBCLC.exists()):
            raise AnalysisError(
                "this needs clang, libclc (Debian: clang-19 libclc-15) "
                "and CUDA 12's ptxas (pip: nvidia-cuda-nvcc-cu12)"
            )
        return functools.partial(_for_nvidia, [clang, ptxas], target)
    folders = [x.parent for pattern in _ROCM_FOLDERS for x in Path("/").glob(f"{pattern}/ocml.bc")]
    if not clang or not folders:
        raise AnalysisError(
            "this needs clang and ROCm's device libraries (Debian: clang-19 rocm-device-libs)"
        )
    options = [f"-mcpu={target}", *_options(target), *_rocm_libraries(folders[0], target)]
    return functools.partial(_for_amd, [clang, *options])


def _rocm_libraries(folder: Path, target: str) -> list[str]:
    """Libraries that are older than the target can serve it as they serve RDNA 2.

    They hold no machine code, and read the version only to choose among forms of a function.
    """
    if (folder / f"oclc_isa_version_{target.removeprefix('gfx')}.bc").exists():
        return [f"--rocm-device-lib-path={folder}"]
    switches = ["daz_opt_on", "unsafe_math_off", "finite_only_off", "correctly_rounded_sqrt_off"]
    switches += ["wavefrontsize64_off", "isa_version_1030", "abi_version_400"]
    names = ["opencl", "ocml", "ockl", *(f"oclc_{switch}" for switch in switches)]
    return ["-nogpulib", *(word for name in names for word in _linked(folder / f"{name}.bc"))]


def _linked(library: Path) -> list[str]:
    return ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", str(library)]


def _output(command: Sequence[str], text: str = "", folder: str | None = None) -> str:
    done = subprocess.run(command, input=text, capture_output=True, text=True, cwd=folder)
    if done.returncode:
        reason = " ".join((done.stderr or done.stdout).split())[:600]
        raise AnalysisError(f"{Path(command[0]).name} fails: {reason}")
    return done.stdout + done.stderr


def _clang(command: Sequence[str], kernels: Sequence[Kernel]) -> str:
    options = ["-x", "cl", "-w", "-O3", "-S", "-", "-o", "-"]
    return _output([*command, *options], program_source(kernels))


def _sections(pattern: str, text: str) -> dict[str, str]:
    """The text that follows each match, by the name in the pattern's group."""
    _, *pieces = re.split(pattern, text)
    return dict(zip(pieces[::2], pieces[1::2], strict=True))


def _number(pattern: str, text: str, default: int | None = None) -> int:
    if match := re.search(pattern, text):
        return int(match[1])
    if default is None:
        raise AnalysisError(f"the compiler's output has nothing like {pattern!r}")
    return default


def _for_amd(command: Sequence[str], kernels: Sequence[Kernel]) -> list[Report]:
    text = _clang([*command, "-target", "amdgcn-amd-amdhsa", "-mcode-object-version=4"], kernels)
    codes, notes = (
        _sections(r"Begin function (\w+)", text),
        _sections(r"\n    \.name: +(\w+)", text),
    )

    def read(code: str, note: str) -> Report:
        spilled = sum(_number(rf"{kind}gpr_spill_count: +(\d+)", note) for kind in "sv")
        return Report(
            _number(r"NumVgprs: (\d+)", code),
            spilled + _number(r"ScratchSize: (\d+)", code) // 4,
            _number(r"LDSByteSize: (\d+)", code),
            _number(r"Occupancy: (\d+)", code),
            multiply_add_share(code),
        )

    return [read(codes[x.name], notes[x.name]) for x in kernels]


def _for_nvidia(tools: Sequence[str], target: str, kernels: Sequence[Kernel]) -> list[Report]:
    """The share is that of the PTX, since no tool here reads the final instructions."""
    limits, architecture = _NVIDIA[target], target.replace("sm", "sm_")
    options = ["-target", "nvptx64-unknown-nvidiacl", f"-march={limits.ptx_for}", "-nogpulib"]
    options += ["-Xclang", "-target-feature", "-Xclang", "+ptx71", *_options(target)]
    options.append("-Dget_global_offset(axis)=0")  # libclc has none for NVIDIA
    ptx = _clang([tools[0], *options, *_linked(_LIBCLC)], kernels)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.ptx").write_text(ptx)
        log = _output([tools[1], "-v", f"-arch={architecture}", "k.ptx"], folder=folder)
    codes, notes = _sections(r"\.entry (\w+)", ptx), _sections(r"entry function '(\w+)'", log)

    def read(kernel: Kernel, note: str) -> Report:
        registers, local = _number(r"(\d+) registers", note), _number(r"(\d+) bytes smem", note, 0)
        warps = -(-kernel.group // 32)
        by_registers = 65536 // (-(-registers // 8) * 256 * warps)
        by_local = limits.local_bytes // max(local, 1)
        groups = min(limits.groups, limits.warps // warps, by_registers, by_local)
        share = _share_between_jumps(codes[kernel.name], r"(fma|mad|mma)\.\S*f32", r"\t[a-z@]")
        spills = _number(r"(\d+) bytes stack frame", note) // 4
        return Report(registers, spills, local, groups * warps / 4, share)

    return [read(x, notes[x.name]) for x in kernels]


def _for_intel(tools: Sequence[str], unit: _Subslice, kernels: Sequence[Kernel]) -> list[Report]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.cl").write_text(program_source(kernels))
        files = ["-file", "k.cl", "-output", "k", "-output_no_suffix", "--format", "zebin"]
        options = ["-device", unit.device, "-options", " ".join(tools[1:])]
        log = _output([tools[0], "compile", *files, *options], folder=folder)
        # ocloc asks for its disassembler by a name that only a development package has.
        for found in list(Path("/usr/lib").glob("*/libiga64.so.[0-9]"))[:1]:
            Path(folder, "libiga64.so").symlink_to(found)
        command = [tools[0], "disasm", "-file", "k", "-device", unit.device, "-dump", "."]
        _output(["env", f"LD_LIBRARY_PATH={folder}", *command], folder=folder)
        listed = Path(folder, ".ze_info").read_text().partition("kernels_misc_info")[0]
        codes = {x.name.split(".")[2]: x.read_text("latin-1") for x in Path(folder).glob(".text.*")}
    notes = _sections(r"\n  - name: +(\w+)", listed)

    def read(kernel: Kernel, note: str) -> Report:
        lanes, local = _number(r"simd_size: +(\d+)", note), _number(r"slm_size: +(\d+)", note, 0)
        threads, taken = -(-kernel.group // lanes), 1 << (max(local, 1) - 1).bit_length()
        groups = min(unit.execution_units * unit.threads // threads, unit.local_bytes // taken)
        spilled = _number(rf"{kernel.name} .* spilled around (\d+)", log, 0)
        # A size is that of one work-item if it is so marked, and else of a hardware thread.
        spaces = re.findall(r"usage: +\w+_space\s+size: +(\d+)(\s+is_simt_thread: +true)?", note)
        private = sum(int(size) * (lanes if is_each else 1) for size, is_each in spaces)
        spills = max(spilled, -(-private // (4 * lanes)))
        instruction = r".*(\(\d+\|M|\bjmpi\b)"  # all others name their lanes
        share = _share_between_jumps(codes.get(kernel.name, ""), r"\b(mad|dpas\S*) \(", instruction)
        return Report(1024 // lanes, spills, local, groups * threads / unit.execution_units, share)

    return [read(x, notes[x.name]) for x in kernels]


def _share(
    loops: Iterable[Sequence[str]], is_multiply_add: Callable[[str], object]
) -> float | None:
    counts = [(sum(1 for x in body if is_multiply_add(x)), -len(body)) for body in loops]
    multiply_adds, total = max(counts, default=(0, 0))
    return multiply_adds / -total if multiply_adds else None


def multiply_add_share(assembly: str) -> float | None:
    """In the innermost loop that has the most multiply-adds. Clang names each block's loop."""
    loops: dict[str, list[str]] = {}
    label, current = "", None
    for line in assembly.splitlines():
        if block := re.match(r"\.L(BB\w+):|; %bb\.", line):
            label, current = block[1] or "", None
        if member := re.search(r"in Loop: Header=(\w+)|Loop Header: Depth", line):
            current = loops.setdefault(member[1] or label, [])
        elif current is not None and re.match(r"\t[a-z]", line):
            current += line.split("::")  # since RDNA 3, two can be issued as one
    multiply_add = re.compile(r"v_(dual_)?(mac|mad|fma|fmac|wmma|dot2c?)_(mix_)?f32")
    return _share(loops.values(), multiply_add.search)


def _share_between_jumps(assembly: str, multiply_add: str, instruction: str) -> float | None:
    """A loop is all from a label to a jump back to it."""
    starts: dict[str, int] = {}
    lines: list[str] = []
    loops = []
    for line in assembly.splitlines():
        if label := re.match(r"(\$?L\w+):", line):
            starts[label[1]] = len(lines)
        elif re.match(instruction, line):
            lines.append(line)
            loops += [lines[starts[x] :] for x in re.findall(r"\$?L\w+", line) if x in starts]
    return _share(loops, re.compile(multiply_add).search)
