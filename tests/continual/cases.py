"""Networks that build with either `continual` or `tickwise.continual`, and their frame shapes.

`golden.npz` holds, for each, a checkpoint saved by continual-inference 1.2.4, an input,
its timing and the output of each of its steps: `NAME/weights/KEY`, `NAME/x`, `NAME/timing` and,
unless None, `NAME/step/T`. Retroactive layers stop before the original's first wrong step.
"""

from collections import OrderedDict

from torch import nn


def cases(co):
    def conv(size, **options):
        return co.Conv1d(3, 3, size, **options)

    layer = {"d_model": 4, "nhead": 2, "dim_feedforward": 8, "dropout": 0.0, "sequence_len": 4}
    attention = {"sequence_len": 3, "batch_first": True}
    return {
        "strides": (
            co.Sequential(conv(3, padding=1, stride=2), nn.ReLU(), co.AvgPool1d(2, 1), conv(2)),
            (2, 3),
        ),
        "branches": (
            co.BroadcastReduce(
                OrderedDict(a=conv(5, padding=2), b=conv(1), c=co.Residual(conv(3, padding=1)))
            ),
            (2, 3),
        ),
        "parallel": (
            co.Sequential(
                co.Broadcast(), co.Parallel(conv(3, padding=1), co.GRU(3, 3)), co.Reduce("concat")
            ),
            (2, 3),
        ),
        "conditional": (co.Conditional(lambda module, x: False, conv(3), conv(2)), (1, 3)),
        "lagging": (
            co.Residual(co.Sequential(co.LSTM(3, 3, 2), conv(4)), residual_shrink="lagging"),
            (1, 3),
        ),
        "video": (
            co.Sequential(
                co.Conv3d(2, 4, 3, (1, 2, 2), 1),
                nn.BatchNorm3d(4),
                co.MaxPool3d((2, 2, 2), (1, 1, 1)),
                co.AdaptiveAvgPool3d((1, 1, 1), 3),
                co.Lambda(nn.Conv2d(4, 4, 1)),
                co.Linear(4, 2, channel_dim=1),
            ),
            (1, 2, 6, 6),
        ),
        "positions": (
            co.Sequential(
                co.RecyclingPositionalEncoding(6, 5), co.RecyclingPositionalEncoding(6, 9, False)
            ),
            (1, 6),
        ),
        "retroactive": (co.RetroactiveMultiheadAttention(4, 2, **attention), (2, 4)),
        "single output": (
            co.SingleOutputMultiheadAttention(4, 2, query_index=1, **attention),
            (2, 4),
        ),
        "retroactive layer": (co.RetroactiveTransformerEncoderLayer(**layer), (2, 4)),
        "single-output layer": (co.SingleOutputTransformerEncoderLayer(**layer), (2, 4)),
        "encoder": (
            co.TransformerEncoder(co.TransformerEncoderLayerFactory(**layer), 1, nn.LayerNorm(4)),
            (2, 4),
        ),
        "deep encoder": (
            co.TransformerEncoder(co.TransformerEncoderLayerFactory(**layer), 2),
            (2, 4),
        ),
    }
