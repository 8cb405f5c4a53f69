"""PyTorch's twins of the Keras models: the same layers and sizes, with other weights and data.

The kit carries a copy of this file, so it imports only PyTorch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

# The fused optimizers are the fastest, and exist for every device since this release.
_FUSED = {"fused": True} if torch.__version__ >= "2.4" else {}
_sgd = functools.partial(torch.optim.SGD, lr=0.01, **_FUSED)
_adam = functools.partial(torch.optim.Adam, **_FUSED)
_adamw = functools.partial(torch.optim.AdamW, **_FUSED)


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    batches: Sequence[tuple[Tensor, Tensor]]
    optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
    loss: Callable[[Tensor, Tensor], Tensor] = functional.cross_entropy
    is_epoch: bool = False  # whether all the batches are timed as one

    @property
    def weights(self) -> int:
        return sum(x.numel() for x in self.model.parameters())


class Trainer:
    def __init__(
        self,
        workload: Workload,
        device: torch.device,
        loss_scale: float | None = None,
        is_compiled: bool = False,
    ) -> None:
        """A `loss_scale` asks for mixed precision with float16. It is fixed, as in the kit."""

        def placed(x: Tensor) -> Tensor:
            layout = torch.channels_last if x.dim() == 4 else torch.contiguous_format
            return x.to(device, memory_format=layout)

        model = workload.model.to(device, memory_format=torch.channels_last)
        self._batches = [(placed(x), placed(y)) for x, y in workload.batches]
        self._forward = torch.compile(model) if is_compiled else model
        self._optimizer, self._loss = workload.optimizer(model.parameters()), workload.loss
        self._kind, self._scale = device.type, loss_scale
        for group in self._optimizer.param_groups if loss_scale else ():  # this undoes the scale
            if "eps" in group:
                group["eps"] *= loss_scale
            else:
                group["lr"] /= loss_scale

    def step(self, number: int) -> Tensor:
        """Returns the loss without waiting for it."""
        x, y = self._batches[number % len(self._batches)]
        self._optimizer.zero_grad()
        if self._scale is None:
            loss = self._loss(self._forward(x), y)
            loss.backward()
            self._optimizer.step()
            return loss
        with torch.autocast(self._kind, torch.float16):
            loss = self._loss(self._forward(x), y)
        (loss * self._scale).backward()
        self._optimizer.step()
        return loss


def _labelled(size: int, shape: Sequence[int], classes: int) -> list[tuple[Tensor, Tensor]]:
    return [(torch.rand(size, *shape), torch.randint(classes, [size]))]


def _dense(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for number, width in enumerate(widths[1:]):
        layers += [nn.Linear(widths[number], width), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def wide_mlp(size: int) -> Workload:
    return Workload(_dense(784, 4096, 4096, 10), _labelled(size, [784], 10), _adam)


def tiny_fit(size: int) -> Workload:
    batches = [_labelled(size, [714], 2)[0] for _ in range(256)]
    optimizer = functools.partial(torch.optim.RMSprop, lr=1e-4, alpha=0.9, foreach=True)
    return Workload(_dense(714, 50, 15, 2), batches, optimizer, is_epoch=True)


class _Outputs(nn.Module):
    """A recurrent layer's output at every position."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)[0]


class _FinalStates(_Outputs):
    def forward(self, x: Tensor) -> Tensor:
        states = self.layer(x)[1]
        return (states[0] if isinstance(states, tuple) else states).transpose(0, 1).flatten(1)


class _CellLoop(_Outputs):
    def forward(self, x: Tensor) -> Tensor:
        state = None
        for row in x.unbind(1):
            state = self.layer(row, state)
        return state[0]


def sine_lstm(size: int) -> Workload:
    wave = torch.sin(torch.arange(201) / 4)[None, :, None].repeat(size, 1, 1)
    model = nn.Sequential(_Outputs(nn.LSTM(1, 50, batch_first=True)), nn.Linear(50, 1))
    return Workload(model, [(wave[:, :-1], wave[:, 1:])], _adam, functional.mse_loss)


