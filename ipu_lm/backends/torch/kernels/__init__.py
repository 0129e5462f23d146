"""Faster forms of torch's functions and of our operations, each tested against its original."""

from __future__ import annotations

from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from graphs import operations
from graphs.lstm import LstmLayer, MaxPooling
from graphs.operations import Kernels as Table
from graphs.pretraining import TokenPredictor
from ipu_lm.backends.torch.kernels import (
    attention,
    cuda,
    layers,
    library,
    linear,
    lookalikes,
    losses,
    rows,
)
from ipu_lm.backends.torch.kernels.gradients import BACKWARD_FUNCTIONS, call_inside


@dataclass(frozen=True)
class Kernels:
    """What stands in for `graphs`' operations, for torch's functions, and for modules."""

    operations: Table
    functions: Table = field(default_factory=dict)
    modules: Mapping[type[nn.Module], type[nn.Module]] = field(default_factory=dict)
    for_lookalikes: bool = False

    def substitute(self, model: nn.Module) -> None:
        """Change a model's modules in place. A subclass stays as it is."""
        for module in model.modules():
            module.__class__ = self.modules.get(type(module), type(module))
            if self.for_lookalikes:
                lookalikes.substitute(module)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Use the kernels inside. Backward passes need it too, since checkpointing recomputes."""
        functions = _Functions(self.functions) if self.functions else nullcontext()
        with operations.using(self.operations), functions:
            yield


def _unwatched(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Spare a kernel's many small calls the cost of `_Functions`."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return kernel(*args, **kwargs)

    return run


CUDA_KERNELS = Kernels(
    {
        operations.packed_attention: cuda.packed_attention,
        operations.linear_cross_entropy: losses.linear_cross_entropy,
    }
)
# These need no C compiler.
PORTABLE_KERNELS = Kernels(
    {
        operations.packed_attention: _unwatched(attention.packed_attention),
        operations.linear_cross_entropy: losses.linear_cross_entropy,
    },
    {
        functional.linear: linear.linear,
        **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), linear.matmul),
        torch.addmm: linear.addmm,
        functional.embedding: linear.embedding,
        functional.dropout: rows.dropout,
    },
    {
        TokenPredictor: layers.LabelledTokenPredictor,
        LstmLayer: layers.CutLstmLayer,
        MaxPooling: layers.CutMaxPooling,
    },
)
NATIVE_KERNELS = Kernels(
    {**PORTABLE_KERNELS.operations, operations.add_norm: _unwatched(rows.add_norm)},
    {
        **PORTABLE_KERNELS.functions,
        functional.gelu: rows.gelu,
        functional.scaled_dot_product_attention: attention.scaled_dot_product_attention,
    },
    PORTABLE_KERNELS.modules,
    for_lookalikes=True,
)


def best_cpu_kernels() -> Kernels:
    return NATIVE_KERNELS if library.load() else PORTABLE_KERNELS


class _Functions(TorchFunctionMode):
    """Sends calls of torch's functions to their kernels. It is off inside what it calls."""

    def __init__(self, kernels: Table) -> None:
        super().__init__()
        self._kernels = kernels

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kernel = kwargs or {}, self._kernels.get(func)
        if kernel and (result := kernel(*args, **kwargs)) is not NotImplemented:
            return result
        if func in BACKWARD_FUNCTIONS or func is functional.multi_head_attention_forward:
            return call_inside(self, func, args, kwargs)
        return func(*args, **kwargs)
