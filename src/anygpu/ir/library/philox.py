"""Philox 4x32-10 (Salmon et al., 2011) in NumPy: what the random functions must compute."""

from __future__ import annotations

from typing import Any

import numpy as np

from anygpu.ir.dtypes import Array

MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_LOW, _HALF = np.uint64(0xFFFFFFFF), np.uint64(32)


def _block(key: Array, low: Array, high: Array) -> list[Array]:
    k0, k1 = key & _LOW, key >> _HALF
    c0, c1, c2, c3 = low & _LOW, low >> _HALF, high & _LOW, high >> _HALF
    for _ in range(10):
        p, q = c0 * np.uint64(MULTIPLIERS[0]), c2 * np.uint64(MULTIPLIERS[1])
        c0, c1, c2, c3 = (q >> _HALF) ^ c1 ^ k0, q & _LOW, (p >> _HALF) ^ c3 ^ k1, p & _LOW
        k0, k1 = (k0 + np.uint64(KEY_STEPS[0])) & _LOW, (k1 + np.uint64(KEY_STEPS[1])) & _LOW
    return [np.asarray(c).astype(np.uint32) for c in (c0, c1, c2, c3)]


def word(key: Array, low: Array, high: Array, which: Array) -> Any:
    return np.choose(which.astype(np.int64), _block(key, low, high))


def _unit(bits: Array) -> Any:
    return (bits & np.uint32(0x7FFFFF)).astype(np.float32) / np.float32(1 << 23)


def truncated_normal(key: Array, low: Array, high: Array, which: Array) -> Array:
    """Of the Box-Muller samples from this counter on, number `which` among those within 2."""
    result: Array = np.zeros(which.shape, np.float32)
    to_skip = which.astype(np.int64)
    while (to_skip >= 0).any():
        words = _block(key, low, high)
        for first, second in (words[:2], words[2:]):
            radius = np.sqrt(np.float32(-2) * np.log(np.maximum(_unit(first), np.float32(1e-7))))
            angle = np.float32(2 * np.pi) * _unit(second)
            for sample in (np.sin(angle) * radius, np.cos(angle) * radius):
                accepted = np.abs(sample) < 2
                result = np.where(accepted & (to_skip == 0), sample, result)
                to_skip = to_skip - accepted
        low = low + np.uint64(1)
        high = high + (low == 0).astype(np.uint64)
    return result