def text_lstm(size: int, lengths: Sequence[int] = (350,)) -> Workload:
    """It reads the padding too: packed sequences would take PyTorch off its fastest path."""
    layer = nn.LSTM(64, 64, batch_first=True, bidirectional=True)
    model = nn.Sequential(nn.Embedding(1000, 64), _FinalStates(layer), _dense(128, 64, 1))
    labels = torch.randint(2, [size, 1]).float()
    batches = [(torch.randint(1, 1000, [size, length]), labels) for length in lengths]
    return Workload(model, batches, _adam, functional.binary_cross_entropy_with_logits)


def _rows(size: int, reader: nn.Module, width: int) -> Workload:
    model = nn.Sequential(reader, nn.BatchNorm1d(width), nn.Linear(width, 10))
    return Workload(model, _labelled(size, [28, 28], 10), _sgd)


def rows_lstm(size: int) -> Workload:
    return _rows(size, _FinalStates(nn.LSTM(28, 64, batch_first=True)), 64)


def rows_cell(size: int) -> Workload:
    return _rows(size, _CellLoop(nn.LSTMCell(28, 64)), 64)


def rows_gru(size: int) -> Workload:
    return _rows(size, _FinalStates(nn.GRU(28, 128, batch_first=True, bidirectional=True)), 256)


