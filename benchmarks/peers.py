"""What a user would run instead: functions from one step's input to its output.

`python peers.py [WORKLOAD ...]` checks each peer against the offline model and prints its time
per step. Needs torch, onnx, onnxruntime, tract and openvino (install that with --no-deps, which
leaves out its telemetry).
"""

import copy
import io
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from workloads import WORKLOADS, Upsample, WindowAttention, Workload

Step = Callable[[np.ndarray], np.ndarray]


class HandStreamed(nn.Module):
    """The rewrite an expert makes by hand: `(x, *caches) -> (y, *caches)`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = copy.deepcopy(model)
        self.old: list[Tensor] = []
        self.new: list[Tensor] = []
        for layer in self.model.modules():
            if isinstance(layer, nn.ConstantPad1d):
                layer.forward = lambda x, n=layer.padding[0]: self.history(x, n)
            elif isinstance(layer, nn.ConstantPad3d):
                layer.forward = lambda x, n=layer.padding[4]: self.history(x, n)
            elif isinstance(layer, Upsample):
                layer.forward = lambda x, up=layer: up.conv(self.history(x, 1))[
                    ..., up.factor : -up.factor
                ]
            elif isinstance(layer, nn.GRU):
                layer.forward = lambda x, rnn=layer: self.recur(rnn, x)
            elif isinstance(layer, WindowAttention):
                layer.forward = lambda x, block=layer: self.attend(block, x)

    def cache(self, *shape: int) -> Tensor:
        return self.old[len(self.new)] if self.old else torch.zeros(shape)

    def history(self, x: Tensor, frames: int) -> Tensor:
        x = torch.cat([self.cache(*x.shape[:2], frames, *x.shape[3:]), x], dim=2)
        self.new.append(x[:, :, -frames:])
        return x

    def recur(self, rnn: nn.GRU, x: Tensor) -> tuple[Tensor, Tensor]:
        y, h = nn.GRU.forward(rnn, x, self.cache(rnn.num_layers, x.shape[0], rnn.hidden_size))
        self.new.append(h)
        return y, h

    def attend(self, block: WindowAttention, x: Tensor) -> Tensor:
        q, k, v = block.project(x)
        frames = int(x.shape[1])
        k, v, seen = (self.history(t, block.window - 1) for t in (k, v, torch.ones(1, 1, frames)))
        if frames > 1:
            seen = seen * torch.ones(frames, int(seen.shape[2])).triu().tril(block.window - 1)
        y = F.scaled_dot_product_attention(q, k, v, attn_mask=(seen - 1) * 1e9)
        return x + block.out(y.transpose(1, 2).flatten(2))

    def forward(self, x: Tensor, *caches: Tensor) -> tuple[Tensor, ...]:
        self.old, self.new = list(caches), []
        return self.model(x), *self.new


def hand_streamed(work: Workload) -> tuple[HandStreamed, list[Tensor]]:
    model = HandStreamed(work.model()).eval()
    return model, [torch.zeros(cache.shape) for cache in model(work.signal(work.chunk))[1:]]


def to_onnx(model: nn.Module, args: tuple[Tensor, ...], **options: object) -> bytes:
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, args, file, dynamo=False, opset_version=20, **options)
    return file.getvalue()


def sliding_window(work: Workload) -> Step:
    """Eager PyTorch, run again on the most recent frames. Approximate for recurrent models."""
    model, dim = work.model(), work.time_dim
    recent = work.signal(0)
    fresh = model(work.signal(work.chunk)).shape[dim]

    def step(x: np.ndarray) -> np.ndarray:
        nonlocal recent
        recent = torch.cat([recent, torch.from_numpy(x)], dim)
        if recent.shape[dim] > work.window:
            recent = recent.narrow(dim, -work.window, work.window)
        return model(recent).narrow(dim, -fresh, fresh).numpy()

    return step


def torch_eager(work: Workload) -> Step:
    model, caches = hand_streamed(work)

    def step(x: np.ndarray) -> np.ndarray:
        y, *caches[:] = model(torch.from_numpy(x), *caches)
        return y.numpy()

    return step


def quantized(graph: bytes) -> bytes:
    """ONNX Runtime's 8-bit matrix products. It runs convolutions faster in float32."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        quantize_dynamic(
            onnx.load_from_string(graph),
            path,
            op_types_to_quantize=["MatMul"],
            per_channel=True,
            reduce_range=True,
        )
        return path.read_bytes()


