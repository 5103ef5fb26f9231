"""The model in the fixtures of programs and snapshots. `tools.make_fixtures` writes those."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.narrow import fitting

SNAPSHOT_AGE = 9


class Everything(nn.Module):
    """A small model with every kind of primitive, state, input and padding."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(5, 2)
        self.down = nn.Conv1d(4, 4, 3, 2, 1, padding_mode="reflect")
        self.rnn = nn.GRU(4, 4, batch_first=True)
        self.up = nn.ConvTranspose1d(4, 2, 4, 2)
        self.places = nn.Parameter(torch.randn(100, 4))

    def forward(self, x, words, speaker):
        y = self.down(torch.cat([x, self.words(words).mT], 1)) * speaker.tanh()[:, None]
        y = F.max_pool1d(F.pad(y, (1, 0), mode="replicate"), 3, 1, 1).mT
        y = self.rnn(y + self.places[: y.shape[1]])[0].cumsum(2)
        at = torch.arange(y.shape[1])
        y = F.scaled_dot_product_attention(y, y, y, (at[:, None] - at).abs() < 3)
        y = y.unflatten(2, (2, 2)).mT.flatten(2).mT
        steady = torch.cat([y[:, :1].expand(-1, 2, -1), torch.ones_like(y[:, :1])], 1)
        return {"audio": self.up(y), "extra": (steady.double(), y > 0, None)}


class WithNarrowWeights(Everything):
    """And with a weight in each format, one of them tied."""

    def __init__(self):
        super().__init__()
        self.table = fitting(nn.Embedding(32, 32), "int8")
        self.halves = nn.Sequential(
            *(fitting(nn.Linear(32, 32), n) for n in ("float16", "bfloat16"))
        )

    def forward(self, x, words, speaker):
        y = F.linear(self.halves(self.table(words)), self.table.weight)
        return super().forward(x + 0.1 * y[..., :2].mT, words, speaker)


def everything(kind=Everything):
    torch.manual_seed(0)
    return kind().eval(), (torch.randn(1, 2, 24), torch.randint(5, (1, 24)), torch.randn(4))


def flat(result):
    return [result["audio"], *result["extra"][:2]]
