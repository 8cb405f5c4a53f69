"""What to know of a machine when no device is found, or a figure is odd. None of it can fail."""

from __future__ import annotations

import functools
import shlex
import subprocess
import sys

from cardkit.supervisor import Result
from cardkit.worker import Items

_ANYGPU = f"cd / && {shlex.quote(sys.executable)} -m anygpu"
_COMMANDS = {
    "processor": "grep -m 1 'model name' /proc/cpuinfo; nproc; grep MemTotal /proc/meminfo",
    "nvidia-smi": "nvidia-smi --format=csv --query-gpu="
    "name,driver_version,memory.total,memory.used,clocks.max.sm,power.limit,utilization.gpu",
    "drivers": "grep -r . /etc/OpenCL/vendors; PATH=$PATH:/sbin ldconfig -p"
    " | grep -iE 'opencl|amdocl|libcuda.so|nvidia-(nvvm|ptxjit|gpucomp)';"
    " ls -d /usr/local/nvidia/lib*/* /dev/dri/* /dev/kfd /dev/nvidia* /dev/dxg 2>/dev/null",
    "anygpu devices": f"{_ANYGPU} devices",
}


def _output(command: str) -> Result:
    ended = subprocess.run(command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    return {"status": "passed", "output": ended.stdout.decode(errors="replace").splitlines()}


def items() -> Items:
    return {name: functools.partial(_output, command) for name, command in _COMMANDS.items()}