def onnxruntime(work: Workload, threads: int = 1, int8: bool = False) -> Step:
    """The hand-streamed graph, with caches bound once and swapped between steps."""
    import onnxruntime as ort

    model, caches = hand_streamed(work)
    x = work.signal(work.chunk)
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    graph = to_onnx(model, (x, *caches))
    session = ort.InferenceSession(quantized(graph) if int8 else graph, options)
    source, result = x.numpy().copy(), model(x)[0].numpy().copy()
    banks = [[cache.numpy().copy() for cache in caches] for _ in range(2)]
    bindings = [session.io_binding() for _ in banks]
    for binding, old, new in zip(bindings, banks, banks[::-1], strict=True):
        for port, array in zip(session.get_inputs(), [source, *old], strict=True):
            binding.bind_input(port.name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
        for port, array in zip(session.get_outputs(), [result, *new], strict=True):
            binding.bind_output(port.name, "cpu", 0, np.float32, array.shape, array.ctypes.data)

    def step(x: np.ndarray) -> np.ndarray:
        source[...] = x
        session.run_with_iobinding(bindings[0])
        bindings.reverse()
        banks.reverse()
        return result.copy()

    return step


def openvino(work: Workload, threads: int = 1) -> Step:
    """The hand-streamed graph, with its caches kept inside the runtime."""
    import openvino as ov
    from openvino.passes import MakeStateful, Manager

    model, caches = hand_streamed(work)
    core, passes = ov.Core(), Manager()
    graph = core.read_model(to_onnx(model, (work.signal(work.chunk), *caches)))
    passes.register_pass(
        MakeStateful(list(zip(graph.get_parameters()[1:], graph.get_results()[1:], strict=True)))
    )
    passes.run_passes(graph)
    options = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = core.compile_model(graph, "CPU", options).create_infer_request()
    source = request.get_input_tensor(0).data

    def step(x: np.ndarray) -> np.ndarray:
        source[...] = x
        return request.infer(share_outputs=True)[0].copy()

    return step


def tract_pulse(work: Workload) -> Step:
    """The offline graph, turned into a stream by tract."""
    import tract

    shape = ["S" if dim == work.time_dim else str(size) for dim, size in enumerate(work.step_shape)]
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {work.time_dim: "S"}}}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        path.write_bytes(to_onnx(work.model(), (work.signal(4 * work.chunk),), **axes))
        graph = tract.onnx().load(str(path))
    graph.set_input_fact(0, ",".join([*shape, "f32"]))
    graph.set_output_fact(0, None)
    model = graph.into_model()
    model.transform(tract.Pulse(str(work.chunk), symbol="S"))
    state = model.into_runnable().spawn_state()
    return lambda x: state.run([x])[0].to_numpy()


PEERS = {
    "onnxruntime": onnxruntime,
    "openvino": openvino,
    "tract": tract_pulse,
    "torch": torch_eager,
    "window": sliding_window,
}


def error(step: Step, work: Workload, steps: int = 24) -> float:
    """Largest difference from offline, relative to the largest output. Needs a fresh `step`."""
    x = work.signal(steps * work.chunk)
    parts = [
        step(np.ascontiguousarray(part.numpy())) for part in x.split(work.chunk, work.time_dim)
    ]
    expected = work.model()(x).numpy()
    return float(
        np.abs(np.concatenate(parts, work.time_dim) - expected).max() / np.abs(expected).max()
    )


def race(
    steps: Mapping[str, Step], work: Workload, rounds: int = 15, seconds: float = 0.03
) -> dict[str, float]:
    """Each entrant's best seconds per step, in interleaved rounds so that noise hits all alike."""
    x = work.signal(work.chunk).numpy()
    best = dict.fromkeys(steps, float("inf"))
    for _ in range(rounds):
        for name, step in steps.items():
            calls, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < seconds:
                step(x)
                calls += 1
            best[name] = min(best[name], elapsed / calls)
    return best


def working_peers(work: Workload, names: tuple[str, ...] = tuple(PEERS)) -> dict[str, Step]:
    """The peers that run this workload. One whose values differ is reported, and still races."""
    steps = {}
    for name in names:
        try:
            step = PEERS[name](work)
            found = error(step, work)
        except Exception as cause:  # each peer fails in its own way
            print(f"{name} left out: {str(cause).splitlines()[0][:120]}", file=sys.stderr)
            continue
        if found > 1e-3:
            print(f"{name} differs from the offline model by {found:.1e}", file=sys.stderr)
        steps[name] = step
    return steps


if __name__ == "__main__":
    torch.set_num_threads(1)
    for title in sys.argv[1:] or WORKLOADS:
        workload = WORKLOADS[title]
        entrants = working_peers(workload)
        if "window" in entrants and workload.step_shape[0] == 1:
            entrants["window"](workload.signal(workload.window).numpy())
        times = race(entrants, workload)
        print(
            f"{title:12}",
            *(f"{name} {1e6 * best:9.1f} us " for name, best in times.items()),
            flush=True,
        )
