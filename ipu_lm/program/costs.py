"""What each stage of a graph costs, found by running one filler row through weights of zero."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Callable, Hashable, Iterable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from graphs import Graph

# Writing an element is bound by memory, and is taken to last as long as this many operations.
_OPERATIONS_PER_ELEMENT = 32
_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm"}


@dataclass(frozen=True)
class Cost:
    """One row's forward pass through a stage. Sizes count floating-point elements."""

    flops: int  # in products of matrices
    written: int  # by all operations
    largest: int  # result of any one operation
    saved: int  # for the backward pass, apart from dropout
    dropped: int  # that pass through dropout
    output: int  # handed to the next stage

    @property
    def work(self) -> int:
        """A stand-in for time."""
        return self.flops + _OPERATIONS_PER_ELEMENT * self.written


@dataclass(frozen=True)
class Parameters:
    """Elements in a set of parameters, with a tied one counted once."""

    total: int
    trainable: int
    largest: int  # of the trainable ones


class GraphCosts:
    """The cost and the parameters of each stage. The graph may be on the meta device."""

    def __init__(self, graph: Graph) -> None:
        self.names = graph.stage_names
        self.stages = _measure_stages(graph)
        self.reads = [set(graph.stage_parameters(i).values()) for i in range(len(self.names))]
        self.recurrent = any(isinstance(module, nn.RNNBase) for module in graph.modules())
        self._tensors = dict(graph.named_parameters())
        self._counted: dict[tuple[range, ...], Parameters] = {}

    @property
    def layers(self) -> int:
        """The stages between the embeddings and the head."""
        return max(0, len(self.names) - 2)

    def names_read(self, stages: Iterable[int]) -> set[str]:
        return set().union(*(self.reads[stage] for stage in stages))

    def parameters(self, *blocks: range) -> Parameters:
        if blocks not in self._counted:
            names = self.names_read(stage for block in blocks for stage in block)
            tensors = [self._tensors[name] for name in names]
            trainable = [tensor.numel() for tensor in tensors if tensor.requires_grad]
            total = sum(tensor.numel() for tensor in tensors)
            self._counted[blocks] = Parameters(total, sum(trainable), max(trainable, default=0))
        return self._counted[blocks]

    def work(self, stages: range) -> int:
        return sum(self.stages[stage].work for stage in stages)


@torch.inference_mode(False)
def _measure_stages(graph: Graph) -> list[Cost]:
    # Meta tensors would do too, but their kernels take seconds to import. Here all parameters view
    # one array, whose pages the system never maps, since nothing writes to them.
    largest = max((tensor.numel() for tensor in graph.parameters()), default=0)
    zeros = torch.from_numpy(np.zeros(largest, np.float32))

    def stand_in(name: str, tensor: Tensor) -> Tensor:
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        if name in parameters:
            return zeros[: tensor.numel()].view(tensor.shape).to(dtype)
        if tensor.is_meta:
            return torch.zeros(tensor.shape, dtype=dtype)
        return tensor.to("cpu", dtype, copy=True)

    parameters = dict(graph.named_parameters())
    measured: dict[Hashable, tuple[Cost, Any]] = {}
    costs, result = [], None
    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        model = graph.copy_with(stand_in).eval()
        row = {name: torch.zeros(1, *s.shape, dtype=s.dtype) for name, s in graph.inputs.items()}
        for index, stage in enumerate(model.stages):
            key = (_structure(stage), *(tensor.shape for tensor in _tensors_in(result)))
            if key not in measured:
                meter = _Meter(_address(zeros))
                measured[key] = meter.measure(model.run_stage, index, result, row)
            cost, result = measured[key]
            costs.append(cost)
    return costs


def _structure(stage: nn.Module) -> Hashable:
    """Equal for stages that differ only in their weights' values."""
    options = tuple(
        (type(module), *(item for item in vars(module).items() if np.isscalar(item[1])))
        for module in stage.modules()
    )
    return options, tuple((tensor.shape, tensor.requires_grad) for tensor in stage.parameters())


class _Meter(TorchFunctionMode):
    """Watches the torch calls of one stage."""

    def __init__(self, weights_address: int) -> None:
        super().__init__()
        self._weights_address = weights_address
        self._saved: dict[int, Tensor] = {}
        self._flops = self._written = self._largest = self._dropped = 0

    def measure(self, run: Callable[..., Any], *arguments: Any) -> tuple[Cost, Any]:
        saving = torch.autograd.graph.saved_tensors_hooks(self._save, lambda tensor: tensor)
        with torch.enable_grad(), saving, self:
            result = run(*arguments)
        saved = sum(_storage_elements(tensor) for tensor in self._saved.values())
        output = sum(tensor.numel() for tensor in _tensors_in(result))
        self._saved.clear()
        cost = Cost(self._flops, self._written, self._largest, saved, self._dropped, output)
        return cost, result

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        outputs = list(_tensors_in(result))
        inputs = list(_tensors_in([args, kwargs]))
        name = getattr(func, "__name__", "")
        if name == "dropout" and kwargs.get("p", 1):
            self._dropped += inputs[0].numel()
        known = {_address(tensor) for tensor in inputs}
        for output in outputs:
            if _address(output) not in known:
                self._written += output.numel()
                self._largest = max(self._largest, output.numel())
        if outputs and _address(outputs[0]) not in known:
            self._flops += self._product_flops(name, inputs, outputs[0])
        return result

    def _product_flops(self, name: str, inputs: list[Tensor], output: Tensor) -> int:
        if name in _PRODUCTS:
            return 2 * output.numel() * inputs[0].shape[-1]
        if name == "scaled_dot_product_attention":
            return 4 * output.numel() * inputs[1].shape[-2]
        if name.startswith("conv"):
            return 2 * output.numel() * math.prod(inputs[1].shape[1:])
        if name == "linear" or name.startswith(("lstm", "gru", "rnn", "multi_head")):
            # Each matrix meets each position once.
            weights = [t for t in inputs if t.ndim == 2 and _address(t) == self._weights_address]
            return 2 * math.prod(output.shape[:-1]) * sum(weight.numel() for weight in weights)
        return 0

    def _save(self, tensor: Tensor) -> Tensor:
        if _address(tensor) != self._weights_address:
            self._saved[_address(tensor)] = tensor
        return tensor.detach()


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _storage_elements(tensor: Tensor) -> int:
    """A view keeps its whole storage alive. Other types count by their share of a float's bytes."""
    return tensor.untyped_storage().nbytes() // 4


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (Mapping, tuple, list)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
