"""The patches that scripts need. Each checks its target's names, and applies to any release."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType

from anygpu.runtime.devices.info import DeviceInfo
from anygpu.tensorflow.patches.required import (
    configuration,
    cudnn,
    distribution,
    gradients,
    hangs,
    interrupts,
    late_errors,
    logical_devices,
    memory,
    sessions,
    xla,
)

_FUNCTIONS = "tensorflow.python.eager.polymorphic_function.polymorphic_function"
_CONTEXT = "tensorflow.python.eager.context"
_KERAS_UTILS = "keras.src.utils.python_utils"
_TF32 = "tensorflow.python.util._pywrap_tensor_float_32_execution"
_SESSION = "tensorflow.python.client.session"
_SERVER = "tensorflow.python.training.server_lib"
_DEVICE_LIB = "tensorflow.python.client.device_lib"


def patches(
    devices: Sequence[DeviceInfo], repeat: logical_devices.Repeat
) -> list[tuple[str, Callable[[ModuleType], None]]]:
    """Each with the module that it changes. `repeat` changes `devices`."""
    return [
        (_FUNCTIONS, xla.functions_skip_xla),
        ("tensorflow.python.saved_model.function_deserialization", xla.loaded_functions_skip_xla),
        (_CONTEXT, partial(configuration.details_need_no_open_device, devices)),
        (_CONTEXT, configuration.new_contexts_get_our_defaults),
        (_TF32, configuration.tf32_is_off_until_it_is_asked_for),
        (_CONTEXT, memory.figures_are_the_allocators),
        (_CONTEXT, partial(logical_devices.cards_can_be_split, repeat)),
        (_SESSION, memory.fractions_are_honoured),
        (_SESSION, partial(logical_devices.sessions_get_their_cards, repeat)),
        (_SERVER, partial(logical_devices.servers_get_their_cards, repeat)),
        (_DEVICE_LIB, partial(logical_devices.listings_get_their_cards, repeat)),
        (_DEVICE_LIB, memory.listed_devices_have_limits),
        ("tensorflow.python.ops.gradients_util", gradients.loops_are_not_colocated),
        (_SESSION, sessions.configs_agree_with_the_device),
        ("tensorflow.python.distribute.collective_util", distribution.collectives_use_a_ring),
        ("tensorflow.python.distribute.cross_device_utils", distribution.sums_skip_nccl),
        ("tensorflow.python.pywrap_tfe", hangs.dlpack_exports_a_host_copy),
        (_CONTEXT, hangs.forked_children_refuse_functions),
        (_SESSION, hangs.forked_children_refuse_sessions),
        ("tensorflow.python.pywrap_tfe", interrupts.ops_keep_interrupts),
        ("tensorflow.python.client.pywrap_tf_session", interrupts.sessions_keep_interrupts),
        (_SESSION, sessions.full_traces_have_the_kernels),
        (_KERAS_UTILS, partial(late_errors.reading_logs_raises_failed_checks, devices)),
        ("tensorflow.python.framework.ops", late_errors.arrays_raise_failed_checks),
        ("keras.src.callbacks.callback_list", late_errors.callbacks_run_in_step),
        ("keras.src.layers.rnn.lstm", cudnn.layers_skip_cudnn),
        ("keras.src.layers.rnn.gru", cudnn.layers_skip_cudnn),
        ("tf_keras.src.layers.rnn.lstm", cudnn.legacy_layers_skip_cudnn),
        ("tf_keras.src.layers.rnn.gru", cudnn.legacy_layers_skip_cudnn),
    ]
