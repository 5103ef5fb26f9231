"""Attention that answers one query of the window at each step."""

from typing import Any

from torch import Tensor

from tickwise.continual._base._errors import require
from tickwise.continual.multihead_attention.mha_base import MultiheadAttentionBase


class SingleOutputMultiheadAttention(MultiheadAttentionBase):
    """A step returns `(B, E)`, the output at `query_index` of the latest window. With
    `single_output_forward`, `forward` returns only that position too."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = True,
        device: Any = None,
        dtype: Any = None,
        sequence_len: int | None = None,
        query_index: int = -1,
        forward_returns_attn_mask: bool = True,
        embed_dim_second: bool = False,
        single_output_forward: bool = True,
    ) -> None:
        options = dropout, bias, add_bias_kv, add_zero_attn, kdim, vdim, batch_first, device, dtype
        super().__init__(
            embed_dim,
            num_heads,
            *options,
            sequence_len,
            forward_returns_attn_mask,
            embed_dim_second,
        )
        window = self.sequence_len
        require(-window <= query_index < window, f"query_index {query_index} is outside the window")
        self.query_index, self.single_output_forward = query_index, single_output_forward
        self._queries = slice(query_index, query_index + 1 or None)

    @property
    def delay(self) -> int:
        return int(self.sequence_len - 1 - self.query_index % self.sequence_len)

    def _answered(self) -> slice:
        return self._queries if self.single_output_forward else slice(None)

    def _steps_layout(self, output: Tensor) -> Tensor:
        laid_out = super()._steps_layout(output)
        return laid_out if self._time_axis == 0 else laid_out.squeeze(self._time_axis + 1)

    def _step_layout(self, output: Tensor) -> Tensor:
        return output[:, :, 0, 0]
