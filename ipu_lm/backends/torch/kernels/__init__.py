"""Faster stand-ins for leaf modules. Each is a subclass, tested against its parent."""

from __future__ import annotations

from torch import nn

from graphs.attention import PackedAttention
from ipu_lm.backends.torch.kernels.accumulating import AccumulatingEmbedding, AccumulatingLinear
from ipu_lm.backends.torch.kernels.attention import PerExampleAttention
from ipu_lm.backends.torch.kernels.batched_attention import BatchedAttention
from ipu_lm.backends.torch.kernels.dropout import RawBitsDropout

CPU_KERNELS: dict[type[nn.Module], type[nn.Module]] = {
    nn.Dropout: RawBitsDropout,
    nn.Embedding: AccumulatingEmbedding,
    nn.Linear: AccumulatingLinear,
    PackedAttention: PerExampleAttention,
}
CUDA_KERNELS: dict[type[nn.Module], type[nn.Module]] = {PackedAttention: BatchedAttention}


def substitute_kernels(model: nn.Module, kernels: dict[type[nn.Module], type[nn.Module]]) -> None:
    """Change modules in place. A user's subclass of a leaf keeps its own definition."""
    for module in model.modules():
        module.__class__ = kernels.get(type(module), type(module))
