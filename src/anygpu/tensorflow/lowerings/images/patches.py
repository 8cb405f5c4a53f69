"""Copying each window of an image or a volume into the channels."""

from __future__ import annotations

from anygpu.ir.compose import pad
from anygpu.ir.symbolic.sizes import Size, greatest, product
from anygpu.ir.value import Value
from anygpu.tensorflow.lowerings.arguments import of_rank
from anygpu.tensorflow.lowerings.networks.windows import Slide
from anygpu.tensorflow.lowerings.registry import lowers, require


def _spatial(numbers: list[int], rank: int) -> list[int]:
    fits = len(numbers) == rank and numbers[0] == numbers[-1] == 1 and min(numbers) >= 1
    require(fits, f"{numbers} must be positive, and 1 for the batch and the channels")
    return numbers[1:-1]


def _patches(
    x: Value, ksizes: list[int], strides: list[int], rates: list[int], padding: str
) -> Value:
    sizes, strides, rates = (_spatial(numbers, x.rank) for numbers in (ksizes, strides, rates))
    batch, *extents, channels = x.shape
    slides = [
        Slide.of(extent, (size - 1) * rate + 1, stride, padding)
        for extent, size, stride, rate in zip(extents, sizes, strides, rates, strict=True)
    ]
    if padding == "SAME":
        ends = [greatest(s.position(s.count - 1, s.size) - s.extent, 0) for s in slides]
        x = pad(x, [(0, 0), *zip((s.before for s in slides), ends, strict=True), (0, 0)])

    def source(image: Size, *at: Size) -> list[Size]:
        windows, taps = at[: len(sizes)], at[len(sizes) : -1]
        steps = zip(windows, strides, taps, rates, strict=True)
        return [image, *(i * stride + tap * rate for i, stride, tap, rate in steps), at[-1]]

    grid = [batch, *(slide.count for slide in slides)]
    return x.view([*grid, *sizes, channels], source).reshape([*grid, product(sizes) * channels])


@lowers("ExtractImagePatches")
def image_patches(
    x: Value, *, ksizes: list[int], strides: list[int], rates: list[int], padding: str
) -> Value:
    return _patches(of_rank(x, 4), ksizes, strides, rates, padding)


@lowers("ExtractVolumePatches")
def volume_patches(x: Value, *, ksizes: list[int], strides: list[int], padding: str) -> Value:
    return _patches(of_rank(x, 5), ksizes, strides, [1] * 5, padding)
