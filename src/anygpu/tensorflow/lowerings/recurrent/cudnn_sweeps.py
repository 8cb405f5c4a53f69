"""One layer of a CudnnRNN in one direction, as loops over time. Sequences are time-major."""

from __future__ import annotations

from dataclasses import dataclass

from anygpu.ir.compose import concat, full, item, matmul
from anygpu.ir.loops import loop
from anygpu.ir.symbolic.sizes import Shape, Size
from anygpu.ir.value import Value
from anygpu.tensorflow.lowerings.arrays.rearranging import equal_parts, flipped
from anygpu.tensorflow.lowerings.arrays.sequences import Mask
from anygpu.tensorflow.lowerings.math.products import transposed
from anygpu.tensorflow.lowerings.recurrent.cudnn_cells import Values
from anygpu.tensorflow.lowerings.recurrent.cudnn_params import Network, Weights


def history_shapes(network: Network, steps: Size, batch: Size) -> list[Shape]:
    """What a sweep keeps for its gradient: each iteration's old state, then its activations."""
    others = network.cell.states - 1 + network.cell.kept
    return [(steps, batch, width) for width in (network.outputs, *[network.units] * others)]


@dataclass(frozen=True)
class Sweep:
    network: Network
    weights: Weights
    mask: Mask
    is_reversed: bool  # a short row then waits, with its first state, until its last step comes
    skips_input: bool

    def forward(self, inputs: Value, first: Values) -> tuple[Value, Values, Values]:
        """The outputs, the last state and the history."""
        cell, w, steps = self.network.cell, self.weights, inputs.shape[0]

        def step(iteration: Size, state: Values) -> tuple[Values, Values]:
            time = steps - 1 - iteration if self.is_reversed else iteration
            x, chosen = item(inputs, time), self.mask.at(time)
            if self.skips_input:
                from_x = concat([x] * cell.gates, 1)
            else:
                from_x = matmul(x, transposed(w.kernel))
            from_h = matmul(state[0], transposed(w.recurrent))
            activations = cell.activate(from_x + w.bias, from_h + w.recurrent_bias)
            new = cell.advance(activations, state)
            if self.network.projected:
                new[0] = matmul(new[0], transposed(w.projection))
            return list(map(chosen, new, state)), [chosen(new[0], 0), *state, *activations]

        last, (outputs, *history) = loop(steps, first, step)
        return flipped(outputs, [0]) if self.is_reversed else outputs, last, history

    def backward(
        self, inputs: Value, history: Values, d_outputs: Value, d_last: Values
    ) -> tuple[Value, Values, Weights]:
        """The gradients of the inputs, the first state and the weights."""
        cell, w, steps = self.network.cell, self.weights, inputs.shape[0]

        def step(iteration: Size, carried: Values) -> tuple[Values, Values]:
            time = iteration if self.is_reversed else steps - 1 - iteration
            d_state, sums = carried[: cell.states], Weights(*carried[cell.states :])
            kept = [item(x, steps - 1 - iteration) for x in history]
            state, activations = kept[: cell.states], kept[cell.states :]
            chosen = self.mask.at(time)
            dh, d_projection = d_state[0] + item(d_outputs, time), sums.projection
            if self.network.projected:
                unprojected = chosen(cell.advance(activations, state)[0], 0)
                d_projection += matmul(transposed(chosen(dh, 0)), unprojected)
                dh = matmul(dh, w.projection)
            d = cell.backward(activations, state, [dh, *d_state[1:]])
            from_x = chosen(d.from_x, 0)
            from_h = from_x if d.from_h is d.from_x else chosen(d.from_h, 0)
            if self.skips_input:
                dx, *others = equal_parts(from_x, 1, cell.gates)
                dx, d_kernel = sum(others, dx), sums.kernel
            else:
                x = chosen(item(inputs, time), 0)  # padding may hold anything, even NaN
                dx, d_kernel = matmul(from_x, w.kernel), sums.kernel + matmul(transposed(from_x), x)
            dh = matmul(from_h, w.recurrent)
            d_old = [dh if d.h is None else dh + d.h, *([] if d.c is None else [d.c])]
            return [
                *map(chosen, d_old, d_state),
                d_kernel,
                sums.recurrent + matmul(transposed(from_h), state[0]),
                d_projection,
                sums.bias + from_x.sum(0),
                sums.recurrent_bias + from_h.sum(0),
            ], [dx]

        zeros = [full(x.shape, 0, x.dtype) for x in vars(w).values()]
        totals, (d_inputs,) = loop(steps, [*d_last, *zeros], step)
        in_time = d_inputs if self.is_reversed else flipped(d_inputs, [0])
        return in_time, totals[: cell.states], Weights(*totals[cell.states :])
