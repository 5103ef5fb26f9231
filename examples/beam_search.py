"""A beam search in which each hypothesis is a stream, and each branch a fork.

python examples/beam_search.py
"""

import numpy as np
import torch
from torch import nn

import tickwise as tw

TOKENS, WIDTH, LENGTH = 50, 4, 12


class LanguageModel(nn.Module):
    """Stands in for a trained model."""

    def __init__(self) -> None:
        super().__init__()
        self.table, self.lstm = nn.Embedding(TOKENS, 32), nn.LSTM(32, 64)
        self.head = nn.Linear(64, TOKENS)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return (20 * self.head(self.lstm(self.table(tokens))[0])).log_softmax(-1)


def search(program: tw.Program, prompt: list[int]) -> list[tuple[float, list[int]]]:
    """The best continuations, each with its log-probability."""
    stream = program.stream()
    beam = [(0.0, [], stream, stream.push(np.array(prompt))[-1])]
    for _ in range(LENGTH):
        scores = np.stack([score + following for score, _, _, following in beam])
        best = np.argsort(-scores, axis=None)[:WIDTH]
        grown = []
        for parent, token in zip(*np.divmod(best, TOKENS), strict=True):
            _, tokens, stream, _ = beam[parent]
            branch = stream.fork()
            following = branch.push(np.array([token]))[-1]
            grown.append((scores[parent, token], [*tokens, int(token)], branch, following))
        beam = grown
    return [(float(score), tokens) for score, tokens, _, _ in beam]


def main() -> None:
    torch.manual_seed(0)
    model, prompt = LanguageModel().eval(), [1, 2, 3]
    program = tw.compile(model, torch.zeros(8, dtype=torch.int64), time_dim=0, chunk=1)
    for score, tokens in search(program, prompt):
        with torch.no_grad():
            whole = model(torch.tensor(prompt + tokens))[len(prompt) - 1 : -1]
        print(f"{score:.3f} (offline {whole[range(LENGTH), tokens].sum():.3f})", *tokens)


if __name__ == "__main__":
    main()
