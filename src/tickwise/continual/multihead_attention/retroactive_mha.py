"""Attention that answers every query of the window again at each step."""

from tickwise.continual.multihead_attention.mha_base import MultiheadAttentionBase


class RetroactiveMultiheadAttention(MultiheadAttentionBase):
    """A step returns all `sequence_len` outputs, as `forward` would on the latest window."""
