"""Colour spaces, and changes of contrast, hue and saturation."""

from __future__ import annotations

from anygpu.ir.compose import concat, maximum, minimum, narrow, where
from anygpu.ir.value import Value, apply
from anygpu.tensorflow.lowerings.arguments import of_rank
from anygpu.tensorflow.lowerings.registry import lowers, require


def _channels(x: Value, least_rank: int = 1) -> list[Value]:
    require(x.rank >= least_rank and x.shape[-1] == 3, f"{x} is not an image of three channels")
    return [narrow(x.widened(), x.rank - 1, k, 1) for k in range(3)]


def _extremes(red: Value, green: Value, blue: Value) -> tuple[Value, Value]:
    return minimum(minimum(red, green), blue), maximum(maximum(red, green), blue)


def _hue(red: Value, green: Value, blue: Value) -> Value:
    """From 0 to 6."""
    low, high = _extremes(red, green, blue)
    is_red, is_green = red.equal(high), green.equal(high)
    lean = where(is_red, green - blue, where(is_green, blue - red, red - green)) / (high - low)
    hue = where(is_red, where(lean < 0, lean + 6, lean), where(is_green, lean + 2, lean + 4))
    return where(high > low, hue, 0)


def _saturation(low: Value, high: Value) -> Value:
    return where(high > 0, (high - low) / high, 0)


def _clipped(x: Value) -> Value:
    return minimum(maximum(x, 0), 1)


def _pure(hue: Value) -> list[Value]:
    """The red, green and blue of a fully saturated colour."""
    return [_clipped(x) for x in (abs(hue - 3) - 1, 2 - abs(hue - 2), 2 - abs(hue - 4))]


@lowers("RGBToHSV")
def rgb_to_hsv(x: Value) -> Value:
    channels = _channels(x)
    low, high = _extremes(*channels)
    return concat([_hue(*channels) / 6, _saturation(low, high), high], -1)


@lowers("HSVToRGB")
def hsv_to_rgb(x: Value) -> Value:
    hue, saturation, value = _channels(x)
    return concat([(1 - saturation + saturation * pure) * value for pure in _pure(hue * 6)], -1)


@lowers("AdjustHue")
def adjust_hue(x: Value, delta: Value) -> Value:
    channels = _channels(x, 3)
    low, high = _extremes(*channels)
    hue = _hue(*channels) + of_rank(delta, 0) * 6
    hue -= 6 * apply("floor", hue / 6)
    return concat([low + (high - low) * pure for pure in _pure(hue)], -1)


@lowers("AdjustSaturation")
def adjust_saturation(x: Value, factor: Value) -> Value:
    low, high = _extremes(*_channels(x, 3))
    chroma = _clipped(_saturation(low, high) * of_rank(factor, 0)) * high
    return high - (high - x.widened()) * where(high > low, chroma / (high - low), 0)


@lowers("AdjustContrastv2")
def adjust_contrast(x: Value, factor: Value) -> Value:
    require(x.rank >= 3, f"{x} is not an image")
    x = x.widened()
    mean = x.sum([-3, -2], keepdims=True) / (x.shape[-3] * x.shape[-2])
    return (x - mean) * of_rank(factor, 0) + mean
