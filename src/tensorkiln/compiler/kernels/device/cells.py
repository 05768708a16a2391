"""The arithmetic of one turn of a recurrent layer.

CELL is (kind, clip, then the name, alpha and beta of each of three activations). A clip of 0 is none.
"""

import triton
import triton.language as tl

from tensorkiln.compiler.kernels.device import maths


@triton.jit
def _activate(x, CELL: tl.constexpr, NUMBER: tl.constexpr):
    clip: tl.constexpr = CELL[1]
    name: tl.constexpr = CELL[2 + 3 * NUMBER]
    alpha: tl.constexpr = CELL[3 + 3 * NUMBER]
    beta: tl.constexpr = CELL[4 + 3 * NUMBER]
    if clip > 0 and NUMBER < 2:  # the third is applied to an LSTM's cell state, which is not clipped
        x = _clamp(x, -clip, clip)
    if name == "sigmoid":
        y = maths.sigmoid(x)
    elif name == "tanh":
        y = maths.tanh(x)
    elif name == "relu":
        y = tl.where(x < 0, 0.0, x)
    elif name == "affine":
        y = alpha * x + beta
    elif name == "leakyrelu":
        y = tl.where(x < 0, alpha * x, x)
    elif name == "thresholdedrelu":
        y = tl.where(x > alpha, x, 0.0)
    elif name == "scaledtanh":
        y = alpha * maths.tanh(beta * x)
    elif name == "hardsigmoid":
        y = _clamp(alpha * x + beta, 0.0, 1.0)
    elif name == "elu":
        y = tl.where(x < 0, alpha * maths.expm1(x), x)
    elif name == "softsign":
        y = x / (1 + tl.abs(x))
    else:
        tl.static_assert(name == "softplus")
        y = tl.where(x < 0, 0.0, x) + maths.log1p(maths.exp(-tl.abs(x)))
    return y


@triton.jit
def _clamp(x, low, high):
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def advance(sums, h, c, peepholes, phase, CELL: tl.constexpr):
    """The next h and c [rows, units], and the vector that the next turn multiplies by the recurrent weights.

    `sums` has the gates' inputs, with those of one unit side by side: one for an RNN, and otherwise four.
    """
    kind: tl.constexpr = CELL[0]
    if kind == "rnn":
        h = _activate(sums, CELL, 0)
        vector = h
    else:
        even, odd = tl.split(tl.reshape(sums, [h.shape[0], h.shape[1], 2, 2]))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        if kind == "gru":  # update, reset, and the candidate's parts from the input and from h
            update = _activate(first, CELL, 0)
            candidate = _activate(third + _activate(second, CELL, 0) * fourth, CELL, 1)
            h = (1 - update) * candidate + update * h
            vector = h
        elif kind == "gru_reset_first":  # two turns a step, between which c holds the update gate
            h = tl.where(phase == 0, h, (1 - c) * _activate(third + fourth, CELL, 1) + c * h)
            vector = tl.where(phase == 0, _activate(second, CELL, 0) * h, h)
            c = _activate(first, CELL, 0)
        else:  # input, output, forget, candidate
            if peepholes is not None:
                first += peepholes[0] * c
                third += peepholes[2] * c
            admit = _activate(first, CELL, 0)
            retain = 1 - admit if kind == "lstm_coupled" else _activate(third, CELL, 0)
            c = retain * c + admit * _activate(fourth, CELL, 1)
            if peepholes is not None:
                second += peepholes[1] * c
            h = _activate(second, CELL, 0) * _activate(c, CELL, 2)
            vector = h
    return h, c, vector
