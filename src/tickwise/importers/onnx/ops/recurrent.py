"""RNN, GRU and LSTM layers."""

from typing import Any

import numpy as np

from tickwise.errors import unsupported
from tickwise.importers.onnx.call import Call, check, check_shape, lowers, same_size, shown
from tickwise.ir import Size, length
from tickwise.ops.array import Array
from tickwise.ops.composites import scans
from tickwise.ops.composites.indexing.gather import flip
from tickwise.ops.composites.sliding.windows import filled

# Where each of PyTorch's gates is among those of ONNX, and the activations that go with them.
_GATES = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 3, 1]}
_ACTIVATIONS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}


def _kind(call: Call, directions: int) -> str:
    call.ignore("activation_alpha", "activation_beta")  # these activations take neither
    usual = _ACTIVATIONS[call.op]
    given = [name.lower() for name in call["activations"] or usual * 2][: len(usual) * directions]
    is_rectified = call.op == "RNN" and given == ["relu"] * directions
    peepholes = call.constant("P", "a weight")
    unusual = {
        "`activations`": given != usual * directions and not is_rectified,
        "`clip`": call["clip"] is not None,
        "`input_forget`": call["input_forget"],
        "peepholes": peepholes is not None and peepholes.any(),
    }
    for option, is_set in unusual.items():
        if is_set:
            raise unsupported(f"has its own {option}", "use the standard cell")
    if call.op == "GRU":
        return "gru" if call["linear_before_reset"] else "gru_reset_first"
    return "lstm" if call.op == "LSTM" else "rnn_relu" if is_rectified else "rnn_tanh"


def _parameters(call: Call, directions: int, features: int) -> tuple[list[np.ndarray], int]:
    """In the order of a PyTorch layer, and the width of the state."""
    given, own = call.constant("W", "a weight"), call.constant("R", "a weight")
    order, width = _GATES[call.op], own.shape[-1] if own.ndim else 0
    rows = len(order) * width
    check(width and call["hidden_size"] in (None, width), "has a wrong `hidden_size`")
    check_shape("weights", given, [directions, rows, features])
    check_shape("recurrent weights", own, [directions, rows, width])
    biases = call.constant("B", "a bias")
    biases = np.zeros((directions, 2 * rows), own.dtype) if biases is None else biases
    check_shape("biases", biases, [directions, 2 * rows])
    gates = np.arange(rows).reshape(-1, width)[order].ravel()
    each = zip(given, own, biases[:, :rows], biases[:, rows:], strict=True)
    return [parameter[gates] for direction in each for parameter in direction], width


def _initial(call: Call, key: str, shape: list[Size], x: Array) -> Array:
    if call[key] is None:
        return filled(shape, 0, x.dtype)
    state = call.array(key, 3)
    state = state.move(0, 1) if call["layout"] else state
    check(state.rank == 3, f"needs `{key}` of shape {shown(shape)}")
    for found, wanted in zip(state.shape, shape, strict=True):
        same_size(found, wanted, f"its input and `{key}`")
    return state


@lowers(*_GATES)
def recurrent(call: Call) -> list[Any]:
    x, direction = call.array(0, 3), call.choice("direction", "forward", "reverse", "bidirectional")
    check(x.rank == 3, f"needs 3 axes, got shape {shown(x.shape)}")
    x, directions = x.move(0, 1) if call["layout"] else x, 1 + (direction == "bidirectional")
    if not all(length.same(n, x.shape[0]) for n in call.sizes("sequence_lens") or ()):
        raise unsupported("ends its sequences early (`sequence_lens`)", "leave that input out")
    parameters, width = _parameters(call, directions, x.static_size(2, "takes its features"))
    keys = ["initial_h", "initial_c"][: 1 + (call.op == "LSTM")]
    initial = [_initial(call, key, [directions, x.shape[1], width], x) for key in keys]
    backwards = [0] * (direction == "reverse")
    options = (True, 1, 0, False, directions == 2, False)
    y, *finals = scans.recurrent(
        _kind(call, directions), flip(x, backwards), initial, parameters, *options
    )
    assert isinstance(y, Array)
    y = flip(y, backwards).split(2, directions, width)
    if call["layout"]:
        return [y.move(0, 1), *(h.move(0, 1) if isinstance(h, Array) else h for h in finals)]
    return [y.move(2, 1), *finals]
