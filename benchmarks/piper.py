"""piper's decoder in chunks of 8 frames, beside ONNX Runtime's offline run, on one thread.

`python benchmarks/piper.py [FRAMES]` downloads the voice, and fails if streaming costs more.
"""

import sys
import time

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download

import tickwise as tw

VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
LATENTS, CHUNK, ROUNDS = "/Mul_7_output_0", 8, 9


def main(frames: int = 400) -> None:
    path = hf_hub_download(VOICES, VOICE)
    voice = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(onnx.load(path)))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    decoder = voice.extract_model([LATENTS], ["output"]).SerializeToString()
    session = onnxruntime.InferenceSession(decoder, options)

    latents = np.random.default_rng(0).normal(size=(1, 192, frames)).astype(np.float32)
    chunks = [latents[..., at : at + CHUNK].copy() for at in range(0, frames, CHUNK)]
    program = tw.compile(path, latents, inputs=[LATENTS], chunk=CHUNK)
    stream = program.stream()

    def first_audio() -> None:
        next(block for block in map(stream.push, chunks) if block.size)
        stream.reset()

    runs = {
        "ONNX Runtime, offline": lambda: session.run(None, {LATENTS: latents})[0],
        "tickwise, all chunks": lambda: [*map(stream.push, chunks), stream.flush()],
        "tickwise, first audio": first_audio,
    }
    best, results = dict.fromkeys(runs, np.inf), {}
    for name, run in [*runs.items()] * ROUNDS:  # interleaved, so that noise hits all alike
        start = time.perf_counter()
        results[name] = run()
        best[name] = min(best[name], time.perf_counter() - start)

    (expected, blocks, _), (offline, streamed, _) = results.values(), best.values()
    error = np.abs(np.concatenate(blocks, -1) - expected).max() / np.abs(expected).max()
    print(f"{frames} frames, look-ahead {program.lookahead}, error {error:.0e}")
    for name, seconds in best.items():
        print(f"{name:24}{1e3 * seconds:8.1f} ms")
    print(f"streaming is {offline / streamed:.2f}x as fast in total")
    sys.exit(bool(error > 1e-4 or streamed > offline))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
