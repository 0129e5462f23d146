"""Faster forms of small modules for a CPU, written in torch and NumPy."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from graphs.lstm import LstmLayer, MaxPooling
from graphs.pretraining import TokenPredictor
from ipu_lm.backends.torch.deferral import weight_gradient_runner


def is_plain(module: nn.Module) -> bool:
    """Whether calling a module does just what its class does, with all of its usual parameters."""
    hooks = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )
    is_whole = all(parameter is not None for parameter in module._parameters.values())
    return is_whole and not any(hooks) and "forward" not in vars(module)


def _has_accumulator(weight: Tensor) -> bool:
    return torch.is_grad_enabled() and weight.is_leaf and weight.grad is not None


class _Linear(torch.autograd.Function):
    """A linear layer whose backward pass adds to the weight's `.grad` itself."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.accumulator = weight.grad  # Under checkpointing, a saved tensor comes back without it.
        ctx.run = weight_gradient_runner()
        outputs = inputs.new_empty(*inputs.shape[:-1], len(weight))
        rows, out = inputs.reshape(-1, weight.shape[1]), outputs.view(-1, len(weight))
        if bias is None:
            torch.mm(rows, weight.t(), out=out)
        else:
            torch.addmm(bias, rows, weight.t(), out=out)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        for_inputs, _, for_bias = ctx.needs_input_grad
        rows = gradient.reshape(-1, len(weight))
        accumulator = ctx.accumulator
        ctx.run(lambda: accumulator.addmm_(rows.t(), inputs.reshape(-1, weight.shape[1])))
        return (
            (rows @ weight).view(inputs.shape) if for_inputs else None,
            None,
            rows.sum(0) if for_bias else None,
        )


class _Embedding(torch.autograd.Function):
    """A lookup whose backward pass adds to the rows of the table's `.grad` itself."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.accumulator = weight.grad
        return functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        (ids,) = ctx.saved_tensors
        ctx.accumulator.index_add_(0, ids.reshape(-1).long(), gradient.reshape(ids.numel(), -1))
        return None, None


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    accumulates = _has_accumulator(weight) and inputs.dtype == weight.dtype
    return (_Linear.apply if accumulates else functional.linear)(inputs, weight, bias)


class AccumulatingLinear(nn.Linear):
    """Adds its weight's gradient straight into `.grad`, where autograd would allocate one first."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class AccumulatingEmbedding(nn.Embedding):
    """Adds to the rows of `.grad` that it used, where autograd would allocate a table of zeros."""

    def forward(self, input: Tensor) -> Tensor:
        plain = self.padding_idx is None and self.max_norm is None and not self.scale_grad_by_freq
        if plain and _has_accumulator(self.weight):
            return _Embedding.apply(input, self.weight)
        return super().forward(input)


_LEVELS = 2**16


class MaskSource:
    """Masks that torch's generator decides, so that seeding it replays them."""

    def __init__(self, probability: float) -> None:
        self._threshold = min(round(probability * _LEVELS), _LEVELS - 1)
        self._bits = np.random.SFC64(int(torch.randint(2**62, ())))
        self.scale = _LEVELS / (_LEVELS - self._threshold) if probability < 1 else 0.0

    def draw(self, shape: Sequence[int]) -> Tensor:
        """Bytes that are 1 for each element to keep. One 64-bit word decides four."""
        count = math.prod(shape)
        draws = self._bits.random_raw(-(-count // 4)).view(np.uint16)[:count]
        return torch.from_numpy((draws >= self._threshold).view(np.uint8)).view(*shape)


def masked(values: Tensor, keep: Tensor) -> Tensor:
    return keep.to(values.dtype).mul_(values)


class _Dropout(torch.autograd.Function):
    """Dropout that keeps its mask as a byte for each element."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, probability: float) -> Tensor:
        source = MaskSource(probability)
        keep = source.draw(values.shape)
        ctx.save_for_backward(keep)
        ctx.scale = source.scale
        return masked(values, keep).mul_(source.scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return masked(gradient, *ctx.saved_tensors).mul_(ctx.scale), None


class RawBitsDropout(nn.Dropout):
    """Dropout from raw random bits, which are several times cheaper than torch's CPU samples."""

    def forward(self, input: Tensor) -> Tensor:
        return _Dropout.apply(input, self.p) if self.training and self.p else input


# oneDNN builds and keeps a kernel for each length that it meets.
_LENGTH_MULTIPLE = 8


def _cut(hidden: Tensor, lengths: Tensor) -> Tensor:
    longest = max(1, int(lengths.max()))
    return hidden[:, : longest + -longest % _LENGTH_MULTIPLE]


class CutLstmLayer(LstmLayer):
    """An LSTM layer that stops at the end of a micro-batch's longest text.

    On rows sorted by length little padding is left, and the LSTM stays on oneDNN's fused kernel,
    which a `PackedSequence` would leave.
    """

    def forward(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        outputs = super().forward(_cut(hidden, lengths), lengths)
        return functional.pad(outputs, (0, 0, 0, hidden.shape[1] - outputs.shape[1]))


class CutMaxPooling(MaxPooling):
    """Max pooling that stops at the end of a micro-batch's longest text."""

    def forward(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        return super().forward(_cut(hidden, lengths), lengths)


class LabelledTokenPredictor(TokenPredictor):
    """The masked-LM head on the slots that hold a label, and no others."""

    def forward(self, masked: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        rows, slots = weights.nonzero(as_tuple=True)
        labels, own_weights = ids[rows, slots].long(), weights[rows, slots]
        logits = self.logits(masked[rows, slots]).float()
        losses = functional.cross_entropy(logits, labels, reduction="none")
        # NumPy's argmax is vectorised, and torch's is not.
        correct = torch.from_numpy(logits.detach().numpy().argmax(-1)) == labels
        zeros = weights.new_zeros(len(weights))
        return (
            zeros.index_add(0, rows, losses * own_weights),
            zeros.index_add(0, rows, correct * own_weights),
        )
