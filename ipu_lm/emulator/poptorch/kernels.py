"""What the operators that PopTorch compiles compute on an IPU, where that differs from torch."""

from __future__ import annotations

import math
from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import functional

from .errors import refusal
from .operators import Arguments, base_name, named_arguments, writes_in_place

aten = torch.ops.aten


def kernel_for(op: Any) -> Callable[..., Any]:
    """Return a function that computes what the IPU does, and changes none of its arguments."""
    name = base_name(op)
    if writes_in_place(op):
        return lambda target, *args, **kwargs: op(target.clone(), *args, **kwargs)
    if name in _BY_ARGUMENT_NAMES:
        kernel = _BY_ARGUMENT_NAMES[name]
        return lambda *args, **kwargs: kernel(op, named_arguments(op, args, kwargs))
    if "empty" in name:
        return lambda *args, **kwargs: op(*args, **kwargs).zero_()
    return _KERNELS.get(name, op)


def _class_loss(op: Any, given: Arguments) -> Tensor:
    """A mean over no labels is 0 on an IPU, where torch gives NaN."""
    mean, total = 1, 2
    if given["reduction"] != mean:
        return op(*given.values())
    labels = (given["target"] != given["ignore_index"]).sum()
    return op(*{**given, "reduction": total}.values()) / labels.clamp(min=1)


class _WholeGradientToTies(torch.autograd.Function):
    """The identity on an extreme of `x`, whose whole gradient goes to each element equal to it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, extreme: Tensor) -> Tensor:
        ctx.ties = x == extreme
        return extreme.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.where(ctx.ties, grad, 0.0), None


def _with_ties(result: Tensor, candidates: Tensor, dims: list[int]) -> Tensor:
    """`result` is the largest or smallest of `candidates` along `dims`."""
    if not candidates.requires_grad:
        return result
    reduced = {dim % candidates.dim() for dim in dims}
    shape = [1 if dim in reduced else size for dim, size in enumerate(candidates.shape)]
    return _WholeGradientToTies.apply(candidates, result.detach().reshape(shape)).view_as(result)


def _extreme(op: Any, given: Arguments) -> Any:
    result, x = op(*given.values()), given["self"]
    if not isinstance(result, Tensor):  # With indices, the gradient follows them.
        return result
    if "other" in given:
        return _with_ties(result, torch.stack(torch.broadcast_tensors(x, given["other"])), [0])
    return _with_ties(result, x, given.get("dim") or list(range(x.dim())))


def _max_pool(op: Any, given: Arguments) -> Tensor:
    result, axes = op(*given.values()), int(base_name(op)[-2])
    kernel, stride, padding = (
        (list(given[key] or given["kernel_size"]) * axes)[:axes]
        for key in ("kernel_size", "stride", "padding")
    )
    # The stride's worth of extra padding is room for the last window of ceil_mode.
    pads = [n for pad, step in zip(padding[::-1], stride[::-1]) for n in (pad, pad + step)]
    windows = functional.pad(given["self"], pads, value=-math.inf)
    for dim, size, step in zip(range(result.dim() - axes, result.dim()), kernel, stride):
        windows = windows.unfold(dim, size, step).narrow(dim, 0, result.shape[dim])
    return _with_ties(result, windows, list(range(-axes, 0)))


class _Where(torch.autograd.Function):
    """`where`, whose gradient multiplies by the mask, so that an infinite one becomes NaN."""

    @staticmethod
    def forward(ctx: Any, mask: Tensor, first: Any, second: Any) -> Tensor:
        ctx.mask = mask
        return torch.where(mask, first, second)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        masks = zip((ctx.mask, ~ctx.mask), ctx.needs_input_grad[1:])
        return (None, *(grad * mask if needed else None for mask, needed in masks))


def _divide(op: Any, given: Arguments) -> Tensor:
    """PopTorch ignores the rounding mode, so a quotient of integers is always truncated."""
    operands = given["self"], given["other"]
    mode = given.get("rounding_mode")
    quotient = torch.div(*operands, rounding_mode=mode)
    if mode == "floor" and not quotient.equal(torch.div(*operands, rounding_mode="trunc")):
        raise RuntimeError("an IPU rounds a negative quotient towards zero, not down")
    return quotient


def _index(x: Tensor, indices: list[Tensor | None]) -> Tensor:
    if any(index is not None and (index < 0).any() for index in indices):
        raise IndexError("a negative index does not count from the end on an IPU")
    return aten.index(x, indices)


def _view(tensor: Tensor, shape: Any) -> Tensor:
    """An IPU tensor has no strides, so any view of the right size works."""
    if isinstance(shape, torch.dtype):
        raise refusal("Unsupported op: PopTorch cannot view a tensor as another dtype.")
    return tensor.reshape(shape)


def _batch_norm(x: Any, weight: Any, bias: Any, *rest: Any) -> tuple[Tensor, ...]:
    """Return the output, then the new running statistics if there are any."""
    statistics = [None if old is None else old.clone() for old in rest[:2]]
    output = aten.batch_norm(x, weight, bias, *statistics, *rest[2:])
    return (output, *(new for new in statistics if new is not None))


_BY_ARGUMENT_NAMES: dict[str, Callable[[Any, Arguments], Any]] = {
    **dict.fromkeys(("cross_entropy_loss", "nll_loss_nd"), _class_loss),
    **dict.fromkeys(("amax", "amin", "max", "min", "maximum", "minimum"), _extreme),
    **dict.fromkeys(("max_pool1d", "max_pool2d", "max_pool3d"), _max_pool),
    "div": _divide,
}
_KERNELS: dict[str, Callable[..., Any]] = {
    "gelu": lambda x, approximate="none": aten.gelu(x, approximate="tanh"),
    "where": lambda mask, first, second: _Where.apply(mask.bool(), first, second),
    "masked_fill": lambda x, mask, value: _Where.apply(mask.bool(), value, x).to(x.dtype),
    "index": _index,
    "view": _view,
    "_unsafe_view": _view,
    "batch_norm": _batch_norm,
    "lift_fresh": torch.clone,
}
