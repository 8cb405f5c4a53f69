"""TensorFlow's fused LSTM and GRU cells, and the LSTM over a sequence, with their gradients.

One matrix holds the weights for the input and, below them, those for the state.
"""

from __future__ import annotations

from dataclasses import dataclass

from anygpu.ir.compose import concat, full, item, matmul, maximum, minimum, narrow
from anygpu.ir.loops import loop
from anygpu.ir.symbolic.sizes import Size
from anygpu.ir.value import Value
from anygpu.tensorflow.lowerings.arguments import of_rank, require_one_shape, require_shape
from anygpu.tensorflow.lowerings.arrays.rearranging import equal_parts, flipped
from anygpu.tensorflow.lowerings.arrays.sequences import Mask
from anygpu.tensorflow.lowerings.math.products import transposed
from anygpu.tensorflow.lowerings.networks.activations import sigmoid, tanh
from anygpu.tensorflow.lowerings.registry import Shaped, lowers, require


def _widened(*values: Value) -> list[Value]:
    return [x.widened() for x in values]


@dataclass(frozen=True)
class _Dense:
    """Gates from an input and a state. Its two products are apart, so one can leave a loop."""

    for_x: Value
    for_h: Value
    bias: Value

    @staticmethod
    def of(x: Value, h: Value, w: Value, b: Value, gates: int) -> _Dense:
        (batch, units), inputs = of_rank(h, 2).shape, x.shape[-1]
        require(x.shape[-2] == batch, f"{x} and {h} must have one batch size")
        require_shape("the matrix", w, (inputs + units, gates * units))
        require_shape("the bias", b, (gates * units,))
        w, b = _widened(w, b)
        return _Dense(narrow(w, 0, 0, inputs), narrow(w, 0, inputs, units), b)

    def __call__(self, x: Value, h: Value) -> Value:
        return matmul(x, self.for_x) + matmul(h, self.for_h) + self.bias

    def backward(self, d: Value) -> tuple[Value, Value]:
        return matmul(d, transposed(self.for_x)), matmul(d, transposed(self.for_h))


@dataclass(frozen=True)
class _Lstm:
    dense: _Dense
    peepholes: list[Value]  # for i, f and o, or none
    order: str  # of the gates in the matrix

    @staticmethod
    def of(x: Value, cs: Value, h: Value, weights: list[Value], peeps: bool, order: str) -> _Lstm:
        w, *peepholes, b = weights
        require_one_shape(of_rank(cs, 2), h)
        for peephole in peepholes:
            require_shape("a peephole", peephole, h.shape[1:] if peeps else (peephole.size,))
        return _Lstm(_Dense.of(x, h, w, b, 4), _widened(*peepholes) if peeps else [], order)

    def _peeping(self, gate: Value, number: int, cs: Value) -> Value:
        return gate + cs * self.peepholes[number] if self.peepholes else gate

    def forward(self, x: Value, cs: Value, h: Value, bias: float, clip: float) -> list[Value]:
        """i, cs, f, o, ci, co and h."""
        gates = dict(zip(self.order, equal_parts(self.dense(x, h), 1, 4), strict=True))
        i, ci = sigmoid(self._peeping(gates["i"], 0, cs)), tanh(gates["c"])
        f = sigmoid(self._peeping(gates["f"] + bias if bias else gates["f"], 1, cs))
        cs = ci * i + cs * f
        if clip > 0:
            cs = minimum(maximum(cs, -clip), clip)
        o, co = sigmoid(self._peeping(gates["o"], 2, cs)), tanh(cs)
        return [i, cs, f, o, ci, co, co * o]

    def backward(
        self, old: Value, kept: list[Value], dcs: Value, dh: Value
    ) -> tuple[Value, Value, list[Value]]:
        """The gradients of the old cs, of the gates, and of any peepholes row by row.

        Like TensorFlow's, they ignore the clipping.
        """
        i, cs, f, o, ci, co = kept
        do = o * (1 - o) * dh * co
        dcs = self._peeping((1 - co * co) * dh * o + dcs, 2, do)
        di, df = i * (1 - i) * dcs * ci, f * (1 - f) * dcs * old
        gates = {"i": di, "c": (1 - ci * ci) * dcs * i, "f": df, "o": do}
        d_old = self._peeping(self._peeping(dcs * f, 0, di), 1, df)
        d_peepholes = [di * old, df * old, do * cs] if self.peepholes else []
        return d_old, concat([gates[name] for name in self.order], 1), d_peepholes


def _zeros(*values: Value) -> list[Value]:
    return [full(x.shape, 0, x.dtype) for x in values]


@lowers("LSTMBlockCell")
def lstm_cell(
    x: Value,
    cs: Value,
    h: Value,
    w: Value,
    wci: Value,
    wcf: Value,
    wco: Value,
    b: Value,
    *,
    forget_bias: float,
    cell_clip: float,
    use_peephole: bool,
) -> list[Value]:
    cell = _Lstm.of(of_rank(x, 2), cs, h, [w, wci, wcf, wco, b], use_peephole, "icfo")
    return cell.forward(x.widened(), cs.widened(), h.widened(), forget_bias, cell_clip)


@lowers("LSTMBlockCellGrad")
def lstm_cell_grad(
    x: Shaped,
    old: Value,
    h: Shaped,
    w: Value,
    wci: Value,
    wcf: Value,
    wco: Value,
    b: Value,
    i: Value,
    cs: Value,
    f: Value,
    o: Value,
    ci: Value,
    co: Value,
    dcs: Value,
    dh: Value,
    *,
    use_peephole: bool,
) -> list[Value]:
    cell = _Lstm.of(of_rank(x, 2), old, h, [w, wci, wcf, wco, b], use_peephole, "icfo")
    require_one_shape(old, i, cs, f, o, ci, co, dcs, dh)
    old, *kept, dcs, dh = _widened(old, i, cs, f, o, ci, co, dcs, dh)
    d_old, d_gates, d_peepholes = cell.backward(old, kept, dcs, dh)
    return [d_old, d_gates, *([d.sum(0) for d in d_peepholes] or _zeros(wci, wcf, wco))]


