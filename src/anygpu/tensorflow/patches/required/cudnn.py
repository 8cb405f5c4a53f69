"""Keras's LSTM and GRU take the loop that they take on the CPU, and not cuDNN's op.

That loop compiles to the same kernel, takes any mask, gives the CPU's values where the mask is
false, and leaves nothing in a saved graph that needs a GPU.
"""

from __future__ import annotations

from typing import Any

from anygpu.tensorflow.patches.targets import check_uses, target


def layers_skip_cudnn(module: Any) -> None:
    """Without the layer's own `inner_loop`, `use_cudnn=True` is accepted too."""
    layer = target(module, module.__name__.rpartition(".")[2].upper())
    check_uses(target(layer, "inner_loop"), "use_cudnn", "inner_loop")

    def inner_loop(
        self: Any, sequences: Any, initial_state: Any, mask: Any, training: Any = False
    ) -> Any:
        mask = mask[0] if module.tree.is_nested(mask) else mask
        return super(layer, self).inner_loop(sequences, initial_state, mask=mask, training=training)

    layer.inner_loop = inner_loop


def legacy_layers_skip_cudnn(module: Any) -> None:
    """tf_keras would give a graph both loops, for TensorFlow's implementation selector to pick."""
    name = module.__name__.rpartition(".")[2]
    standard, selecting = target(module, f"standard_{name}"), f"{name}_with_backend_selection"
    target(module, selecting)
    target(target(module, "gru_lstm_utils"), "is_cudnn_supported_inputs")
    module.gru_lstm_utils.is_cudnn_supported_inputs = lambda *_: False
    setattr(module, selecting, standard)
