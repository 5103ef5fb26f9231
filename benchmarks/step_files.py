"""Published ONNX files that take one block, beside ONNX Runtime called for each, on one thread.

`python benchmarks/step_files.py FILE ...` knows each file by its name. docs/models.md says where
they come from.
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
from published import best_seconds

import tickwise as tw
from tickwise.runtime.explain import table

CALLS = 50
GTCRN_CACHES = {f"{name}_cache": f"{name}_cache_out" for name in ("conv", "tra", "inter")}
# The shape of a block, its time axis, the hop, and the state.
FILES = {
    "silero_vad.onnx": ((1, 576), 1, 512, {"state": "stateN"}),
    "gtcrn_simple.onnx": ((1, 257, 1, 2), 2, 1, GTCRN_CACHES),
    "model_1.onnx": ((1, 1, 257), 1, 1, {"input_3": "tf_op_layer_stack_2"}),
    "model_2.onnx": ((1, 1, 512), 1, 1, {"input_5": "tf_op_layer_stack_5"}),
    "embedding_model.onnx": ((1, 76, 32, 1), 1, 8, {}),
    "alexa_v0.1.onnx": ((1, 16, 96), 1, 1, {}),
}


def measure(path: Path) -> list[str]:
    shape, axis, hop, state = FILES[path.name]
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = settings.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, settings)
    signal, *others = session.get_inputs()
    block = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    fixed = {x.name: np.array(16000) for x in others if x.name not in state}
    feed = {signal.name: block}
    for x in others:
        sizes = [size if isinstance(size, int) else 1 for size in x.shape]
        feed[x.name] = fixed.get(x.name, np.zeros(sizes, np.float32))
    options = {"time_dim": axis, "hop": hop, "state": state, "chunk": hop}
    report = tw.check(path, tuple(feed.values()), **options)
    stream = tw.compile(path, tuple(feed.values()), **options).stream(*fixed.values())
    stream.push(block)
    chunk = block.take(range(hop), axis)
    runs = [
        lambda: [stream.push(chunk) for _ in range(CALLS)],
        lambda: [session.run(None, feed) for _ in range(CALLS)],
    ]
    ours, theirs = (1e6 * seconds / CALLS for seconds in best_seconds(runs))
    times = f"{ours:,.1f}", f"{theirs:,.1f}", f"{theirs / ours:.1f}x"
    return [path.name, str(hop), f"{report.max_error:.0e}", *times]


if __name__ == "__main__":
    rows = [measure(Path(name)) for name in sys.argv[1:] or sys.exit(__doc__)]
    header = ["file", "hop", "error", "us per block", "onnxruntime", "vs peer"]
    print(table(header, rows, right=range(1, 6)))
