"""A cascade of recursive filters as one torch op. Offline, SciPy computes it."""

from typing import Any

import numpy as np
import scipy.signal
import torch
from torch import Tensor

from tickwise.errors import BadInput, Unsupported


@torch.library.custom_op("tickwise::recursive_filter", mutates_args=())
def recursive_filter(x: Tensor, b: Tensor, a: Tensor, dim: int) -> Tensor:
    """There are several rows of coefficients only if each has three."""
    signal, forward, back = (each.double().numpy(force=True) for each in (x, b, a))
    if not back[:, 0].all():
        raise BadInput("the first coefficient of a filter's denominator must not be zero")
    if not signal.size:
        return x.clone()
    if forward.shape[1] == 3:
        y = scipy.signal.sosfilt(np.hstack([forward, back]) / back[:, :1], signal, dim)
    else:
        y = scipy.signal.lfilter(*forward, *back, signal, dim)
    return torch.from_numpy(y).to(x).contiguous()


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, b, a, ctx.dim = inputs
    ctx.save_for_backward(b, a)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
    if any(ctx.needs_input_grad[1:]):
        raise Unsupported("a recursive filter's coefficients have no gradient; `detach()` them")
    backwards = recursive_filter(gradient.flip(ctx.dim), *ctx.saved_tensors, ctx.dim)
    return backwards.flip(ctx.dim), None, None, None


recursive_filter.register_fake(lambda x, *_: x.new_empty(x.shape))
recursive_filter.register_autograd(_backward, setup_context=_remember)