class _Columns(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(2)


def _ctc(logits: Tensor, labels: Tensor) -> Tensor:
    (size, frames, _), letters = logits.shape, labels.shape[1]
    scores = logits.log_softmax(2).transpose(0, 1)
    return functional.ctc_loss(scores, labels, [frames] * size, [letters] * size)


def ctc_reader(size: int) -> Workload:
    layers: list[nn.Module] = []
    for inputs, width in ((1, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    recurrent = nn.LSTM(128, 128, 2, batch_first=True, bidirectional=True)
    layers += [_Columns(), nn.Linear(512, 128), nn.ReLU(), _Outputs(recurrent), nn.Linear(256, 27)]
    batch = (torch.rand(size, 1, 160, 32), torch.randint(1, 27, [size, 8]))
    return Workload(nn.Sequential(*layers), [batch], _adam, _ctc)


class _Residual(nn.Module):
    def __init__(self, *layers: nn.Module, shortcut: Sequence[nn.Module] = ()) -> None:
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*layers), nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.branch(x)


class _CausalAttention(nn.Module):
    def __init__(self, heads: int, depth: int) -> None:
        super().__init__()
        width = heads * depth
        self.heads, self.into, self.out = (
            heads,
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        projected = self.into(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*projected.unbind(), is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


def transformer(size: int) -> Workload:
    layers: list[nn.Module] = [nn.Embedding(2000, 256)]
    for _ in range(2):
        layers += [
            _Residual(nn.LayerNorm(256), _CausalAttention(4, 64)),
            _Residual(nn.LayerNorm(256), nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)),
        ]
    model = nn.Sequential(*layers, nn.Linear(256, 2000), nn.Flatten(0, 1))
    tokens = torch.randint(2000, [size, 129])
    return Workload(model, [(tokens[:, :-1], tokens[:, 1:].flatten())], _adamw)


def _conv_norm(
    inputs: int, outputs: int, window: int = 1, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, window, stride, window // 2, 1, groups, bias=False)
    return [convolution, nn.BatchNorm2d(outputs)]


def _classifier(size: int, layers: Sequence[nn.Module], width: int) -> Workload:
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000))
    return Workload(model, _labelled(size, [3, 224, 224], 1000), _sgd)


def resnet50(size: int) -> Workload:
    """Keras's: a stage's stride is in its first 1x1 convolution, unlike torchvision's."""
    layers, channels = [*_conv_norm(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for stage, count in enumerate((3, 4, 6, 3)):
        width = 64 << stage
        for block in range(count):
            stride = 2 if stage and not block else 1
            branch = [*_conv_norm(channels, width, 1, stride), nn.ReLU(True)]
            branch += [*_conv_norm(width, width, 3), nn.ReLU(True), *_conv_norm(width, 4 * width)]
            shortcut = [] if block else _conv_norm(channels, 4 * width, 1, stride)
            layers += [_Residual(*branch, shortcut=shortcut), nn.ReLU(True)]
            channels = 4 * width
    return _classifier(size, layers, channels)


class _Excitation(nn.Module):
    def __init__(self, width: int, squeezed: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(nn.Linear(width, squeezed), nn.SiLU(), nn.Linear(squeezed, width))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x.mean((2, 3))).sigmoid()[:, :, None, None]


def _inverted_residuals(size: int, stages: Iterable[Sequence[int]], is_efficient: bool) -> Workload:
    """A stage is its width, its number of blocks, its stride and its window."""
    activation = functools.partial(nn.SiLU if is_efficient else nn.ReLU6, inplace=True)
    layers, channels = [*_conv_norm(3, 32, 3, 2), activation()], 32
    for stage, (width, count, first_stride, window) in enumerate(stages):
        for block in range(count):
            wide, stride = channels * (6 if stage else 1), 1 if block else first_stride
            branch = [*_conv_norm(channels, wide), activation()] if stage else []
            branch += [*_conv_norm(wide, wide, window, stride, groups=wide), activation()]
            branch += [_Excitation(wide, channels // 4)] if is_efficient else []
            branch += _conv_norm(wide, width)
            layers += [_Residual(*branch)] if block else branch
            channels = width
    return _classifier(size, [*layers, *_conv_norm(channels, 1280), activation()], 1280)


def mobilenet_v2(size: int) -> Workload:
    widths, counts = (16, 24, 32, 64, 96, 160, 320), (1, 2, 3, 4, 3, 3, 1)
    stages = zip(widths, counts, (1, 2, 2, 2, 1, 2, 1), [3] * 7, strict=True)
    return _inverted_residuals(size, stages, is_efficient=False)


def efficientnet_b0(size: int) -> Workload:
    widths, counts = (16, 24, 40, 80, 112, 192, 320), (1, 2, 2, 3, 3, 4, 1)
    stages = zip(widths, counts, (1, 2, 2, 2, 1, 2, 1), (3, 3, 5, 3, 5, 5, 3), strict=True)
    return _inverted_residuals(size, stages, is_efficient=True)


def _two_convolutions(inputs: int, width: int) -> nn.Sequential:
    first, second = (nn.Conv2d(x, width, 3, padding=1) for x in (inputs, width))
    return nn.Sequential(first, nn.ReLU(True), second, nn.ReLU(True))


class _UNet(nn.Module):
    def __init__(self, inputs: int, width: int, *deeper: int) -> None:
        super().__init__()
        self.down, self.up = _two_convolutions(inputs, width), _two_convolutions(2 * width, width)
        inner = _UNet(width, *deeper) if deeper[1:] else _two_convolutions(width, deeper[0])
        self.inner = nn.Sequential(
            nn.MaxPool2d(2), inner, nn.ConvTranspose2d(deeper[0], width, 2, 2)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return self.up(torch.cat([x, self.inner(x)], 1))


def unet(size: int) -> Workload:
    model = nn.Sequential(_UNet(3, 32, 64, 128, 256), nn.Conv2d(32, 1, 1))
    batch = (torch.rand(size, 3, 128, 128), torch.randint(2, [size, 1, 128, 128]).float())
    return Workload(model, [batch], _adam, functional.binary_cross_entropy_with_logits)


MODELS: dict[str, Callable[[int], Workload]] = {
    "wide_mlp": wide_mlp,
    "tiny_fit": tiny_fit,
    "sine_eager": sine_lstm,
    "sine_traced": sine_lstm,
    "text_lstm": text_lstm,
    "masked_lstm": functools.partial(text_lstm, lengths=(250, 315, 380, 445)),
    "rows_lstm": rows_lstm,
    "rows_cell": rows_cell,
    "rows_gru": rows_gru,
    "ctc_reader": ctc_reader,
    "transformer": transformer,
    "resnet50": resnet50,
    "mobilenet_v2": mobilenet_v2,
    "efficientnet_b0": efficientnet_b0,
    "unet": unet,
}
