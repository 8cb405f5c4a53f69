"""The benchmark's cases as a user of PyTorch would write them, with results in our layouts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from anygpu.analysis.cases.attention import Attention
from anygpu.analysis.cases.case import Case
from anygpu.analysis.cases.convolutions import Convolution
from anygpu.analysis.cases.memory import AddRelu, Sum, Transpose
from anygpu.analysis.cases.products import Product
from anygpu.analysis.cases.recurrent import Recurrent

Launch: TypeAlias = Callable[[], Sequence[Tensor]]


def prepare(case: Case, inputs: Sequence[Tensor]) -> Launch:
    match case:
        case AddRelu():
            return lambda: [(inputs[0] + inputs[1]).relu_()]
        case Transpose():
            return lambda: [inputs[0].T.contiguous()]
        case Sum(axis=axis):
            return lambda: [inputs[0].sum(axis)]
        case Product(transposed=transposed):
            a, b = (x.T if name in transposed else x for name, x in zip("ab", inputs, strict=True))
            return lambda: [a @ b]
        case Convolution(stride=1):  # with strides, TensorFlow pads the two sides differently
            return _convolution(case, *inputs)
        case Recurrent(cell="lstm", backward=True):
            return _lstm(case, *inputs)
        case Attention(backward=True):
            return _attention(*inputs)
    raise LookupError(f"PyTorch has no form of {case.name}")


def _convolution(case: Convolution, a: Tensor, b: Tensor) -> Launch:
    def images(x: Tensor) -> Tensor:
        return x.permute(0, 3, 1, 2)  # channels stay last in memory

    def filters(x: Tensor) -> Tensor:
        return x.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)

    padding = case.window // 2
    if case.gradient is None:
        x, w = images(a), filters(b)
        return lambda: [functional.conv2d(x, w, padding=padding).permute(0, 2, 3, 1)]
    if case.gradient == "input":
        x, w, dy = images(a.new_zeros(case.input_shape)), filters(b), images(a)
    else:
        x, w, dy = images(a), filters(a.new_zeros(case.filter_shape)), images(b)
    wanted = [case.gradient == "input", case.gradient == "filter", False]

    def launch() -> list[Tensor]:
        geometry = ([1, 1], [padding] * 2, [1, 1], False, [0, 0], 1)
        dx, dw, _ = torch.ops.aten.convolution_backward(dy, x, w, None, *geometry, wanted)
        return [dx.permute(0, 2, 3, 1) if wanted[0] else dw.permute(2, 3, 1, 0)]

    return launch


def _lstm(case: Recurrent, x: Tensor, w: Tensor, u: Tensor) -> Launch:
    layer = nn.LSTM(len(w), case.units, bias=False).to(x.device, x.dtype)
    weights = [layer.weight_ih_l0, layer.weight_hh_l0]
    with torch.no_grad():
        weights[0].copy_(w.T)
        weights[1].copy_(u.T)
    ones = x.new_ones(case.length, case.batch, case.units)

    def launch() -> list[Tensor]:
        outputs = layer(x)[0]
        return [outputs, *(each.T for each in torch.autograd.grad(outputs, weights, ones))]

    return launch


def _attention(*inputs: Tensor) -> Launch:
    *sources, d_output = (x[None] for x in inputs)  # the fused kernels want a batch and heads
    sources = [x.detach().requires_grad_() for x in sources]

    def launch() -> list[Tensor]:
        output = functional.scaled_dot_product_attention(*sources, is_causal=True)
        return [x[0] for x in (output, *torch.autograd.grad(output, sources, d_output))]

    return launch
