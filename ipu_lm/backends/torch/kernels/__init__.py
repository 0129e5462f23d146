"""Faster stand-ins for leaf modules. Each is a subclass, tested against its parent."""

from __future__ import annotations

from typing import Dict, Type

from torch import nn

from graphs.attention import PackedAttention
from graphs.encoder import EncoderLayer
from graphs.lstm import LstmLayer, MaxPooling
from graphs.pretraining import TokenPredictor
from ipu_lm.backends.torch.kernels import library
from ipu_lm.backends.torch.kernels.attention import BatchedAttention, PerExampleAttention
from ipu_lm.backends.torch.kernels.fused import NativeAttention, NativeEncoderLayer
from ipu_lm.backends.torch.kernels.layers import (
    AccumulatingEmbedding,
    AccumulatingLinear,
    CutLstmLayer,
    CutMaxPooling,
    LabelledTokenPredictor,
    RawBitsDropout,
    is_plain,
)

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
# The children whose work a module's kernel does itself, without calling them.
_FUSED_CHILDREN: dict[type[nn.Module], dict[str, type[nn.Module]]] = {
    PackedAttention: {"dropout": nn.Dropout},
    EncoderLayer: {
        **dict.fromkeys(("qkv", "attention_output", "intermediate", "output"), nn.Linear),
        **dict.fromkeys(("attention_norm", "output_norm"), nn.LayerNorm),
        "attention": PackedAttention,
        "dropout": nn.Dropout,
    },
}


def best_cpu_kernels() -> Kernels:
    return {**CPU_KERNELS, **NATIVE_KERNELS} if library.load() else CPU_KERNELS


def substitute_kernels(model: nn.Module, kernels: Kernels) -> None:
    """Change modules in place. A subclass, or a module with changed children, stays as it is."""
    for module in list(filter(_has_plain_children, model.modules())):
        module.__class__ = kernels.get(type(module), type(module))


def _has_plain_children(module: nn.Module) -> bool:
    for name, kind in _FUSED_CHILDREN.get(type(module), {}).items():
        child = module.get_submodule(name)
        if type(child) is not kind or not is_plain(child) or not _has_plain_children(child):
            return False
    return True
