"""SmolLM2-135M beside llama.cpp: speed, loading, and what rounded weights cost.

`python benchmarks/language_model.py [FOLDER]` downloads the model and prints the table. The saved
programs are kept in FOLDER, if one is given, and are used again.
"""

import importlib.util
import subprocess
import sys
import tempfile
import timeit
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from published import Wrapped

import tickwise as tw
from tickwise.runtime.explain import table

NAME, TOKENS, PROMPT, LENGTH, ROUNDS = "HuggingFaceTB/SmolLM2-135M", 512, 128, 1024, 5
PEERS = {"exact": "F16", "int8": "Q8_0"}  # the format of llama.cpp that is as large
LOADING = """
import re, sys, time
import numpy as np, tickwise as tw
start = time.perf_counter()
tw.load(sys.argv[1]).stream().push(np.ones((1, 1), np.int64))
seconds = time.perf_counter() - start
print(seconds, int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024)
"""


@dataclass
class Entrant:
    stream: object
    weight_bytes: int
    quality: list[str]
    loading: tuple[str, ...] = ("-", "-", "-")
    prompt_seconds: float = np.inf
    token_seconds: float = np.inf

    def run(self, ids: np.ndarray) -> None:
        """A prompt, and then single tokens. It keeps the best times."""
        push = self.stream.push
        prompt = timeit.timeit(lambda: push(ids[:, :PROMPT]), self.stream.reset, number=1)
        token = min(timeit.repeat(lambda: push(ids[:, :1]), repeat=4, number=4)) / 4
        self.prompt_seconds = min(self.prompt_seconds, prompt)
        self.token_seconds = min(self.token_seconds, token)


def quality(logits: np.ndarray, expected: torch.Tensor, ids: torch.Tensor) -> list[str]:
    found = torch.from_numpy(logits)
    return [
        f"{F.cross_entropy(found[0, :-1], ids[0, 1:]).exp():.2f}",
        f"{(found.argmax(-1) == expected.argmax(-1)).float().mean():.1%}",
        f"{(found - expected).abs().max() / expected.abs().max():.0e}",
    ]


def loading(path: Path, program: tw.Program) -> tuple[str, ...]:
    """In fresh processes, with the compiled code in the cache."""
    runs = (subprocess.check_output([sys.executable, "-c", LOADING, path]) for _ in range(3))
    seconds, peak = min(tuple(map(float, output.split())) for output in runs)
    return f"{seconds:.2f}", f"{peak / 1e6:.0f}", f"{program.state_bytes / 1e6:.0f}"


@torch.no_grad()
def measure(folder: str) -> dict[str, Entrant]:
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
    logits = Wrapped(model, lambda model, ids: model(ids, use_cache=False).logits)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    ids = tokenizer(topics["execmodel"], return_tensors="pt").input_ids[:, :TOKENS]
    expected, entrants = logits(ids), {}
    for weights, kind in PEERS.items():
        if not (path := Path(folder, f"{weights}.tick")).exists():
            options = {"time_dim": 1, "chunk": 1, "max_length": LENGTH, "weights": weights}
            tw.compile(logits, ids[:, :16], backend="torch", **options).save(path)
        stream = (program := tw.load(path)).stream()
        found = quality(stream.push(ids.numpy()), expected, ids)
        entrants[weights] = Entrant(stream, program.weight_bytes, found, loading(path, program))
        if importlib.util.find_spec("llama_cpp") is None:
            print(f"{kind} left out: there is no module `llama_cpp`", file=sys.stderr)
            continue
        from llama_peer import LlamaStream

        found = LlamaStream(model, folder, kind, LENGTH, all_logits=True).push(ids.numpy())
        peer = LlamaStream(model, folder, kind, LENGTH)
        entrants[kind] = Entrant(peer, peer.weight_bytes, quality(found, expected, ids))
    for entrant in [*entrants.values()] * ROUNDS:  # interleaved, so that noise hits all alike
        entrant.run(ids.numpy())
    print(f"perplexity of SmolLM2 offline: {quality(expected.numpy(), expected, ids)[0]}")
    return entrants


def report(entrants: dict[str, Entrant]) -> str:
    rows = []
    for name, own in entrants.items():
        peer = entrants.get(PEERS.get(name))
        rows.append(
            [
                f"{'tickwise' if name in PEERS else 'llama.cpp'}, {name}",
                f"{own.weight_bytes / 1e6:.0f}",
                f"{1e3 * own.token_seconds:.1f}",
                f"{peer.token_seconds / own.token_seconds:.2f}x" if peer else "-",
                f"{PROMPT / own.prompt_seconds:.0f}",
                f"{peer.prompt_seconds / own.prompt_seconds:.2f}x" if peer else "-",
                *own.loading,
                *own.quality,
            ]
        )
    header = ["SmolLM2", "MB", "ms per token", "vs peer", "prompt tokens/s", "vs peer", "load, s"]
    header += ["peak MB", "state MB", "perplexity", "same top token", "error"]
    return table(header, rows, right=range(1, len(header)))


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary:
        print(report(measure([*sys.argv[1:], temporary][0])))
