"""CLBlast's matrix product, as a yardstick, where that library is installed."""

from __future__ import annotations

import ctypes
import ctypes.util
from collections.abc import Sequence

import numpy as np

from anygpu.analysis.bench import Side
from anygpu.analysis.cases.case import Case
from anygpu.analysis.cases.products import Product
from anygpu.analysis.errors import AnalysisError
from anygpu.ir.dtypes import Array
from anygpu.messages import say
from anygpu.runtime.device import Device
from anygpu.runtime.devices import drivers

_ROW_MAJOR, _AS_IT_IS, _TRANSPOSED = 101, 111, 112


def library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name) if (name := ctypes.util.find_library("clblast")) else None
    except OSError:
        return None


def prepare(
    clblast: ctypes.CDLL, device: Device, case: Case, arrays: Sequence[Array]
) -> Side | None:
    if not isinstance(case, Product):
        return None
    cl, result = drivers.opencl(), np.zeros((case.m, case.n), np.float32)
    queue, flags = cl.CommandQueue(device.context), cl.mem_flags.COPY_HOST_PTR
    matrices = [(cl.Buffer(device.context, flags, hostbuf=x), x) for x in (*arrays, result)]

    def launch() -> int:
        size, real = ctypes.c_size_t, ctypes.c_float
        a, b, c = ((ctypes.c_void_p(x.int_ptr), size(0), size(y.shape[1])) for x, y in matrices)
        layouts = (_TRANSPOSED if name in case.transposed else _AS_IT_IS for name in "ab")
        sizes = map(size, (case.m, case.n, case.k))
        where = ctypes.byref(ctypes.c_void_p(queue.int_ptr))
        arguments = (*layouts, *sizes, real(1), *a, *b, real(0), *c, where, None)
        return int(clblast.CLBlastSgemm(_ROW_MAJOR, *arguments))

    def checked_launch() -> None:
        if status := launch():
            raise AnalysisError(f"CLBlast failed with status {status} while it was timed")

    def results() -> list[Array]:
        cl.enqueue_copy(queue, result, matrices[2][0])
        return [result]

    if status := launch():
        say(f"{case.name}: CLBlast failed with status {status}")
        return None
    return Side(checked_launch, queue.finish, results)
