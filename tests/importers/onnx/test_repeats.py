"""`Scan` and `Loop`, against ONNX Runtime."""

import pytest
import torch
from torch import nn

import tickwise as tw
from tests.importers.onnx.cases import FRAMES, case
from tests.importers.onnx.files import assert_streams_like_runtime, export, run_on

CELL = "mixed = MatMul(h, w) sum = Add(mixed, frame) later = Tanh(sum) out = Neg(later)"
LENGTH = "shape = Shape(x) n = Gather(shape, one)"


def scan(options):
    body = (
        f"(float[1, 4] h, float[1, 4] frame) => (float[1, 4] later, float[1, 4] out) {{ {CELL} }}"
    )
    node = f"[here] end, y = Scan<num_scan_inputs = 1, {options}, body = step {body}>(start, x)"
    return case(node, FRAMES, start=(1, 4), w=(4, 4))


def loop(count, inside, result="y", before="", after=""):
    """With a counter of its own, as Keras files have."""
    body = f"""(int64 i, bool go, int64 at, float[1, 4] h)
        => (bool again, int64 next, float[1, 4] later, float[1, 4] out)
        {{ next = Add(at, one) {inside} {CELL} }}"""
    node = f"[here] total, end, y = Loop<body = step {body}>({count}, yes, zero, start)"
    text = f"{LENGTH} {before} {node} {after}"
    return case(
        text,
        FRAMES,
        result,
        start=(1, 4),
        w=(4, 4),
        yes=True,
        five=5,
    )


GO_ON, FRAME = "again = Identity(go)", "frame = Gather<axis = 1>(x, i)"
STREAMING = {
    "scan": scan("scan_input_axes = [1], scan_output_axes = [-1]"),
    "loop": loop("n", f"{GO_ON} {FRAME}"),
    "while": loop('""', "again = Less(next, n) frame = Gather<axis = 1>(x, at)"),
    "slices": loop(
        "n",
        f"""{GO_ON} a = Unsqueeze(i, first) b = Add(a, second) piece = Slice(x, a, b, second)
        frame = Squeeze(piece, second)""",
    ),
    "over channels": case(
        """end, y = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
        body = step (float h, float[1, T] row) => (float later, float[1, T] out)
        { later = Add(h, h) out = Mul(row, later) }>(start, x)""",
        start=1.0,
    ),
    "a fixed count": case(
        """y = Loop<body = step (int64 i, bool go, float[1, 4, T] h) => (bool go, float[1, 4, T] z)
        { mixed = Conv<pads = [2, 0]>(h, w) z = Tanh(mixed) }>(three, "", x)""",
        w=(4, 4, 3),
    ),
}


@pytest.mark.parametrize("name", STREAMING)
def test_it_streams(name, tmp_path):
    assert_streams_like_runtime(STREAMING[name], tmp_path)


@pytest.mark.parametrize(
    ("model", "kind", "message"),
    [
        (scan("scan_input_axes = [1], scan_input_directions = [1]"), tw.NotStreamable, "reverses"),
        (loop("n", f"{GO_ON} {FRAME}", "end"), tw.NotStreamable, "final state"),
        (
            loop("n", f"{FRAME} s = ReduceSum<keepdims = 0>(h) again = Less(s, s)"),
            tw.CaptureError,
            "foresee",
        ),
        (
            loop("n", f"{GO_ON} a = Sub(i, one) frame = Gather<axis = 1>(x, a)"),
            tw.Unsupported,
            "forwards evenly",
        ),
    ],
)
def test_a_refusal_names_its_cause(model, kind, message, tmp_path):
    with pytest.raises(kind, match=f"node .*{message}.*Fix: "):
        run_on(tw.compile, model, tmp_path)


def test_a_count_below_zero_does_not_shorten_other_frames(tmp_path):
    inside = f"{GO_ON} a = Add(i, five) frame = Gather<axis = 1>(x, a)"
    join = "head = Unsqueeze(start, first) z = Concat<axis = 0>(head, y)"
    model = loop("fewer", inside, "z", "fewer = Sub(n, five)", join)
    program = run_on(tw.compile, model, tmp_path, backend="torch")
    with pytest.raises(tw.BadInput, match="every frame"):
        program(torch.zeros(1, 2, 4))


class Smoother(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 4)

    def forward(self, x):
        h, out = torch.zeros(1, 4), []
        for t in range(x.size(1)):
            h = torch.tanh(self.mix(h) + x[:, t])
            out.append(h)
        return torch.stack(out, 1)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_a_scripted_loop_streams_from_its_export(tmp_path):
    x = torch.randn(1, 12, 4)
    path = export(torch.jit.script(Smoother()), x, tmp_path / "loop.onnx", "legacy", 1)
    assert (report := tw.check(path, x.numpy(), time_dim=1)).ok, report
