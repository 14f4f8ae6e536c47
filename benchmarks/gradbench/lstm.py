"""The cross entropy of an LSTM that predicts each character of a text from those before it.

Its weight matrices are diagonal, so each bit of a character passes through the layers on its own.
"""

import numpy as np

import kerngrad as kg

Floats = kg.Array[float]


@kg.kernel
def predict(main: Floats, extra: Floats, text: Floats, state: Floats, logits: Floats):
    """The axes are main[layer, weight or bias, gate, bit] and state[layer, hidden or cell, bit]."""
    i = kg.tid()
    for t in range(len(logits)):
        x = text[t, i] * extra[0, i]
        for layer in range(len(main)):
            weight, bias = main[layer, 0], main[layer, 1]
            hidden, cell = state[layer, 0, i], state[layer, 1, i]
            forget = kg.sigmoid(x * weight[0, i] + bias[0, i])
            admit = kg.sigmoid(hidden * weight[1, i] + bias[1, i])
            emit = kg.sigmoid(x * weight[2, i] + bias[2, i])
            change = kg.tanh(hidden * weight[3, i] + bias[3, i])
            cell = cell * forget + admit * change
            x = emit * kg.tanh(cell)
            state[layer, 0, i], state[layer, 1, i] = x, cell
        logits[t, i] = x * extra[1, i] + extra[2, i]


@kg.kernel
def cross_entropy(logits: Floats, text: Floats, loss: Floats):
    t = kg.tid()
    total = 2.0  # the eval's softmax has this in its denominator
    for logit in logits[t]:
        total += kg.exp(logit)
    log_total = kg.log(total)
    for i, logit in enumerate(logits[t]):
        loss[()] += text[t + 1, i] * (log_total - logit) / (len(logits) * logits.shape[1])


def prepare(given):
    names = ("main_params", "extra_params", "state", "sequence")
    main, extra, state, text = (kg.array(given[name], kg.f64) for name in names)
    length, bits = text.shape

    def run():
        logits, loss = kg.empty((length - 1, bits), kg.f64), kg.zeros((), kg.f64)
        predict[bits](main.reshape(-1, 2, 4, bits), extra, text, state.reshape(-1, 2, bits).copy(), logits)
        cross_entropy[length - 1](logits, text, loss)
        return loss

    return [main, extra], run


def objective(given):
    return prepare(given)[1]


def jacobian(given):
    parameters, entropy = prepare(given)
    kg.enable_grad(parameters)

    def run():
        with kg.Tape() as tape:
            loss = entropy()
        return tape.gradient(loss, parameters)

    return run


def concatenate(gradients):
    return np.concatenate([gradient.numpy().ravel() for gradient in gradients]).tolist()
