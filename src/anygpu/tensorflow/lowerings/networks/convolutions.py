"""Convolutions in two and three dimensions, plain, grouped and depthwise, with their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from anygpu.ir.build import is_empty
from anygpu.ir.compose import full
from anygpu.ir.dtypes import DType
from anygpu.ir.library import winograd
from anygpu.ir.library.convolution import Geometry, Method
from anygpu.ir.symbolic.sizes import Shape, Size, ceil_div, greatest
from anygpu.ir.value import Value
from anygpu.tensorflow.lowerings.arguments import vector
from anygpu.tensorflow.lowerings.registry import Attributes, Static, lowers, require


@dataclass(frozen=True)
class _Call:
    """An op's shapes, checked, with the channels last."""

    geometry: Geometry
    channels: Size
    order: list[int]  # the op's axes in ours
    output: Shape

    @staticmethod
    def of(image: Sequence[Size], filters: Sequence[Size], attributes: Attributes) -> _Call:
        rank = len(attributes["strides"])
        require(rank in (4, 5), "strides must have an entry for each axis")
        require(
            len(image) == len(filters) == rank, f"the input and the filter must have rank {rank}"
        )
        channels_first = attributes.get("data_format", "").startswith("NC")
        order = [0, *range(2, rank), 1] if channels_first else list(range(rank))

        def in_space(name: str, neutral: int, each: int = 1) -> list[Any]:
            listed = attributes.get(name) or [neutral] * (rank * each)
            require(len(listed) == rank * each, f"{name} must have {rank * each} entries")
            first, *space, last = (listed[k * each : (k + 1) * each] for k in order)
            require(
                {*first, *last} == {neutral}, f"{name} must leave the batch and the channels alone"
            )
            require(
                all(x >= neutral for pair in space for x in pair),
                f"{name} must be at least {neutral}",
            )
            return space

        strides, dilations = (
            tuple(x for (x,) in in_space(name, 1)) for name in ("strides", "dilations")
        )
        is_explicit = attributes["padding"] == "EXPLICIT"
        require(
            is_explicit == bool(attributes.get("explicit_paddings")),
            "explicit_paddings goes with EXPLICIT",
        )
        batch, *space, channels = (image[k] for k in order)
        *window, each, count = filters
        require(
            all(size > 0 for size in filters) and all(size >= 0 for size in image),
            "a filter must not be empty",
        )
        require(
            channels > 0 and channels % each == 0, f"{channels} channels are not groups of {each}"
        )
        groups = 1 if channels == each else int(channels // each)
        require(count % groups == 0, f"{count} filters are not {groups} equal groups")
        outputs, before, taps = [], [], tuple(map(int, window))
        paddings = in_space("explicit_paddings", 0, 2)
        for n, k, stride, dilation, (front, back) in zip(
            space, taps, strides, dilations, paddings, strict=True
        ):
            span = (k - 1) * dilation + 1
            if attributes["padding"] == "SAME":
                outputs.append(ceil_div(n, stride))
                before.append(int(greatest((outputs[-1] - 1) * stride + span - n, 0) // 2))
            else:
                require(
                    n + front + back - span + stride > -stride,
                    f"a window of {span} does not fit in {n}",
                )
                outputs.append(max(n + front + back - span + stride, 0) // stride)
                before.append(front)
        geometry = Geometry(
            tuple(space), tuple(outputs), taps, strides, dilations, tuple(before), groups
        )
        return _Call(geometry, channels, order, (batch, *outputs, count))

    def method(self, dtype: DType) -> Method:
        return winograd.method_for(self.channels, self.output[-1], self.geometry, dtype)

    def ours(self, x: Value) -> Value:
        return x.transpose(self.order)

    def theirs(self, x: Value) -> Value:
        return x.transpose([self.order.index(k) for k in range(x.rank)])

    def gradient(self, dy: Value) -> Value:
        require(dy.rank == len(self.order), f"{dy} is not the gradient of the output")
        result = self.ours(dy)
        require(
            result.shape == self.output,
            f"{dy} is not the gradient of an output of {list(self.output)}",
        )
        return result

    @property
    def is_empty(self) -> bool:
        return is_empty((*self.output, *self.geometry.inputs))


@lowers("Conv2D", "Conv3D")
def forward(x: Value, filters: Value, **attributes: Any) -> Value:
    call = _Call.of(x.shape, filters.shape, attributes)
    x = call.ours(x)
    if call.is_empty:
        return call.theirs(full(call.output, 0, x.dtype))
    return call.theirs(call.method(x.dtype).convolve(x, filters, call.geometry))


def _input_gradient(
    shape: Sequence[Size], filters: Value, dy: Value, attributes: Attributes
) -> Value:
    call = _Call.of(shape, filters.shape, attributes)
    dy = call.gradient(dy)
    if call.is_empty:
        return full(shape, 0, dy.dtype)
    return call.theirs(call.method(dy.dtype).input_gradient(dy, filters, call.geometry))


def _filter_gradient(x: Value, shape: Sequence[Size], dy: Value, attributes: Attributes) -> Value:
    call = _Call.of(x.shape, shape, attributes)
    x, dy = call.ours(x), call.gradient(dy)
    if call.is_empty:
        return full(shape, 0, x.dtype)
    return call.method(x.dtype).filter_gradient(x, dy, call.geometry)


@lowers("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def input_gradient(shape: Static, filters: Value, dy: Value, **attributes: Any) -> Value:
    sizes = vector(shape)
    if len(sizes) == 2 and dy.rank == filters.rank == 4:  # only the height and the width
        channels_first, channels = attributes["data_format"] == "NCHW", filters.shape[2]
        sizes = [dy.shape[0], *([channels, *sizes] if channels_first else [*sizes, channels])]
    return _input_gradient(sizes, filters, dy, attributes)


@lowers("Conv2DBackpropFilter", "Conv3DBackpropFilterV2")
def filter_gradient(x: Value, shape: Static, dy: Value, **attributes: Any) -> Value:
    return _filter_gradient(x, vector(shape), dy, attributes)


def _as_groups(
    image: Sequence[Size], filters: Sequence[Size], attributes: Attributes
) -> list[Size]:
    """A depthwise filter's shape as that of a grouped one, with a group for each channel."""
    require(len(image) == len(filters) == 4, "the input and the filter must have rank 4")
    channels = image[1 if attributes["data_format"] == "NCHW" else 3]
    require(channels == filters[2], f"a filter for {filters[2]} channels cannot take {channels}")
    return [*filters[:2], 1, channels * filters[3]]


@lowers("DepthwiseConv2dNative")
def depthwise(x: Value, filters: Value, **attributes: Any) -> Value:
    return forward(x, filters.reshape(_as_groups(x.shape, filters.shape, attributes)), **attributes)


@lowers("DepthwiseConv2dNativeBackpropInput")
def depthwise_input_gradient(shape: Static, filters: Value, dy: Value, **attributes: Any) -> Value:
    grouped = filters.reshape(_as_groups(vector(shape), filters.shape, attributes))
    return _input_gradient(vector(shape), grouped, dy, attributes)


@lowers("DepthwiseConv2dNativeBackpropFilter")
def depthwise_filter_gradient(x: Value, shape: Static, dy: Value, **attributes: Any) -> Value:
    grouped = _as_groups(x.shape, vector(shape), attributes)
    return _filter_gradient(x, grouped, dy, attributes).reshape(vector(shape))
