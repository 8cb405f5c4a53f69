"""Fused batch normalisation. The reserved outputs are the mean and the biased variance."""

from __future__ import annotations

import math

from anygpu.ir.build import is_empty
from anygpu.ir.compose import full
from anygpu.ir.symbolic.sizes import greatest, product
from anygpu.ir.value import Value, apply
from anygpu.tensorflow.lowerings.arguments import of_rank, require_one_shape, require_shape
from anygpu.tensorflow.lowerings.networks.formats import channels_last, in_format
from anygpu.tensorflow.lowerings.registry import Shaped, lowers, require


def _entered(x: Value, data_format: str) -> Value:
    require(x.rank in (4, 5), f"{x} must have rank 4 or 5")
    return channels_last(x, data_format).widened()


def _per_channel(x: Value, **vectors: Value) -> list[Value]:
    for name, values in vectors.items():
        require_shape(name, values, x.shape[-1:])
    return [values.widened() for values in vectors.values()]


def _channel_sums(x: Value) -> Value:
    return x.sum(list(range(x.rank - 1)))


@lowers("FusedBatchNorm", "FusedBatchNormV2")
def batch_norm(
    x: Value,
    scale: Value,
    offset: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float,
    exponential_avg_factor: float,
    data_format: str,
    is_training: bool,
) -> list[Value]:
    x, share = _entered(x, data_format), exponential_avg_factor
    scale, offset = _per_channel(x, scale=scale, offset=offset)
    mean, variance = of_rank(mean, 1), of_rank(variance, 1)
    if not is_training or share != 1:
        mean, variance = _per_channel(x, mean=mean, variance=variance)
    if is_empty(x.shape):
        unknown, zeros = (full(scale.shape, number, x.dtype) for number in (math.nan, 0))
        return [in_format(x, data_format), unknown, unknown, zeros, zeros]
    used = running = [mean, variance]
    if is_training:
        count = product(x.shape[:-1])
        centre = _channel_sums(x) / count
        # A second pass: the mean of squares less the squared mean cancels when the mean is large.
        squares = _channel_sums((x - centre) * (x - centre))
        used, running = [centre, squares / count], [centre, squares / greatest(count - 1, 1)]
        if share != 1:
            pairs = zip((mean, variance), running, strict=True)
            running = [old * (1 - share) + new * share for old, new in pairs]
    y = (x - used[0]) * (apply("rsqrt", used[1] + epsilon) * scale) + offset
    return [in_format(y, data_format), *running, *used]


@lowers("FusedBatchNormV3")
def batch_norm_v3(
    x: Value,
    scale: Value,
    offset: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float,
    exponential_avg_factor: float,
    data_format: str,
    is_training: bool,
) -> list[Value]:
    results = batch_norm(
        *(x, scale, offset, mean, variance),
        epsilon=epsilon,
        exponential_avg_factor=exponential_avg_factor,
        data_format=data_format,
        is_training=is_training,
    )
    return [*results, full([0], 0, scale.dtype)]


@lowers("FusedBatchNormGrad", "FusedBatchNormGradV2")
def batch_norm_grad(
    dy: Value,
    x: Value,
    scale: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float,
    data_format: str,
    is_training: bool,
) -> list[Value]:
    require_one_shape(dy, x)
    dy, x = _entered(dy, data_format), _entered(x, data_format)
    scale, mean, variance = _per_channel(x, scale=scale, mean=mean, variance=variance)
    inverse, centred = apply("rsqrt", variance + epsilon), x - mean
    d_offset, d_scale = _channel_sums(dy), _channel_sums(dy * centred) * inverse
    if is_training:
        count = product(x.shape[:-1])
        dy = dy - d_offset / count - centred * (d_scale * inverse / count)
    unused = full([0], 0, scale.dtype)
    return [in_format(dy * (inverse * scale), data_format), d_scale, d_offset, unused, unused]


@lowers("FusedBatchNormGradV3")
def batch_norm_grad_v3(
    dy: Value,
    x: Value,
    scale: Value,
    mean: Value,
    variance: Value,
    reserved: Shaped,
    *,
    epsilon: float,
    data_format: str,
    is_training: bool,
) -> list[Value]:
    return batch_norm_grad(
        dy,
        x,
        scale,
        mean,
        variance,
        epsilon=epsilon,
        data_format=data_format,
        is_training=is_training,
    )
