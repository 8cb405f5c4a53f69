"""A script that reads sources and answers with binaries. Its arguments are its parent's id, the
driver's library and the options. It imports little, so it starts sooner than a build ends."""

from __future__ import annotations

import ctypes
import os
import select
import sys
import threading
import time
from ctypes import byref, c_char_p, c_size_t, c_uint64, c_void_p

LENGTH_BYTES = 8  # in front of each message
_IDLE_SECONDS = 20  # after which it ends, and so gives its memory back
_WATCH_SECONDS = 0.2
_CPU, _BINARY_SIZES, _BINARIES = 2, 0x1165, 0x1166


def framed(message: bytes) -> bytes:
    return len(message).to_bytes(LENGTH_BYTES, "little") + message


class _Driver:
    def __init__(self, library: str) -> None:
        cl = self._cl = ctypes.CDLL(library)
        cl.clCreateContext.restype = cl.clCreateProgramWithSource.restype = c_void_p
        platform, device = c_void_p(), c_void_p()
        cl.clGetPlatformIDs(1, byref(platform), None)
        cl.clGetDeviceIDs(platform, c_uint64(_CPU), 1, byref(device), None)
        self._context = c_void_p(cl.clCreateContext(None, 1, byref(device), None, None, None))

    def binary(self, source: bytes, options: bytes) -> bytes:
        """Empty if anything fails."""
        cl, size, text = self._cl, c_size_t(), byref(c_char_p(source))
        program = c_void_p(cl.clCreateProgramWithSource(self._context, 1, text, None, None))

        def ask(query: int, answer: c_size_t | c_void_p) -> int:
            room = c_size_t(ctypes.sizeof(answer))
            return int(cl.clGetProgramInfo(program, query, room, byref(answer), None))

        failed = cl.clBuildProgram(program, 0, None, options, None, None)
        failed = failed or ask(_BINARY_SIZES, size)
        binary = ctypes.create_string_buffer(size.value)
        failed = failed or ask(_BINARIES, c_void_p(ctypes.addressof(binary)))
        cl.clReleaseProgram(program)
        return b"" if failed else binary.raw


def _end_with(parent: int) -> None:
    """Even during a build. Linux's own signal would come when the parent's *thread* ends, and the
    socket stays open in the parent's forks."""
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    os._exit(0)


def _serve(library: str, options: str) -> None:
    """Standard input is a socket, which takes the answers too: drivers print to standard output."""
    driver = _Driver(library)
    with open(0, "rb") as requests, open(0, "wb", closefd=False) as answers:
        while select.select([0], [], [], _IDLE_SECONDS)[0]:
            if not (length := int.from_bytes(requests.read(LENGTH_BYTES), "little")):
                return
            answers.write(framed(driver.binary(requests.read(length), options.encode())))
            answers.flush()


if __name__ == "__main__":
    try:
        threading.Thread(target=_end_with, args=[int(sys.argv[1])]).start()
        _serve(*sys.argv[2:])
    finally:
        os._exit(0)
