"""The child processes that build for one device. If one fails, that costs only time."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import threading

from anygpu.runtime.compilers import child
from anygpu.runtime.devices import intel_paths
from anygpu.runtime.devices.info import DeviceInfo

MOST = 8  # at a time; each holds a compiler of its own


def are_needed(info: DeviceInfo) -> bool:
    """Intel's CPU runtime holds one lock throughout a build, so threads would only take turns."""
    return sys.platform == "linux" and not info.is_gpu and "libintelocl.so" in info.library


class _Child:
    def __init__(self, library: str, options: str) -> None:
        """It ends with this process, when its socket is closed, or soon after its last request."""
        self.socket, theirs = socket.socketpair()
        for end in (self.socket, theirs):
            end.setblocking(True)  # whatever default a script has set
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", child.__file__, str(os.getpid()), library, options],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is not for it
            )
        self.process = process
        threading.Thread(target=process.wait, name="anygpu", daemon=True).start()

    def __del__(self) -> None:
        if hasattr(self, "socket"):
            self.socket.close()

    def binary(self, source: str) -> bytes:
        self.socket.sendall(child.framed(source.encode()), socket.MSG_NOSIGNAL)
        return self._receive(int.from_bytes(self._receive(child.LENGTH_BYTES), "little"))

    def _receive(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            if not (more := self.socket.recv(count - len(data), socket.MSG_WAITALL)):
                raise ConnectionError
            data += more
        return data


class Compilers:
    """Threads may share it. Each that builds at the same time gets a child of its own."""

    def __init__(self, library: str, options: str) -> None:
        self._library, self._options = library, options
        self._idle: list[_Child] = []

    def binary(self, source: str, may_start: bool) -> bytes:
        """Empty if no child has built it, for whatever reason."""
        with contextlib.suppress(OSError, RuntimeError):
            compiler = self._take_idle()
            if not compiler and may_start:
                compiler = _Child(intel_paths.readable(self._library), self._options)
            if compiler:
                binary = compiler.binary(source)
                self._idle.append(compiler)
                return binary
        return b""

    def _take_idle(self) -> _Child | None:
        with contextlib.suppress(IndexError):
            while True:
                if (compiler := self._idle.pop()).process.returncode is None:
                    return compiler
        return None
