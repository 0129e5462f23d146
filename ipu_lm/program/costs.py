"""What each stage of a graph costs, found by running one filler row through weights of zero."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any, Callable, Hashable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from graphs import Graph
from ipu_lm.program.program import Block, Layout

BACKWARD_COST = 2  # in forward passes: one product for the input's gradient, one for the weight's
# Writing an element is bound by memory, and is taken to last as long as this many operations.
_OPERATIONS_PER_ELEMENT = 32
# The products of matrices, each with the position of its left operand.
_PRODUCTS = {"matmul": 0, "mm": 0, "bmm": 0, "mv": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}


@dataclass(frozen=True)
class Cost:
    """One row's forward pass through a stage. Sizes count floating-point elements."""

    flops: int  # in products of matrices
    written: int  # by all operations
    largest: int  # result of any one operation
    saved: int  # for the backward pass, apart from dropout
    dropped: int  # that pass through dropout
    output: int  # handed to the next stage
    other_output: int  # in bytes: the integers and bools that are handed on too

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
        self.reads = [tuple(graph.stage_parameters(i).values()) for i in range(len(self.names))]
        self.recurrent = any(isinstance(module, nn.RNNBase) for module in graph.modules())
        self._tensors = dict(graph.named_parameters())
        self._trainable = {name for name, tensor in self._tensors.items() if tensor.requires_grad}
        self._counted: dict[tuple[range, ...], Parameters] = {}

    @property
    def layers(self) -> int:
        """The stages between the embeddings and the head."""
        return max(0, len(self.names) - 2)

    @property
    def first_trained(self) -> int:
        """The first stage that reads a trainable parameter, or else the last."""
        trained = (i for i, names in enumerate(self.reads) if self._trainable.intersection(names))
        return next(trained, len(self.reads) - 1)

    def blocks(self, sizes: Sequence[int], devices: Sequence[int]) -> tuple[Block, ...]:
        """Cut the graph into blocks of `sizes` stages, placed on `devices`."""
        untaken = {device: set(self._trainable) for device in devices}
        blocks = []
        for size, stop, device in zip(sizes, itertools.accumulate(sizes), devices):
            stages = range(stop - size, stop)
            parameters = tuple(dict.fromkeys(name for i in stages for name in self.reads[i]))
            updates = tuple(name for name in parameters if name in untaken[device])
            untaken[device].difference_update(updates)
            first, last = self.names[stages[0]], self.names[stages[-1]]
            name = first if size == 1 else f"{first}..{last}"
            blocks.append(Block(name, stages, device, parameters, updates))
        return tuple(blocks)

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

    def step_work(self, layout: Layout, blocks: Mapping[int, range]) -> int:
        """What one row costs, there and back, in blocks that are given by their positions."""
        return sum(
            self.work(stages)
            + self.work(layout.differentiated(stages)) * (BACKWARD_COST + layout.recomputes(block))
            for block, stages in blocks.items()
        )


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
            given = [(each.shape, each.dtype, each.requires_grad) for each in _tensors_in(result)]
            key = (_structure(stage), *given)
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
        outputs = list(_tensors_in(result))
        floats = sum(each.numel() for each in outputs if each.is_floating_point())
        others = sum(t.numel() * t.element_size() for t in outputs if not t.is_floating_point())
        self._saved.clear()
        cost = Cost(self._flops, self._written, self._largest, saved, self._dropped, floats, others)
        return cost, result

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        outputs = list(_tensors_in(result))
        inputs = list(_tensors_in([args, kwargs]))
        # An operator's overload, such as `addmm.default`, counts as the function of that name.
        name = getattr(func, "__name__", "").partition(".")[0].strip("_")
        if name == "dropout" and kwargs.get("p", 1):
            self._dropped += inputs[0].numel()
        known = {_address(tensor) for tensor in inputs}
        for output in outputs:
            if _address(output) not in known:
                self._written += output.numel()
                self._largest = max(self._largest, output.numel())
        if outputs and _address(outputs[0]) not in known:
            self._flops += self._product_flops(name, args, inputs, outputs[0])
        return result

    def _product_flops(self, name: str, args: Any, inputs: list[Tensor], output: Tensor) -> int:
        """Count two for each multiplication. torch 2.0 has no FlopCounterMode to do so."""
        if name in _PRODUCTS:
            return 2 * output.numel() * inputs[_PRODUCTS[name]].shape[-1]
        if name == "einsum" and isinstance(args[0], str) and len(inputs) > 1:
            return 2 * output.numel() * _summed_size(args[0], inputs)
        if name.startswith("scaled_dot_product"):
            query, key, value = inputs[:3]
            scores = math.prod(query.shape[:-1]) * key.shape[-2]
            return 2 * scores * (query.shape[-1] + value.shape[-1])
        if name.startswith("conv") and len(inputs) > 1:
            transposed = "transpose" in name or (name == "convolution" and args[6])
            return (
                2 * (inputs[0] if transposed else output).numel() * math.prod(inputs[1].shape[1:])
            )
        if name == "linear":
            return 2 * output.numel() * inputs[0].shape[-1]
        if name.startswith(("lstm", "gru", "rnn", "multi_head")):
            # Each matrix meets each position once.
            weights = [t for t in inputs if t.ndim == 2 and _address(t) == self._weights_address]
            attention = 4 * output.numel() * len(inputs[1]) if name.startswith("multi_head") else 0
            return attention + 2 * math.prod(output.shape[:-1]) * sum(map(Tensor.numel, weights))
        return 0

    def _save(self, tensor: Tensor) -> Tensor:
        if _address(tensor) != self._weights_address:
            self._saved[_address(tensor)] = tensor
        return tensor.detach()


def _summed_size(equation: str, operands: Sequence[Tensor]) -> int:
    """How many products an einsum adds up for each element of its result."""
    given, arrow, kept = equation.replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    for letters, operand in zip(given.split(","), operands):
        front, _, back = letters.partition("...")
        sizes.update([*zip(front, operand.shape), *zip(back[::-1], operand.shape[::-1])])
    summed = [each for each in sizes if (each not in kept if arrow else given.count(each) > 1)]
    return math.prod(sizes[letter] for letter in summed)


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
