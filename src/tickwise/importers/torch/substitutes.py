"""Stand-ins, while tracing, for functions that torch.export cannot trace for every length."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tickwise.ir import Window
from tickwise.ops.composites.products.linear import subscripts
from tickwise.ops.composites.sliding.pooling import pool_padding
from tickwise.torch_private import is_known


@torch.library.custom_op("tickwise::recurrent", mutates_args=())
def recurrent(
    kind: str,
    x: Tensor,
    initial: list[Tensor],
    parameters: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    options = (has_biases, layers, dropout, train, bidirectional, batch_first)
    state = initial if kind == "lstm" else initial[0]
    return [y.contiguous() for y in getattr(torch, kind)(x, state, parameters, *options)]


@recurrent.register_fake
def _shapes(_kind: str, x: Tensor, initial: list[Tensor], *options: Any) -> list[Tensor]:
    width = initial[0].shape[-1] * (2 if options[-2] else 1)
    return [x.new_empty(*x.shape[:2], width), *(x.new_empty(state.shape) for state in initial)]


def _whole_recurrence(kind: str, *args: Any) -> Any:
    """One node, rather than one for each frame."""
    if not isinstance(args[3], bool):  # a packed sequence
        return getattr(torch, kind)(*args)
    x, state, parameters, *options = args
    initial = [state] if isinstance(state, Tensor) else list(state)
    return tuple(recurrent(kind, x, initial, list(parameters), *options))


@torch.library.custom_op("tickwise::pool", mutates_args=())
def pool(
    x: Tensor,
    kind: str,
    size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Tensor:
    options = (
        (dilation, ceil) if kind == "max" else (ceil, counts_padding, *[divisor] * (len(size) > 1))
    )
    pooled: Tensor = getattr(F, f"{kind}_pool{len(size)}d")(x, size, stride, padding, *options)
    return pooled.contiguous()


@pool.register_fake
def _pooled_shape(x: Tensor, _kind: str, size: list[int], *options: Any) -> Tensor:
    stride, padding, dilation, ceil = options[:4]
    windows = [
        Window(k, step, gap, -pad)
        for k, step, gap, pad in zip(size, stride, dilation, padding, strict=True)
    ]
    counts = (
        window.count(entries, pool_padding(window, ceil))
        for window, entries in zip(windows, x.shape[-len(size) :], strict=True)
    )
    return x.new_empty(*x.shape[: -len(size)], *counts)


def _whole_pool(kind: str, rank: int, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """torch's own shape rules fix the length in `max_pool1d`, and branch on it with `ceil_mode`."""
    given = dict(zip(_POOL_ARGUMENTS[kind].split(), args, strict=False), **kwargs)
    size = given["kernel_size"]
    options = size, given.get("stride") or size, given.get("padding", 0), given.get("dilation", 1)
    lists = [list(value) if isinstance(value, Sequence) else [value] for value in options]
    if not all(isinstance(number, int) for values in lists for number in values):
        # A window as long as the input, which is refused later.
        return getattr(F, f"adaptive_{kind}_pool{rank}d")(input, 1)
    per_axis = [values * rank if len(values) == 1 else values for values in lists]
    ceil, counts_padding = given.get("ceil_mode", False), given.get("count_include_pad", True)
    return pool(input, kind, *per_axis, bool(ceil), counts_padding, given.get("divisor_override"))


def _lp_pool1d(input: Tensor, norm_type: Any, kernel_size: Any, **options: Any) -> Any:
    """With an infinite norm, torch's own calls `max_pool1d` where no stand-in can reach it."""
    if norm_type not in (torch.inf, -torch.inf):
        return F.lp_pool1d(input, norm_type, kernel_size, **options)
    sign = 1 if norm_type > 0 else -1
    return sign * _whole_pool("max", 1, sign * input.abs(), kernel_size, **options)


@torch.library.custom_op("tickwise::istft", mutates_args=())
def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """torch's own takes `length` as a plain int."""
    options = (window, center, normalized, onesided, length, return_complex)
    return torch.istft(input, n_fft, hop_length, win_length, *options).contiguous()


