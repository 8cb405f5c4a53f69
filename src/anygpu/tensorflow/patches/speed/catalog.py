"""The speed patches. Nothing here imports TensorFlow, so `anygpu doctor` can read it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

SWITCHED_OFF = "the speed patches are off, because ANYGPU_SPEED_PATCHES says so"
UNKNOWN_SOURCE = "anygpu does not know this release's source"


@dataclass(frozen=True)
class SpeedPatch:
    name: str
    module: str  # it applies when this is imported
    function: str  # in this folder; it takes the module, and yields replacements
    # The definitions that it copies or relies on, by module. One that a release lacks is hashed
    # as absent, so both names of a renamed class can be listed.
    sources: Mapping[str, str]

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    def off_because(self, reason: str) -> str:
        return f"the speed patch {self.name} for {self.package} is off, because {reason}"


class Rule(NamedTuple):
    """An optimizer, with the attributes that its `update_step` reads."""

    name: str
    settings: str
    slots: str  # lists with a variable for each of the model's


_FUNCTIONS = "tensorflow.python.eager.polymorphic_function"
_CONTEXT = "tensorflow.python.eager.context"
_LOADING = "tensorflow.python.saved_model.function_deserialization"
_CTC = "tensorflow.python.ops.ctc_ops"
_RNN, _LEGACY_RNN = "keras.src.layers.rnn", "tf_keras.src.layers.rnn"
_EQUALIZATION = "keras.src.layers.preprocessing.image_preprocessing.equalization"
_CARRY = "LSTMCell._compute_carry_and_output LSTMCell._compute_carry_and_output_fused"
_CONVOLUTIONS = "ConvLSTMCell.input_conv ConvLSTMCell.recurrent_conv"
_LOOPS = [
    f"{trainer}.{name}"
    for trainer in ("TensorFlowTrainer", "Trainer")
    for name in ("fit", "evaluate", "predict", "_maybe_symbolic_build")
]
_BATCH_ENDS = " ".join(
    f"CallbackList.{private}on_{phase}_batch_end"
    for phase in ("train", "test", "predict")
    for private in ("", "_")
)

# These only add multiples of a slice, or of its square, so a slice of zeros changes nothing.
ADDITIVE_OPTIMIZERS = {
    f"tf_keras.src.optimizers.{name.lower()}": f"{name}.update_step"
    for name in ("Adadelta", "Adagrad", "Adam", "AdamW", "Nadam", "RMSprop", "SGD")
}

TRACED_OPTIMIZERS = {
    f"keras.src.optimizers.{rule.name.lower()}": rule
    for rule in (
        Rule("Adadelta", "rho epsilon", "_accumulated_grads _accumulated_delta_vars"),
        Rule("Adagrad", "epsilon", "_accumulators"),
        Rule("Adam", "beta_1 beta_2 epsilon amsgrad", "_momentums _velocities _velocity_hats"),
        Rule("AdamW", "beta_1 beta_2 epsilon amsgrad", "_momentums _velocities _velocity_hats"),
        Rule("Adamax", "beta_1 beta_2 epsilon", "_m _u"),
        Rule("Lion", "beta_1 beta_2", "_momentums"),
        Rule(
            "RMSprop", "rho momentum epsilon centered", "_velocities _momentums _average_gradients"
        ),
        Rule("SGD", "momentum nesterov", "momentums"),
    )
}

PATCHES = (
    SpeedPatch(
        "trace_lookup",
        f"{_FUNCTIONS}.polymorphic_function",
        "dispatch.remember_traces",
        {
            f"{_FUNCTIONS}.polymorphic_function": "Function._call",
            f"{_FUNCTIONS}.tracing_compilation": (
                "call_function trace_function _maybe_define_function"
            ),
            f"{_FUNCTIONS}.function_context": "make_function_context",
            f"{_FUNCTIONS}.function_type_utils": "canonicalize_function_inputs",
            "tensorflow.core.function.polymorphism.type_dispatch": "TypeDispatchTable",
        },
    ),
    SpeedPatch(
        "direct_ops",
        _CONTEXT,
        "eager_ops.run_ops_directly",
        {_CONTEXT: "Context.ensure_initialized"},
    ),
    SpeedPatch(
        "small_reads",
        "tensorflow.python.framework.ops",
        "reads.read_on_the_calling_thread",
        {"tensorflow.python.framework.ops": "_EagerTensorBase._numpy _EagerTensorBase.numpy"},
    ),
    SpeedPatch(
        "saved_loops",
        _LOADING,
        "saved_models.inline_loops",
        {_LOADING: "load_function_def_library"},
    ),
    SpeedPatch(
        "ctc_scan", _CTC, "ctc.scan_in_a_counted_loop", {_CTC: "_scan _forward_backward_log"}
    ),
    SpeedPatch(
        "ctc_labels",
        "keras.src.legacy.backend",
        "ctc.list_labels_on_the_host",
        {"keras.src.legacy.backend": "ctc_label_dense_to_sparse"},
    ),
    SpeedPatch(
        "legacy_ctc_labels",
        "tf_keras.src.backend",
        "ctc.list_labels_on_the_host",
        {"tf_keras.src.backend": "ctc_label_dense_to_sparse"},
    ),
    SpeedPatch(
        "eager_rnn",
        f"{_RNN}.rnn",
        "recurrent.trace_eager_loops",
        {
            f"{_RNN}.rnn": "RNN.inner_loop",
            f"{_RNN}.lstm": f"LSTMCell.call {_CARRY}",
            f"{_RNN}.gru": "GRUCell.call",
            f"{_RNN}.simple_rnn": "SimpleRNNCell.call",
            f"{_RNN}.conv_lstm": f"ConvLSTMCell.call {_CONVOLUTIONS}",
            f"{_RNN}.stacked_rnn_cells": "StackedRNNCells.call",
            f"{_RNN}.dropout_rnn_cell": "DropoutRNNCell",
            "keras.src.backend.tensorflow.rnn": "rnn",
            "keras.src.backend.common.variables": (
                "Variable.value Variable._maybe_autocast AutocastScope"
            ),
            "keras.src.backend.common.autocast_scope": "AutocastScope",
        },
    ),
    *(
        SpeedPatch(
            f"legacy_eager_{name}",
            f"{_LEGACY_RNN}.{name}",
            "legacy_recurrent.trace_eager_loops",
            {f"{_LEGACY_RNN}.{name}": f"standard_{name}", "tf_keras.src.backend": "rnn"},
        )
        for name in ("lstm", "gru")
    ),
    SpeedPatch(
        "eager_updates",
        "keras.src.backend.tensorflow.optimizer",
        "optimizers.trace_eager_updates",
        {
            "keras.src.backend.tensorflow.optimizer": " ".join(
                f"TFOptimizer.{name}"
                for name in (
                    *("assign", "assign_add", "assign_sub", "_backend_update_step"),
                    *("_distributed_tf_update_step", "_all_reduce_sum_gradients"),
                )
            ),
            "keras.src.optimizers.base_optimizer": "BaseOptimizer.iterations",
            **{
                module: "AdamW" if rule.name == "AdamW" else f"{rule.name}.update_step"
                for module, rule in TRACED_OPTIMIZERS.items()
            },
        },
    ),
    SpeedPatch(  # before `next_batch`, which hands it the batches
        "short_batch",
        "keras.src.backend.tensorflow.trainer",
        "short_batches.trace_once",
        {
            "keras.src.backend.tensorflow.trainer": (
                "TensorFlowTrainer._make_function Trainer._make_function "
                "TensorFlowTrainer._maybe_symbolic_build Trainer._maybe_symbolic_build "
                "TFEpochIterator._get_iterator"
            )
        },
    ),
    SpeedPatch(
        "next_batch",
        "keras.src.backend.tensorflow.trainer",
        "batches.take_batches_directly",
        {
            "keras.src.backend.tensorflow.trainer": (
                "TensorFlowTrainer._make_function Trainer._make_function"
            )
        },
    ),
    SpeedPatch(
        "array_batches",
        "keras.src.backend.tensorflow.trainer",
        "batches.slice_arrays_directly",
        {
            "keras.src.backend.tensorflow.trainer": " ".join(["TFEpochIterator", *_LOOPS]),
            "keras.src.trainers.epoch_iterator": "EpochIterator",
            "keras.src.trainers.data_adapters.array_data_adapter": (
                "ArrayDataAdapter.__init__ ArrayDataAdapter.get_tf_dataset "
                "ArrayDataAdapter._tf_shuffle"
            ),
        },
    ),
    SpeedPatch(
        "unread_logs",
        "keras.src.callbacks.callback_list",
        "training.skip_unread_logs",
        {
            "keras.src.callbacks.callback_list": _BATCH_ENDS,
            "keras.src.callbacks.callback": (
                "Callback.on_batch_end Callback.on_train_batch_end Callback.on_test_batch_end "
                "Callback.on_predict_batch_end"
            ),
        },
    ),
    SpeedPatch(
        "metric_reset",
        "keras.src.metrics.reduction_metrics",
        "training.reset_means_directly",
        {
            "keras.src.metrics.reduction_metrics": "Mean.reset_state",
            "keras.src.backend.common.variables": "Variable.assign",
        },
    ),
    SpeedPatch(
        "equalization",
        _EQUALIZATION,
        "images.count_bins_at_once",
        {_EQUALIZATION: "Equalization._custom_histogram_fixed_width"},
    ),
    SpeedPatch(
        "sparse_rmsprop",
        "keras.src.optimizers.rmsprop",
        "sparse_gradients.divide_without_a_branch",
        {
            "keras.src.optimizers.rmsprop": "RMSprop.update_step",
            "keras.src.backend.tensorflow.sparse": (
                "elementwise_unary elementwise_binary_union elementwise_binary_intersection "
                "elementwise_division"
            ),
        },
    ),
    SpeedPatch(
        "legacy_sparse_gradients",
        "tf_keras.src.optimizers.optimizer",
        "sparse_gradients.sum_duplicates_in_place",
        {
            "tf_keras.src.optimizers.optimizer": (
                "_BaseOptimizer._deduplicate_sparse_grad _BaseOptimizer.apply_gradients"
            ),
            **ADDITIVE_OPTIMIZERS,
        },
    ),
)