def _mask(limit: Value, x: Value) -> Mask:
    return Mask.of(of_rank(limit, 0), x.shape[0], x.shape[1], "seq_len_max")


def _lower_sequence(suffix: str, order: str) -> None:
    @lowers(f"BlockLSTM{suffix}")
    def forward(
        limit: Value,
        x: Value,
        cs: Value,
        h: Value,
        w: Value,
        wci: Value,
        wcf: Value,
        wco: Value,
        b: Value,
        *,
        cell_clip: float,
        use_peephole: bool,
        forget_bias: float = 0.0,
    ) -> list[Value]:
        cell = _Lstm.of(of_rank(x, 3), cs, h, [w, wci, wcf, wco, b], use_peephole, order)
        steps, mask = x.shape[0], _mask(limit, x)
        if steps == 0:
            return [full([0, *h.shape], 0, h.dtype)] * 7

        def step(time: Size, state: list[Value]) -> tuple[list[Value], list[Value]]:
            (cs, h), chosen = state, mask.at(time)
            new = cell.forward(item(x, time).widened(), cs, h, forget_bias, cell_clip)
            return [chosen(new[1], cs), chosen(new[6], h)], [chosen(y, 0) for y in new]

        return loop(steps, _widened(cs, h), step)[1]

    @lowers(f"BlockLSTMGrad{suffix}")
    def backward(
        limit: Value,
        x: Value,
        first_cs: Value,
        first_h: Value,
        w: Value,
        wci: Value,
        wcf: Value,
        wco: Value,
        b: Value,
        i: Value,
        cs: Value,
        f: Value,
        o: Value,
        ci: Value,
        co: Value,
        h: Value,
        d_cs: Value,
        d_h: Value,
        *,
        use_peephole: bool,
    ) -> list[Value]:
        weights = [w, wci, wcf, wco, b]
        cell = _Lstm.of(of_rank(x, 3), first_cs, first_h, weights, use_peephole, order)
        steps, mask = x.shape[0], _mask(limit, x)
        require_shape("h", h, (steps, *first_h.shape))
        require_one_shape(h, i, cs, f, o, ci, co, d_cs, d_h)
        if steps == 0:
            return _zeros(x, first_cs, first_h, *weights)
        earlier = [
            concat([first.reshape([1, *first.shape]), later], 0)
            for first, later in ((first_cs, cs), (first_h, h))
        ]
        sequences = _widened(x, *earlier, d_cs, d_h, i, cs, f, o, ci, co)

        def step(iteration: Size, state: list[Value]) -> tuple[list[Value], list[Value]]:
            time, (dcs, dh, *sums) = steps - 1 - iteration, state
            x, old_cs, old_h, more_dcs, more_dh, *kept = (item(y, time) for y in sequences)
            chosen = mask.at(time)
            d_old, gates, peepholes = cell.backward(old_cs, kept, dcs + more_dcs, dh + more_dh)
            gates = chosen(gates, 0)
            dx, d_old_h = cell.dense.backward(gates)
            terms = [matmul(transposed(chosen(y, 0)), gates) for y in (x, old_h)]
            terms += [gates.sum(0), *(chosen(d, 0).sum(0) for d in peepholes)]
            sums = [total + term for total, term in zip(sums, terms, strict=True)]
            return [chosen(d_old, dcs), chosen(d_old_h, dh), *sums], [dx]

        dense = cell.dense
        zeros = _zeros(*_widened(first_cs, first_h), dense.for_x, dense.for_h, dense.bias)
        totals, (dx,) = loop(steps, zeros + _zeros(*cell.peepholes), step)
        dcs, dh, for_x, for_h, bias, *peepholes = totals
        peepholes = peepholes or _zeros(wci, wcf, wco)
        return [flipped(dx, [0]), dcs, dh, concat([for_x, for_h], 0), *peepholes, bias]


_lower_sequence("", "icfo")
_lower_sequence("V2", "ifco")


@lowers("GRUBlockCell")
def gru_cell(x: Value, h: Value, w_ru: Value, w_c: Value, b_ru: Value, b_c: Value) -> list[Value]:
    gates, candidate = _Dense.of(of_rank(x, 2), h, w_ru, b_ru, 2), _Dense.of(x, h, w_c, b_c, 1)
    r, u = map(sigmoid, equal_parts(gates(x, h), 1, 2))
    c = tanh(candidate(x, h * r))
    return [r, u, c, u * (h - c) + c]


@lowers("GRUBlockCellGrad")
def gru_cell_grad(
    x: Shaped,
    h: Value,
    w_ru: Value,
    w_c: Value,
    b_ru: Shaped,
    b_c: Shaped,
    r: Value,
    u: Value,
    c: Value,
    dh: Value,
) -> list[Value]:
    gates, candidate = _Dense.of(of_rank(x, 2), h, w_ru, b_ru, 2), _Dense.of(x, h, w_c, b_c, 1)
    require_one_shape(h, r, u, c, dh)
    dc = dh * (1 - u) * (1 - c * c)
    dx_by_c, d_reset = candidate.backward(dc)
    d_gates = concat([d_reset * h * r * (1 - r), dh * (h - c) * u * (1 - u)], 1)
    dx_by_gates, dh_by_gates = gates.backward(d_gates)
    return [dx_by_gates + dx_by_c, dh_by_gates + d_reset * r + dh * u, dc, d_gates]
