"""Faster stand-ins for leaf modules. Each is a subclass, tested against its parent."""

from __future__ import annotations

from torch import nn

from graphs.attention import PackedAttention
from graphs.lstm import LstmLayer, MaxPooling
from graphs.pretraining import TokenPredictor
from ipu_lm.backends.torch.kernels.accumulating import AccumulatingEmbedding, AccumulatingLinear
from ipu_lm.backends.torch.kernels.attention import PerExampleAttention
from ipu_lm.backends.torch.kernels.batched_attention import BatchedAttention
from ipu_lm.backends.torch.kernels.dropout import RawBitsDropout
from ipu_lm.backends.torch.kernels.lstm import CutLstmLayer, CutMaxPooling
from ipu_lm.backends.torch.kernels.token_predictor import LabelledTokenPredictor

CPU_KERNELS: dict[type[nn.Module], type[nn.Module]] = {
    nn.Dropout: RawBitsDropout,
    nn.Embedding: AccumulatingEmbedding,
    nn.Linear: AccumulatingLinear,
    PackedAttention: PerExampleAttention,
    TokenPredictor: LabelledTokenPredictor,
    LstmLayer: CutLstmLayer,
    MaxPooling: CutMaxPooling,
}
CUDA_KERNELS: dict[type[nn.Module], type[nn.Module]] = {PackedAttention: BatchedAttention}


def substitute_kernels(model: nn.Module, kernels: dict[type[nn.Module], type[nn.Module]]) -> None:
    """Change modules in place. A user's subclass of a leaf keeps its own definition."""
    for module in model.modules():
        module.__class__ = kernels.get(type(module), type(module))
