"""Attention in which a step is unmasked attention over the latest `sequence_len` frames."""

from tickwise.continual.multihead_attention import mha_base, retroactive_mha, single_output_mha
from tickwise.continual.multihead_attention.retroactive_mha import RetroactiveMultiheadAttention
from tickwise.continual.multihead_attention.single_output_mha import SingleOutputMultiheadAttention

__all__ = [
    "RetroactiveMultiheadAttention",
    "SingleOutputMultiheadAttention",
    "mha_base",
    "retroactive_mha",
    "single_output_mha",
]
