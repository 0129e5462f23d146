"""Convolution and pooling. Axis 0 holds the rows, axis 1 the channels, and the rest the field."""

from __future__ import annotations

import itertools
import math
from typing import Iterator, Literal, NamedTuple, Sequence, get_args

import torch
from torch.nn import functional

from ...unsupported import not_emulated
from .._engine.op import Gradient, Product, compute
from ..errors import refusal
from ..tensor import Tensor, TensorSpec
from ._rules import OUTPUT, check_floats, check_same_dtype

PadType = Literal["not_set", "same_upper", "same_lower", "valid"]
_PAD_TYPES = get_args(PadType)


class _Window(NamedTuple):
    """How a kernel slides along one axis of the field. Negative padding cuts the field short."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def room(self) -> int:
        """How far the kernel can move."""
        return self.before + self.size + self.after - self.dilation * (self.kernel - 1) - 1

    @property
    def positions(self) -> int:
        return self.room // self.stride + 1

    def ending_after(self, positions: int) -> _Window:
        return self._replace(after=self.after + (positions - 1) * self.stride - self.room)

    def with_pad_type(self, pad_type: str) -> _Window:
        if pad_type == "not_set":
            return self
        if self.dilation != 1 or (pad_type == "valid" and (self.before or self.after)):
            raise refusal(f"With {pad_type!r}, PopART's shapes ignore dilation and padding.")
        if pad_type == "valid":
            return self
        bare = self._replace(before=0, after=0)
        total = bare.ending_after(math.ceil(self.size / self.stride)).after
        smaller = int(total / 2)
        before = smaller if pad_type == "same_upper" else total - smaller
        return self._replace(before=before, after=total - before)


def _windows(
    t: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    pad_type: str,
) -> list[_Window]:
    """`padding` lists what goes before every axis, and then what goes after."""
    if pad_type not in _PAD_TYPES:
        raise refusal(f"The pad type is one of {_PAD_TYPES}, not {pad_type!r}.", ValueError)
    axes = _field_rank(t, kernel)
    columns = (t.shape[2:], kernel, stride, dilation, padding[:axes], padding[axes:])
    return [_Window(*row).with_pad_type(pad_type) for row in zip(*columns)]


def _field_rank(t: Tensor, kernel: Sequence[int]) -> int:
    if t.rank < 3 or len(kernel) != t.rank - 2:
        raise refusal(f"A kernel of {tuple(kernel)} does not have the rank of the field of {t}.")
    return t.rank - 2


def _result(t: Tensor, channels: int, windows: Sequence[_Window]) -> TensorSpec:
    if any(window.room < 0 for window in windows):
        raise refusal(f"The kernel is larger than the padded field of {t}.")
    return TensorSpec((t.shape[0], channels, *(w.positions for w in windows)), t.dtype)


def _pad(x: torch.Tensor, windows: Sequence[_Window], value: float = 0.0) -> torch.Tensor:
    return functional.pad(
        x, [n for w in reversed(windows) for n in (w.before, w.after)], value=value
    )


def _unpad(x: torch.Tensor, windows: Sequence[_Window]) -> torch.Tensor:
    return functional.pad(x, [-n for w in reversed(windows) for n in (w.before, w.after)])


def _exactly(name: str, values: Sequence[int], count: int, default: int) -> list[int]:
    if len(values) not in (0, count):
        raise refusal(f"This convolution needs {count} numbers as its {name}, not {values}.")
    return list(values) or [default] * count


def _resized(values: Sequence[int] | None, count: int, default: int) -> list[int]:
    """All but `conv` take a list of any length, and cut it or fill it up."""
    return [*(values or ()), *[default] * count][:count]


def _check_convolution(
    kind: str, t: Tensor, weight: Tensor, groups: int, partials_types: Sequence[str] | None
) -> int:
    check_same_dtype(kind, t, weight)
    check_floats(kind, t)
    if groups < 1 or weight.shape[0] % groups:
        raise refusal(f"{kind} cannot divide {weight} into {groups} group(s).")
    partials = partials_types or [t.ir._options.convolutionOptions.get("partialsType", "float")]
    if partials[0] != "float":
        raise not_emulated(f"A convolution with {partials[0]!r} partials")
    return _field_rank(t, weight.shape[2:])


def conv(
    t: Tensor,
    weight: Tensor,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0, 0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
    pad_type: str = "not_set",
    available_memory_proportions: list[float] | None = None,
    partials_types: list[str] | None = None,
    enable_conv_dithering: list[int] | None = None,
) -> Tensor:
    """Convolve without a bias. The defaults suit two axes only."""
    axes = _check_convolution("conv", t, weight, groups, partials_types)
    if t.shape[1] != groups * weight.shape[1]:
        raise refusal(f"{weight} in {groups} group(s) does not fit the channels of {t}.")
    strides, dilations = (
        _exactly("stride", stride, axes, 1),
        _exactly("dilation", dilation, axes, 1),
    )
    pads = _exactly("padding", padding, 2 * axes, 0)
    if min(pads) < 0:
        raise refusal(f"conv cannot take the negative padding {padding}: slice the input.")
    windows = _windows(t, weight.shape[2:], strides, pads, dilations, pad_type)
    settings = (strides, [0] * axes, dilations, False, [0] * axes, groups)

    def backward(which: int, grad: torch.Tensor, x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        wanted = [index == which for index in range(3)]
        results = torch.ops.aten.convolution_backward(
            grad, _pad(x, windows), w, None, *settings, wanted
        )
        return results[which]

    def input_gradient(grad: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return _unpad(backward(0, grad, torch.zeros(t.shape), w), windows)

    result = _result(t, weight.shape[0], windows)
    return compute(
        "conv",
        lambda x, w: torch.convolution(_pad(x, windows), w, None, *settings),
        [t, weight],
        result,
        [
            Gradient(input_gradient, (weight,)),
            Gradient(lambda grad, x: backward(1, grad, x, torch.zeros(weight.shape)), (t,)),
        ],
        tuning=(available_memory_proportions, enable_conv_dithering),
        product=Product(2 * math.prod(result.shape) * math.prod(weight.shape[1:])),
    )


def conv_transpose(
    t: Tensor,
    weight: Tensor,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0, 0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
    pad_type: str = "not_set",
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    available_memory_proportions: list[float] | None = None,
    partials_types: list[str] | None = None,
    enable_conv_dithering: list[int] | None = None,
) -> Tensor:
    """This has no gradient: it becomes a `conv` only in the Session, after `autodiff` has run."""
    axes = _check_convolution("conv_transpose", t, weight, groups, partials_types)
    if t.shape[1] != weight.shape[0]:
        raise refusal(f"{weight} does not fit the channels of {t}.")
    ones = [1] * axes
    if _resized(dilation, axes, 1) != ones:
        raise refusal("conv_transpose takes no dilation.")
    if output_shape or pad_type != "not_set":
        raise not_emulated("conv_transpose with an output_shape or a pad_type")
    strides, pads = _resized(stride, axes, 1), _resized(padding, 2 * axes, 0)
    extras = _resized(output_padding, axes, 0)
    # These are the windows of the convolution that leads from the result back to `t`.
    windows = [
        w._replace(after=w.after - extra)
        for w, extra in zip(_windows(t, weight.shape[2:], strides, pads, ones, pad_type), extras)
    ]
    field = [(w.size - 1) * w.stride + w.kernel - w.before - w.after for w in windows]
    if min(field) < 1:
        raise refusal(f"The padding {padding} leaves nothing of the result for {t}.")
    settings = (strides, [0] * axes, ones, True, [0] * axes, groups)
    return compute(
        "conv_transpose",
        lambda x, w: _unpad(torch.convolution(x, w, None, *settings), windows),
        [t, weight],
        TensorSpec((t.shape[0], weight.shape[1] * groups, *field), t.dtype),
        tuning=(available_memory_proportions, enable_conv_dithering),
        product=Product(2 * t.nelms * math.prod(weight.shape[1:])),
    )


def _pool_windows(
    t: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] | None,
    padding: Sequence[int] | None,
    auto_pad: str | None,
    ceil_mode: bool,
) -> list[_Window]:
    """The stride is 1 unless given, where torch's is the kernel's size."""
    axes = _field_rank(t, kernel_size)
    strides, pads = _resized(stride, axes, 1), _resized(padding, 2 * axes, 0)
    windows = _windows(t, kernel_size, strides, pads, [1] * axes, auto_pad or "not_set")
    if ceil_mode and auto_pad in (None, "not_set"):
        windows = [w.ending_after(math.ceil(w.room / w.stride) + 1) for w in windows]
    for w in windows:
        if w.before >= w.kernel or (w.positions - 1) * w.stride >= w.before + w.size:
            raise refusal(f"A window over {t} would hold nothing but padding.")
    return windows


def _check_pool(
    kind: str, t: Tensor, out_pads: Sequence[int] | None, *dilations: Sequence[int] | None
) -> None:
    check_floats(kind, t)
    if any(out_pads or ()) or any(step != 1 for steps in dilations for step in steps or ()):
        raise refusal(f"{kind} counts dilation and out_pads in its shape, but cannot compute them.")


def _taps(padded: torch.Tensor, windows: Sequence[_Window]) -> Iterator[torch.Tensor]:
    """Yield, for each place in the kernel, a view of the elements that it meets."""
    for starts in itertools.product(*(range(w.kernel) for w in windows)):
        slices = (
            slice(start, start + (w.positions - 1) * w.stride + 1, w.stride)
            for start, w in zip(starts, windows)
        )
        yield padded[(*[slice(None)] * (padded.ndim - len(windows)), *slices)]


def average_pool(
    t: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] | None = None,
    padding: Sequence[int] | None = None,
    out_pads: Sequence[int] | None = None,
    dilation: Sequence[int] | None = None,
    in_dilations: Sequence[int] | None = None,
    auto_pad: str | None = "not_set",
    ceil_mode: bool = False,
) -> Tensor:
    """Padding is left out of each mean, where torch counts it by default."""
    _check_pool("average_pool", t, out_pads, dilation, in_dilations)
    windows = _pool_windows(t, kernel_size, stride, padding, auto_pad, ceil_mode)

    def total(x: torch.Tensor) -> torch.Tensor:
        return torch.stack(list(_taps(_pad(x, windows), windows))).sum(0)

    def gradient(grad: torch.Tensor, x: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        result = _pad(torch.zeros_like(x), windows)
        share = grad / total(torch.ones(t.shape[2:]))
        for tap in _taps(result, windows):
            tap += share
        return _unpad(result, windows)

    return compute(
        "average_pool",
        lambda x: total(x) / total(torch.ones(t.shape[2:])),
        [t],
        _result(t, t.shape[1], windows),
        [Gradient(gradient, (t, OUTPUT))],
    )


def max_pool(
    t: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] | None = None,
    padding: Sequence[int] | None = None,
    out_pads: Sequence[int] | None = None,
    dilation: Sequence[int] | None = None,
    in_dilations: Sequence[int] | None = None,
    auto_pad: str | None = "not_set",
    ceil_mode: bool = False,
    storage_order: str = "row",
) -> Tensor:
    """Tied elements each get the whole gradient, where torch gives it to the first."""
    _check_pool("max_pool", t, out_pads, dilation, in_dilations)
    if storage_order == "column":
        raise refusal("max_pool takes only the storage order 'row'.")
    windows = _pool_windows(t, kernel_size, stride, padding, auto_pad, ceil_mode)

    def taps(x: torch.Tensor) -> list[torch.Tensor]:
        return list(_taps(_pad(x, windows, -math.inf), windows))

    def gradient(grad: torch.Tensor, x: torch.Tensor, largest: torch.Tensor) -> torch.Tensor:
        result = _pad(torch.zeros_like(x), windows)
        for tap, values in zip(_taps(result, windows), taps(x)):
            tap += torch.where(values == largest, grad, 0.0)
        return _unpad(result, windows)

    return compute(
        "max_pool",
        lambda x: torch.stack(taps(x)).amax(0),
        [t],
        _result(t, t.shape[1], windows),
        [Gradient(gradient, (t, OUTPUT))],
    )
