"""SciPy's filters as torch functions that a model can use, and that stream."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tickwise.errors import BadInput

if TYPE_CHECKING:
    from torch import Tensor


def lfilter(x: Tensor, b: Any, a: Any, dim: int = -1) -> Tensor:
    """Filter `x` along `dim` as `scipy.signal.lfilter` does, starting from silence.

    Args:
        x: a tensor of floats.
        b: the coefficients of the numerator, as a sequence, an array or a tensor.
        a: those of the denominator.
        dim: the axis to filter along.

    >>> tw.lfilter(torch.tensor([1.0, 0.0, 0.0]), [1], [1, -0.5])
    tensor([1.0000, 0.5000, 0.2500])
    """
    import torch.nn.functional as F

    _check_signal(x, dim)
    b, a = (_coefficients(each).squeeze().unsqueeze(0) for each in (b, a))
    if any(each.ndim > 2 or not each.numel() for each in (b, a)):
        raise BadInput("`b` and `a` must each be one sequence of numbers, and not empty")
    b, a = b.view(1, -1), a.view(1, -1)
    count = max(b.numel(), a.numel(), 2)
    b, a = (F.pad(each, (0, count - each.numel())) for each in (b, a))
    return _cascade(x, b, a, dim)


def sosfilt(x: Tensor, sos: Any, dim: int = -1) -> Tensor:
    """Filter `x` along `dim` as `scipy.signal.sosfilt` does, starting from silence.

    Args:
        x: a tensor of floats.
        sos: a row `b0, b1, b2, a0, a1, a2` for each second-order section.
        dim: the axis to filter along.
    """
    _check_signal(x, dim)
    sos = _coefficients(sos)
    if sos.ndim not in (1, 2) or sos.shape[-1] != 6 or not sos.numel():
        raise BadInput(f"`sos` must have the shape [sections, 6], not {list(sos.shape)}")
    b, a = sos.reshape(-1, 6).split(3, 1)
    return _cascade(x, b, a, dim)


def _check_signal(x: Any, dim: int) -> None:
    import torch

    if not isinstance(x, torch.Tensor) or not x.is_floating_point():
        raise BadInput("the signal comes first, and must be a torch tensor of floats")
    if dim not in range(-x.ndim, x.ndim):
        raise BadInput(f"a signal with {x.ndim} axes has no axis {dim}")


def _coefficients(given: Any) -> Tensor:
    import numpy as np
    import torch

    values = given if isinstance(given, torch.Tensor) else torch.tensor(np.array(given))
    if values.is_complex():
        raise BadInput("a filter's coefficients must be real")
    return values.double()


def _cascade(x: Tensor, b: Tensor, a: Tensor, dim: int) -> Tensor:
    from tickwise.importers.torch.filtering import recursive_filter

    y: Tensor = recursive_filter(x, b, a, dim)
    return y