@istft.register_fake
def _signal_shape(z: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    given = dict(zip(_ISTFT_ARGUMENTS.split(), args, strict=False), **kwargs)
    n, length = given["n_fft"], given.get("length")
    if length is None:
        hop, trimmed = given.get("hop_length") or n // 4, n // 2 * 2 * given.get("center", True)
        length = (z.shape[-1] - 1) * hop + n - trimmed
    dtype = z.dtype if given.get("return_complex") else z.dtype.to_real()
    return z.new_empty(*z.shape[:-2], length, dtype=dtype)


def _unfold(
    input: Tensor, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Tensor:
    """torch's own fixes the length if a patch spans all of time, as sub-band models have it."""
    size, gap, pad, step = (
        list(value) if isinstance(value, Sequence) else [value] * 2
        for value in (kernel_size, dilation, padding, stride)
    )
    for whole, other in ((0, 1), (1, 0)):
        spans = len(size) == 2 and isinstance(size[whole], torch.SymInt)
        if spans and (gap, pad[whole]) == ([1, 1], 0) and size[whole] == input.shape[whole - 2]:
            x = F.pad(input, [pad[1], pad[1], pad[0], pad[0]])
            x = x.unfold(other - 2, size[other], step[other]).transpose(other - 3, -1)
            return x.flatten(-4, -2)
    return F.unfold(input, kernel_size, dilation, padding, stride)


def _as_strided(input: Tensor, size: Any, stride: Any, storage_offset: Any = None) -> Tensor:
    """The usual way to frame a signal. Strides mean nothing once the trace is made."""
    if storage_offset is None and len(size) == input.ndim + 1 >= 2:
        *outer, step = input.stride()
        kept = zip(size, stride, input.shape, outer, strict=False)
        is_kept = all(n == own and (n == 1 or gap == own_gap) for n, gap, own, own_gap in kept)
        if is_kept and stride[-1] == step > 0 and stride[-2] > 0 and stride[-2] % step == 0:
            frames = input.unfold(-1, size[-1], stride[-2] // step)
            if size[-2] <= frames.shape[-2]:
                return frames.narrow(-2, 0, size[-2])
    return input.as_strided(size, stride, storage_offset)


def _getitem(input: Tensor, index: Any) -> Any:
    """A slice that is known to keep everything is left out, as torch does on the other axes."""
    match index:
        case slice(start=None | int(0), stop=int(stop), step=None) if input.ndim:
            if isinstance(size := input.shape[0], torch.SymInt) and is_known(size <= stop):
                return input[:]
    return input[index]


@torch.library.custom_op("tickwise::called_causal", mutates_args=())
def called_causal(mask: Tensor) -> Tensor:
    """Marks a mask that came with `is_causal=True`."""
    return mask.clone()


called_causal.register_fake(torch.empty_like)


def _attention(*args: Any, **kwargs: Any) -> Any:
    """Given `is_causal=True`, torch obeys the mask on some paths and ignores it on others."""
    mask = kwargs.get("attn_mask")
    may_ignore = kwargs.get("key_padding_mask") is None and not kwargs.get("need_weights", True)
    if kwargs.get("is_causal") and mask is not None and may_ignore:
        kwargs |= {"attn_mask": called_causal(mask), "is_causal": False}
    return F.multi_head_attention_forward(*args, **kwargs)


_ISTFT_ARGUMENTS = """n_fft hop_length win_length window center normalized onesided length
    return_complex"""


def _dropout(
    drop: Callable[..., Tensor], input: Tensor, p: float = 0.5, *rest: Any, **named: Any
) -> Tensor:
    """Where nothing is dropped it returns its input, and a write to one must reach the other."""
    is_training = [*rest[:1], named.get("training", named.get("train", True))][0]
    return drop(input, p, *rest, **named) if is_training and p else input


def _einsum(*args: Any) -> Tensor:
    """Likewise, where it only reorders axes it gives a view."""
    equation, x, *others = args
    x, *others = x if isinstance(x, list | tuple) and not others else (x, *others)
    if isinstance(equation, str) and not others:
        (letters,), wanted = subscripts(equation, [x.ndim])
        if sorted(letters) == sorted(wanted):
            return x.permute([letters.index(letter) for letter in wanted])  # type: ignore[no-any-return]
    return torch.einsum(*args)


def _fake_quantize_per_tensor(
    input: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int
) -> Tensor:
    """torch's own cannot be traced. NaN becomes the lowest level, as it does there."""
    scale = torch.as_tensor(scale, dtype=torch.float32)
    level = (input * (1 / scale)).round() + zero_point
    level = torch.where(level > quant_min, level.clamp(max=quant_max), quant_min)
    return torch.mul(level - zero_point, scale).view_as(input).to(input.dtype)


def _fake_quantize_per_channel(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Tensor:
    if zero_point.is_floating_point():  # which torch rounds in another order
        limits = quant_min, quant_max
        return torch.fake_quantize_per_channel_affine(input, scale, zero_point, axis, *limits)
    shape = (-1, *[1] * (input.ndim - 1 - axis % input.ndim))
    scale, zero_point = scale.view(shape), zero_point.view(shape)
    return _fake_quantize_per_tensor(input, scale, zero_point, quant_min, quant_max)


@torch.library.custom_op("tickwise::feedback", mutates_args=())
def feedback(x: Tensor, flipped: Tensor) -> Tensor:
    """The recursive half of torchaudio's `lfilter`, whose own op cannot be traced."""
    padded = x.new_zeros(*x.shape[:2], x.shape[2] + flipped.shape[1] - 1)
    getattr(torch.ops.torchaudio, "_lfilter_core_loop")(x.contiguous(), flipped, padded)  # noqa: B009
    return padded[..., flipped.shape[1] - 1 :].clone(memory_format=torch.contiguous_format)


feedback.register_fake(lambda x, _: x.new_empty(x.shape))


def _torchaudio_loop(x: Tensor, flipped: Tensor, zeros: Tensor) -> None:
    zeros[..., flipped.shape[1] - 1 :] = feedback(x, flipped)


def _setitem(x: Tensor, index: Any, value: Any) -> None:
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool and index.ndim > 0
    if is_mask and type(value) in (int, float, bool):
        x.masked_fill_(index[(..., *[None] * (x.ndim - index.ndim))], value)
    else:
        x[index] = value


_POOL_ARGUMENTS = {
    "max": "kernel_size stride padding dilation ceil_mode",
    "avg": "kernel_size stride padding ceil_mode count_include_pad divisor_override",
}
_SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([torch.istft, Tensor.istft], istft),
    F.unfold: _unfold,
    F.multi_head_attention_forward: _attention,
    F.lp_pool1d: _lp_pool1d,
    Tensor.__getitem__: _getitem,
    Tensor.__setitem__: _setitem,
    vars(Tensor.__base__)["data"].__get__: Tensor.detach,
    torch.einsum: _einsum,
    torch.fake_quantize_per_tensor_affine: _fake_quantize_per_tensor,
    torch.fake_quantize_per_channel_affine: _fake_quantize_per_channel,
    **{drop: functools.partial(_dropout, drop) for drop in (F.dropout, torch.dropout)},
    **{
        getattr(space, f"unsafe_{name}"): getattr(space, name)
        for space in (torch, Tensor)
        for name in ("chunk", "split", "split_with_sizes")
    },
    **dict.fromkeys([torch.as_strided, Tensor.as_strided], _as_strided),
    **{
        getattr(torch, kind): functools.partial(_whole_recurrence, kind)
        for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    },
    **{
        getattr(space, f"{kind}_pool{rank}d", None): functools.partial(_whole_pool, kind, rank)
        for space in (F, torch)
        for kind in _POOL_ARGUMENTS
        for rank in (1, 2, 3)
    },
}


class Substitutes(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") == "_lfilter_core_loop":
            func = _torchaudio_loop
        return _SUBSTITUTES.get(func, func)(*args, **(kwargs or {}))


@contextlib.contextmanager
def masks_taken_as_given(model: torch.nn.Module) -> Iterator[None]:
    """Without `is_causal`, torch's transformer stacks look at a mask's values to pick a kernel."""

    def unhinted(stack: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        call = inspect.signature(stack.forward).bind(*args, **kwargs)
        hints = {"is_causal", "tgt_is_causal"} & call.signature.parameters.keys()
        call.arguments.update({hint: False for hint in hints if call.arguments.get(hint) is None})
        return call.args, call.kwargs

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, torch.nn.TransformerEncoder | torch.nn.TransformerDecoder):
                hooks.enter_context(module.register_forward_pre_hook(unhinted, with_kwargs=True))
        yield
