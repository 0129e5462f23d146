"""Faster stand-ins for leaf modules. Each is a subclass, tested against its parent."""

from __future__ import annotations

from typing import Dict, Type

from torch import nn

from graphs.attention import PackedAttention
from graphs.encoder import EncoderLayer
from graphs.lstm import LstmLayer, MaxPooling
from graphs.pretraining import TokenPredictor
from ipu_lm.backends.torch.kernels.accumulating import AccumulatingEmbedding, AccumulatingLinear
from ipu_lm.backends.torch.kernels.attention import PerExampleAttention
from ipu_lm.backends.torch.kernels.batched_attention import BatchedAttention
from ipu_lm.backends.torch.kernels.dropout import RawBitsDropout
from ipu_lm.backends.torch.kernels.lstm import CutLstmLayer, CutMaxPooling
from ipu_lm.backends.torch.kernels.native import library
from ipu_lm.backends.torch.kernels.native.attention import NativeAttention
from ipu_lm.backends.torch.kernels.native.encoder import NativeEncoderLayer
from ipu_lm.backends.torch.kernels.token_predictor import LabelledTokenPredictor

Kernels = Dict[Type[nn.Module], Type[nn.Module]]

CPU_KERNELS: Kernels = {
    nn.Dropout: RawBitsDropout,
    nn.Embedding: AccumulatingEmbedding,
    nn.Linear: AccumulatingLinear,
    PackedAttention: PerExampleAttention,
    TokenPredictor: LabelledTokenPredictor,
    LstmLayer: CutLstmLayer,
    MaxPooling: CutMaxPooling,
}
NATIVE_KERNELS: Kernels = {PackedAttention: NativeAttention, EncoderLayer: NativeEncoderLayer}
CUDA_KERNELS: Kernels = {PackedAttention: BatchedAttention}


def best_cpu_kernels() -> Kernels:
    return {**CPU_KERNELS, **NATIVE_KERNELS} if library.load() else CPU_KERNELS


def substitute_kernels(model: nn.Module, kernels: Kernels) -> None:
    """Change modules in place. A user's subclass of a leaf keeps its own definition."""
    for module in model.modules():
        module.__class__ = kernels.get(type(module), type(module))
