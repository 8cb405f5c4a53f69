"""Fourier transforms over the last one to three axes."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from anygpu.ir.compose import full, iota, narrow, where
from anygpu.ir.library import fourier
from anygpu.ir.library.complex import Complex
from anygpu.ir.symbolic.sizes import Size, least, product
from anygpu.ir.value import Value
from anygpu.tensorflow.lowerings.arguments import vector
from anygpu.tensorflow.lowerings.registry import Static, lowers, lowers_complex, require


def _along(x: Value, axes: Iterable[int], function: Callable[[Value], Value]) -> Value:
    """Transform some axes of a tensor whose last axis holds the parts."""
    for axis in axes:
        others = [k for k in range(x.rank - 1) if k != axis]
        order, lead = [*others, axis, x.rank - 1], [x.shape[k] for k in others]
        signals = x.transpose(order).reshape([product(lead), x.shape[axis], x.shape[-1]])
        done = function(signals).reshape([*lead, x.shape[axis], 2])
        x = done.transpose([order.index(k) for k in range(x.rank)])
    return x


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
    def lower_complex(op: str, function: Callable[[Value], Value]) -> None:
        @lowers(op)
        @lowers_complex(op)
        def transform(z: Complex) -> Complex:
            axes = _last_axes(z.real, rank)
            return z if z.real.size == 0 else Complex.of_pairs(_along(z.pairs(), axes, function))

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
        half = narrow(_along(x.reshape([*x.shape, 1]), [last], fourier.transform), last, 0, kept)
        return Complex.of_pairs(_along(half, others, fourier.transform))

    @lowers(f"IRFFT{suffix}")
    @lowers_complex(f"IRFFT{suffix}")
    def to_real(z: Complex, fft_length: Static) -> Value:
        *outer, length = lengths = _lengths(fft_length, rank)
        z = z.each(lambda x: _cropped(x, [*outer, length // 2 + 1]))
        shape = [*z.shape[:-rank], *lengths]
        if z.real.size == 0 or length == 0:
            return full(shape, 0, z.real.dtype)
        *others, last = _last_axes(z.real, rank)
        half = _along(z.pairs(), others, fourier.inverse)
        mirrored = half.view(
            [*shape, 2], lambda *at: [*at[:last], least(at[last], length - at[last]), at[-1]]
        )
        whole = where(iota([length, 1], 0) > length // 2, fourier.conjugated(mirrored), mirrored)
        return Complex.of_pairs(_along(whole, [last], fourier.inverse)).real


_lower_transforms("", 1)
_lower_transforms("2D", 2)
_lower_transforms("3D", 3)
