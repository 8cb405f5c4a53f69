"""The rows and columns of the table. `keras_models` and `torch_models` build each model."""

from __future__ import annotations

from typing import NamedTuple


class Row(NamedTuple):
    title: str
    model: str
    batch_size: int
    shapes: int = 1  # of its batches, which come in rotation
    is_eager: bool = False
    is_long: bool = False  # the columns that compile for minutes are left out unless asked for


class Column(NamedTuple):
    title: str
    variables: dict[str, str]
    is_pytorch: bool = False
    is_compiled: bool = False
    is_long: bool = False


ROWS = {
    "wide_mlp": Row("Dense 784-4096-4096-10, Adam", "wide_mlp", 1024),
    "tiny_fit": Row("Dense 714-50-15-2, a `fit` of 256 steps", "tiny_fit", 1),
    "sine_eager": Row(
        "LSTM(50) over 200 steps, eager `GradientTape`", "sine_eager", 1, is_eager=True
    ),
    "sine_traced": Row("The same in a `tf.function`", "sine_traced", 1),
    "masked_lstm": Row("Masked bidirectional LSTM(64), 250 to 445 steps", "masked_lstm", 64, 4),
    "rows_lstm": Row("LSTM(64) over 28 steps", "rows_lstm", 64),
    "rows_cell": Row("The same as `RNN(LSTMCell)`", "rows_cell", 64),
    "rows_gru": Row("Bidirectional GRU(128) over 28 steps", "rows_gru", 64),
    "ctc_reader": Row("Convolutions, two bidirectional LSTMs and CTC", "ctc_reader", 16),
    "transformer": Row("A two-block causal transformer, 128 tokens", "transformer", 16),
    "resnet50": Row("ResNet-50, 224x224", "resnet50", 16),
    "resnet50_b32": Row("ResNet-50, 224x224", "resnet50", 32, is_long=True),
    "mobilenet_v2": Row("MobileNetV2, 224x224", "mobilenet_v2", 16, is_long=True),
    "efficientnet_b0": Row("EfficientNetB0, 224x224", "efficientnet_b0", 16, is_long=True),
    "unet": Row("U-Net, 32 to 256 channels, 128x128", "unet", 8, is_long=True),
}

# TensorFlow leaves oneDNN off on some processors, where it is then up to twice as slow.
_STOCK = {"ANYGPU_VISIBLE_DEVICES": "-1", "TF_ENABLE_ONEDNN_OPTS": "1"}
COLUMNS = {
    "anygpu": Column("anygpu", {"ANYGPU_STRICT": "1"}),
    "unpatched": Column(
        "Speed patches off", {"ANYGPU_STRICT": "1", "ANYGPU_SPEED_PATCHES": "0"}, is_long=True
    ),
    "stock": Column("Stock", _STOCK),
    "xla": Column("XLA", _STOCK, is_compiled=True, is_long=True),
    "pytorch": Column("PyTorch", {}, is_pytorch=True),
    "compiled": Column("PyTorch compiled", {}, is_pytorch=True, is_compiled=True, is_long=True),
}
