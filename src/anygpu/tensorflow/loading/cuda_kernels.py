"""Hide the CUDA kernels of the `tensorflow` wheel, which would run on any device of type GPU.

TensorFlow has no call that removes a kernel. Its registry is a libstdc++ `unordered_multimap`
from "op:device:label" to a kernel; changing the device in a key makes that entry unreachable.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterator

from anygpu.tensorflow.api.capi import function_address

_REGISTRY = "_ZN10tensorflow20GlobalKernelRegistryEv"
# The word of the registry that counts its nodes, after a mutex of one word or (in 2.18) of two.
# The word before points at the first node, which is (next, key's address, key's length).
_COUNTS = (4, 5)


def _keys(expected: int) -> Iterator[tuple[int, bytes]]:
    if not (address := function_address(_REGISTRY)):
        raise RuntimeError("this TensorFlow does not export its kernel registry")
    words = ctypes.POINTER(ctypes.c_size_t)
    registry = ctypes.CFUNCTYPE(words)(address)()
    if not (count := next((k for k in _COUNTS if registry[k] == expected), None)):
        raise RuntimeError("this TensorFlow's kernel registry has an unknown layout")
    node = registry[count - 1]
    while node:
        node, key, length = ctypes.cast(node, words)[:3]
        yield key, ctypes.string_at(key, length)


def hide(registered: int, should_hide: Callable[[str], bool]) -> None:
    """`registered` is the number of kernels that TensorFlow lists, which checks the layout."""
    for address, key in list(_keys(registered)):
        op, device, _ = key.split(b":", 2)
        if device == b"GPU" and should_hide(op.decode()):
            ctypes.memmove(address + len(op) + 1, b"off", 3)


def can_hide() -> bool:
    """False on Windows and macOS, whose builds have no CUDA kernels either."""
    return sys.platform == "linux"
