from __future__ import annotations

import numpy as np
import tensorflow as tf

from anygpu.ir import checks
from anygpu.ir.compose import literal, parameter
from anygpu.ir.evaluate import evaluate
from anygpu.tensorflow.lowerings.recurrent.cudnn import forward_v3
from op_table.cudnn_reference import Rnn
from op_table.data import floats, positive
from op_table.row import exact_row, row

STEPS, BATCH, INPUTS, UNITS = 3, 4, 7, 5


def opaque(rnn, arguments, lengths):
    """The forward op's outputs. Only anygpu's own can fill the reserve space."""
    given = {parameter("x", x.shape, x.dtype): x for x in arguments}
    modes = {"dropout": 0.0, "is_training": True, **rnn.attributes("num_proj", "time_major")}
    with checks.collecting():
        outputs = forward_v3(None, *given, literal(lengths, np.dtype(np.int32)), **modes)
    results = evaluate([x.node for x in outputs], {x.node: array for x, array in given.items()})
    return [np.array(x) for x in results]


def both_ways(version, rnn, lengths=None):
    arguments, seeds = rnn.arguments(STEPS, BATCH), rnn.seeds(STEPS, BATCH)
    attributes = rnn.attributes(*(["num_proj", "time_major"] if lengths else []))
    inputs = [*arguments, lengths] if lengths else arguments
    outputs = opaque(rnn, arguments, lengths or [STEPS] * BATCH)
    yield row(
        f"CudnnRNN{version}",
        *inputs,
        reference=lambda: rnn.results(arguments, seeds, lengths)[:3],
        **attributes,
    )
    yield row(
        f"CudnnRNNBackprop{version}",
        *(*inputs, *outputs[:3], *seeds, *outputs[3 : 5 if version else 4]),
        reference=lambda: rnn.results(arguments, seeds, lengths)[3:],
        **attributes,
    )


def conversions(version, rnn):
    sizes, params = (rnn.layers, rnn.units, rnn.inputs), floats(sum(rnn.sizes()))
    pieces = np.split(params, np.cumsum(rnn.sizes())[:-1])
    shapes, count = [x for part in rnn.shapes() for x in part], len(rnn.shapes()[0])
    pieces = tuple(x.reshape(shape) for x, shape in zip(pieces, shapes, strict=True))
    modes = rnn.attributes(*(["num_proj"] if version else []))
    counts = {"num_params_weights": count, "num_params_biases": len(pieces) - count}
    yield exact_row(
        "CudnnRNNParamsSize",
        *sizes,
        reference=lambda: [np.array([params.size], np.int64 if version else np.int32)],
        T=tf.float32,
        S=tf.int64 if version else tf.int32,
        **modes,
    )
    yield exact_row(
        f"CudnnRNNParamsToCanonical{version}",
        *(*sizes, params),
        reference=lambda: list(pieces),
        **modes,
        **(counts if version else {"num_params": count}),
    )
    yield exact_row(
        f"CudnnRNNCanonicalToParams{version}",
        *(*sizes, pieces[:count], pieces[count:]),
        reference=lambda: [params],
        **modes,
    )


def small(*shape, dtype=np.float32):
    return floats(*shape, dtype=dtype, low=-0.5, high=0.5)


def lstm_inputs(*steps, dtype=np.float32, rows=INPUTS + UNITS):
    """x, cs_prev, h_prev, w, the three peepholes and b."""
    shapes = [(*steps, BATCH, INPUTS), *[(BATCH, UNITS)] * 2, (rows, 4 * UNITS)]
    return [small(*shape, dtype=dtype) for shape in (*shapes, *[(UNITS,)] * 3, (4 * UNITS,))]


def gru_inputs(rows=INPUTS + UNITS):
    shapes = [(BATCH, INPUTS), (BATCH, UNITS), (rows, 2 * UNITS), (rows, UNITS)]
    return [small(*shape) for shape in (*shapes, (2 * UNITS,), (UNITS,))]


def activations(count, *steps):
    return [positive(*steps, BATCH, UNITS) for _ in range(count)]


BOTH = "bidirectional"
LENGTHS = [3, 0, 1, 2]

ROWS = [
    *both_ways("", Rnn("rnn_tanh", 2, BOTH)),
    *both_ways("", Rnn("gru", input_mode="auto_select")),
    *both_ways("V2", Rnn("rnn_relu", 3)),
    *both_ways("V2", Rnn("lstm", input_mode="auto_select", inputs=UNITS)),
    *both_ways("V3", Rnn("lstm", time_major=False), LENGTHS),
    *both_ways("V3", Rnn("gru", 2, BOTH, "skip_input", inputs=UNITS, time_major=False), LENGTHS),
    *both_ways("V3", Rnn("lstm", 2, BOTH, num_proj=3), LENGTHS),
    *conversions("", Rnn("gru", 2, BOTH)),
    *conversions("", Rnn("rnn_tanh", 2, input_mode="skip_input", inputs=UNITS)),
    *conversions("V2", Rnn("lstm", 2, num_proj=3)),
    row("LSTMBlockCell", *lstm_inputs()),
    row("LSTMBlockCell", *lstm_inputs(), use_peephole=True, cell_clip=0.2, forget_bias=0.5),
    row("LSTMBlockCell", *lstm_inputs(dtype=np.float16), cell_clip=-1.0),
    row("BlockLSTM", np.int64(STEPS), *lstm_inputs(STEPS), use_peephole=True, cell_clip=0.2),
    row("BlockLSTMV2", np.int64(STEPS), *lstm_inputs(STEPS)),
    *(
        row("LSTMBlockCellGrad", *lstm_inputs(), *activations(8), use_peephole=peephole)
        for peephole in (False, True)
    ),
    *(
        row(op, np.int64(limit), *lstm_inputs(STEPS), *activations(9, STEPS), use_peephole=peephole)
        for op, limit, peephole in [
            ("BlockLSTMGrad", STEPS, False),
            ("BlockLSTMGrad", STEPS - 1, True),
            ("BlockLSTMGradV2", STEPS, True),
        ]
    ),
    row("GRUBlockCell", *gru_inputs()),
    row("GRUBlockCellGrad", *gru_inputs(), *activations(4)),
]

BAD_ROWS = [
    row("LSTMBlockCell", *lstm_inputs(rows=INPUTS)),
    row("BlockLSTM", np.int64(STEPS), *lstm_inputs(STEPS, rows=INPUTS)),
    row("BlockLSTMV2", np.int64(1), *lstm_inputs()),
    row("GRUBlockCell", *gru_inputs(rows=INPUTS)),
    row("GRUBlockCellGrad", *gru_inputs(), *activations(3), small(BATCH, 1)),
]
