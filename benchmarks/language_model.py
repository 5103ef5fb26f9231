"""SmolLM2-135M with exact and with int8 weights: speed, loading, and what the rounding costs.

`python benchmarks/language_model.py [FOLDER]` downloads the model and prints the table. The saved
programs are kept in FOLDER, if one is given, and are used again.
"""

import subprocess
import sys
import tempfile
import timeit
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import transformers
from published import Wrapped

import tickwise as tw
from tickwise.runtime.explain import table

NAME, TOKENS, PROMPT = "HuggingFaceTB/SmolLM2-135M", 512, 128
LOADING = """
import re, sys, time
import numpy as np, tickwise as tw
start = time.perf_counter()
tw.load(sys.argv[1]).stream().push(np.ones((1, 1), np.int64))
seconds = time.perf_counter() - start
print(seconds, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def perplexity(logits: torch.Tensor, ids: torch.Tensor) -> float:
    return float(F.cross_entropy(logits[0, :-1], ids[0, 1:]).exp())


def measure(path: Path, ids: torch.Tensor, expected: torch.Tensor) -> list[str]:
    program = tw.load(path)
    stream, prompt, token = program.stream(), ids[:, :PROMPT].numpy(), ids[:, :1].numpy()
    reading = min(timeit.repeat(lambda: stream.push(prompt), stream.reset, repeat=4, number=1))
    writing = min(timeit.repeat(lambda: stream.push(token), repeat=8, number=4)) / 4
    seconds, peak = subprocess.check_output([sys.executable, "-c", LOADING, path]).split()
    found = program.stream().push(ids)
    return [
        f"{program.weight_bytes / 1e6:.0f}",
        f"{1e3 * writing:.1f}",
        f"{PROMPT / reading:.0f}",
        f"{float(seconds):.2f}",
        f"{int(peak) * 1024 / 1e6:.0f}",
        f"{perplexity(found, ids):.2f}",
        f"{(found.argmax(-1) == expected.argmax(-1)).float().mean():.1%}",
        f"{(found - expected).abs().max() / expected.abs().max():.0e}",
    ]


def main(folder: str) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
    logits = Wrapped(model, lambda model, ids: model(ids, use_cache=False).logits)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    ids = tokenizer(topics["execmodel"], return_tensors="pt").input_ids[:, :TOKENS]
    expected, rows = logits(ids), []
    for weights in ("exact", "int8"):
        if not (path := Path(folder, f"{weights}.tick")).exists():
            options = {"time_dim": 1, "chunk": 1, "max_length": 1024, "weights": weights}
            tw.compile(logits, ids[:, :16], backend="torch", **options).save(path)
        rows.append([weights, *measure(path, ids, expected)])
    header = ["weights", "MB", "ms per token", "prompt tokens/s", "load, s", "peak MB"]
    print(table([*header, "perplexity", "same top token", "error"], rows, right=range(1, 9)))
    print(f"perplexity of the offline model: {perplexity(expected, ids):.2f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as temporary:
        main([*sys.argv[1:], temporary][0])
