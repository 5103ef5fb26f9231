"""distilgpt2 writes on from a prompt, token by token, with no hand-written cache.

pip install transformers
python examples/distilgpt2.py "The night train left the station"
"""

import sys
import time

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tickwise as tw

NAME, NEW_TOKENS = "distilbert/distilgpt2", 24


class Logits(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(NAME)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids, use_cache=False).logits


model, tokenizer = Logits().eval(), AutoTokenizer.from_pretrained(NAME)
ids = tokenizer.encode(" ".join(sys.argv[1:]) or "The night train left the station")
program = tw.compile(model, np.array([ids]), time_dim=1, chunk=1, max_length=1024)

stream = program.stream()
logits = [stream.push(np.array([ids]))]
print(tokenizer.decode(ids), end="")
start = time.perf_counter()
for _ in range(NEW_TOKENS):
    ids.append(int(logits[-1][0, -1].argmax()))
    print(tokenizer.decode(ids[-1:]), end="", flush=True)
    logits.append(stream.push(np.array([ids[-1:]])))
seconds = time.perf_counter() - start

with torch.no_grad():
    offline = model(torch.tensor([ids])).numpy()
error = np.abs(np.concatenate(logits, 1) - offline).max() / np.abs(offline).max()
print(f"\n\n{1e3 * seconds / NEW_TOKENS:.1f} ms per token; {error:.0e} from the offline logits")
assert error < 1e-4
