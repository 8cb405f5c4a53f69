"""Fourier transforms over the last one to three axes."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from anygpu.ir.compose import full, iota, narrow, where
from anygpu.ir.library import fourier
from anygpu.ir.library.complex import Complex
from anygpu.ir.symbolic.sizes import Size, least
from anygpu.ir.value import Value
from anygpu.tensorflow.lowerings.arguments import vector
from anygpu.tensorflow.lowerings.registry import Static, lowers, lowers_complex, require


def _last_axes(x: Value, count: int) -> range:
    require(x.rank >= count, f"{x} does not have {count} axes to transform")
    return range(x.rank - count, x.rank)


def _cropped(x: Value, lengths: list[Size]) -> Value:
    for axis, length in zip(_last_axes(x, len(lengths)), lengths, strict=True):
        if x.shape[axis] != 0:
            x = narrow(x, axis, 0, length)
    return x


def _lengths(given: Static, rank: int) -> list[Size]:
    lengths = vector(given, rank)
    require(all(x >= 0 for x in lengths), f"the lengths {lengths} must not be negative")
    return lengths


def _lower_transforms(suffix: str, rank: int) -> None:
    def lower_complex(op: str, function: Callable[[Complex, int], Complex]) -> None:
        @lowers(op)
        @lowers_complex(op)
        def transform(z: Complex) -> Complex:
            axes = _last_axes(z.real, rank)
            return z if z.real.size == 0 else reduce(function, axes, z)

    lower_complex(f"FFT{suffix}", fourier.transform)
    lower_complex(f"IFFT{suffix}", fourier.inverse)

    @lowers(f"RFFT{suffix}")
    @lowers_complex(f"RFFT{suffix}")
    def of_real(x: Value, fft_length: Static) -> Complex:
        *outer, length = lengths = _lengths(fft_length, rank)
        x, kept = _cropped(x, lengths), length // 2 + 1 if length else 0
        if x.size == 0:
            return Complex.of_real(full([*x.shape[:-rank], *outer, kept], 0, x.dtype))
        *others, last = _last_axes(x, rank)
        return reduce(fourier.transform, others, fourier.transform(x, last, is_halved=True))

    @lowers(f"IRFFT{suffix}")
    @lowers_complex(f"IRFFT{suffix}")
    def to_real(z: Complex, fft_length: Static) -> Value:
        *outer, length = lengths = _lengths(fft_length, rank)
        z = z.each(lambda x: _cropped(x, [*outer, length // 2 + 1]))
        shape = [*z.shape[:-rank], *lengths]
        if z.real.size == 0 or length == 0:
            return full(shape, 0, z.real.dtype)
        *others, last = _last_axes(z.real, rank)
        half = reduce(fourier.inverse, others, z)
        real, imag = (
            x.view(shape, lambda *at: [*at[:-1], least(at[-1], length - at[-1])])
            for x in (half.real, half.imag)
        )
        whole = Complex(real, where(iota([length], 0) > length // 2, -imag, imag))
        return fourier.inverse(whole, last).real


_lower_transforms("", 1)
_lower_transforms("2D", 2)
_lower_transforms("3D", 3)
