"""What each stage of a graph costs, found by running one filler row through weights of zero."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, Callable, Hashable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from graphs import operations
from graphs.capture.recording import leaves, map_leaves
from graphs.capture.sliced_graph import SlicedGraph
from graphs.capture.stand_ins import run_operation, stand_ins
from graphs.capture.watching import OperationCalls
from graphs.graph import Graph, stage_structure
from ipu_lm.core.threads import borrowed_generator
from ipu_lm.program.program import Block, Layout

BACKWARD_COST = 2  # in forward passes: one product for the input's gradient, one for the weight's
# Writing an element is bound by memory, and is taken to last as long as this many operations.
OPERATIONS_PER_ELEMENT = 32
# The products of matrices, each with the position of its left operand.
_PRODUCTS = {"matmul": 0, "mm": 0, "bmm": 0, "mv": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
# What may overflow float16, so that a back end computes it and what follows in float32.
_WIDENING = {"pow", "square", "exp", "log", "sqrt", "rsqrt", "sum", "mean", "var", "cumsum"}


@dataclass(frozen=True)
class Cost:
    """One row's forward pass through a stage. Sizes count floating-point elements."""

    flops: int = 0  # in products of matrices
    weight_flops: int = 0  # those of `flops` in linear layers whose weights are trained
    frozen_flops: int = 0  # those in linear layers whose weights are not
    written: int = 0  # by all operations
    largest: int = 0  # result of any one operation
    saved: int = 0  # for the backward pass, apart from dropout
    widened: int = 0  # those of `saved` that come from a power or a sum, with no product since
    dropped: int = 0  # that pass through dropout
    scores: int = 0  # in calls of attention that keep none here, but may on another back end
    logits: int = 0  # that pass through a log-softmax
    output: int = 0  # handed to the next stage
    other_output: int = 0  # in bytes: the integers and bools that are handed on too

    @property
    def work(self) -> int:
        """An estimate of the time, in floating-point operations."""
        return self.flops + OPERATIONS_PER_ELEMENT * self.written

    @property
    def backward_work(self) -> int:
        return BACKWARD_COST * self.work - self.frozen_flops


@dataclass(frozen=True)
class Parameters:
    """Elements in a set of parameters, with a tied one counted once."""

    total: int
    trainable: int
    largest: int  # of the trainable ones


class GraphCosts:
    """The cost and the parameters of each stage. The graph may be on the meta device.

    `measured` holds what is known of stages already, and gains this graph's. `with_kernels`
    counts the operations of `graphs` as kernels compute them, and not as they are defined.
    """

    def __init__(
        self, graph: Graph, measured: dict[Hashable, Any] | None = None, with_kernels: bool = False
    ) -> None:
        self.graph, self.names = graph, graph.stage_names
        self.stages = _measure_stages(graph, {} if measured is None else measured, with_kernels)
        sliced = graph if isinstance(graph, SlicedGraph) else None
        self.slices: int = sliced.count if sliced else 1
        # Each stage's index before any was cut into slices.
        self.origins: Sequence[int] = sliced.origins if sliced else range(len(self.names))
        self.reads = [tuple(graph.stage_parameters(i).values()) for i in range(len(self.names))]
        self.recurrent = any(isinstance(module, nn.RNNBase) for module in graph.modules())
        self._tensors = dict(graph.named_parameters())
        self._trainable = {name for name, tensor in self._tensors.items() if tensor.requires_grad}
        self._counted: dict[tuple[range, ...], Parameters] = {}

    @property
    def layers(self) -> int:
        """The stages between the embeddings and the head."""
        return max(0, self.origins[-1] - 1)

    def with_slices(self, sizes: Sequence[int]) -> list[int]:
        """Convert the sizes of consecutive blocks from the stages of the unsliced graph to ours."""
        stops = [bisect.bisect_left(self.origins, stop) for stop in itertools.accumulate(sizes)]
        return [stop - start for start, stop in zip([0, *stops], stops)]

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
            begun = [self.origins[i] for i in stages if i and self.origins[i - 1] < self.origins[i]]
            layers = sum(origin <= self.layers for origin in begun)
            blocks.append(Block(name, stages, device, parameters, updates, layers))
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

    def backward_work(self, stages: range) -> int:
        return sum(self.stages[stage].backward_work for stage in stages)

    def step_work(self, layout: Layout, blocks: Mapping[int, range]) -> int:
        """What one row costs, there and back, in blocks that are given by their positions."""
        return sum(
            self.work(stages)
            + self.work(layout.differentiated(stages)) * layout.recomputes(block)
            + self.backward_work(layout.differentiated(stages))
            for block, stages in blocks.items()
        )


@torch.inference_mode(False)
def _measure_stages(graph: Graph, measured: dict[Hashable, Any], with_kernels: bool) -> list[Cost]:
    costs, result = [], None
    with torch.device("cpu"), borrowed_generator():
        model = graph.copy_with(stand_ins(graph, torch.float32)).eval()
        weights = {_address(tensor) for tensor in model.parameters()}
        row = {name: torch.zeros(1, *s.shape, dtype=s.dtype) for name, s in graph.inputs.items()}
        for index, stage in enumerate(model.stages):
            key = stage_structure(stage, result)
            if key not in measured:
                with torch.enable_grad():  # A stage may change its input in place.
                    previous = map_leaves(Tensor.clone, result, Tensor)
                meter = _Meter(weights)
                with operations.using(meter.kernels if with_kernels else {}):
                    measured[key] = meter.measure(model.run_stage, index, previous, row)
            cost, result = measured[key]
            costs.append(cost)
    return costs


class _Meter(TorchFunctionMode):
    """Watches the torch calls of one stage."""

    def __init__(self, weight_addresses: set[int]) -> None:
        super().__init__()
        self._weight_addresses = weight_addresses
        self._saved: dict[int, Tensor] = {}
        self._wide: dict[int, Tensor] = {}  # kept, so that no other tensor takes an address
        self._counts: Counter[str] = Counter()

    @property
    def kernels(self) -> operations.Kernels:
        """Stand-ins that keep what a back end's kernels keep."""
        return {
            operations.packed_attention: self._attention,
            operations.linear_cross_entropy: self._vocabulary_loss,
        }

    def _attention(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        key, value = (operations.repeat_heads(each, query.shape[1]) for each in (key, value))
        pairs = math.prod(query.shape[:-1]) * key.shape[2]
        self._counts["flops"] += 2 * pairs * (query.shape[3] + value.shape[3])
        for tensor in query, key, value:
            self._save(tensor)
        return value.transpose(1, 2).clone(memory_format=torch.contiguous_format).transpose(1, 2)

    def _vocabulary_loss(
        self, hidden: Tensor, head: nn.Module, labels: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        rows, counts, before = hidden.flatten(0, -2), self._counts, self._counts.copy()
        chunk = rows[: operations.POSITIONS_AT_ONCE]
        losses = functional.log_softmax(head(chunk).float(), -1)
        for kind in "flops", "frozen_flops":
            counts[kind] += (counts[kind] - before[kind]) * (len(rows) - len(chunk)) // len(chunk)
        return (rows.square().sum(-1) + losses.sum()).reshape(labels.shape)

    def measure(self, run: Callable[..., Any], *arguments: Any) -> tuple[Cost, Any]:
        saving = torch.autograd.graph.saved_tensors_hooks(self._save, lambda tensor: tensor)
        only_shapes = OperationCalls(functools.partial(run_operation, only_shape=True))
        with torch.enable_grad(), saving, only_shapes, self:
            result = run(*arguments)
        counts = self._counts
        for address, tensor in self._saved.items():
            counts["saved"] += _storage_elements(tensor)
            if address in self._wide:
                counts["widened"] += _storage_elements(tensor)
        for tensor in leaves(result, Tensor):
            if tensor.is_floating_point():
                counts["output"] += tensor.numel()
            else:
                counts["other_output"] += tensor.numel() * tensor.element_size()
        self._saved.clear()
        self._wide.clear()
        # Without its history, which would keep every activation alive.
        result = map_leaves(lambda t: t.detach().requires_grad_(t.requires_grad), result, Tensor)
        return Cost(**counts), result

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, counts, saved_before = kwargs or {}, self._counts, len(self._saved)
        result = func(*args, **kwargs)
        inputs = leaves([args, kwargs], Tensor)
        # An operator's overload, such as `addmm.default`, counts as the function of that name.
        name = getattr(func, "__name__", "").partition(".")[0].strip("_")
        if name == "dropout" and kwargs.get("p", 1):
            counts["dropped"] += inputs[0].numel()
        if name in ("cross_entropy", "log_softmax"):
            counts["logits"] += inputs[0].numel()
        if scores := _scores(name, args, inputs):
            saved = list(self._saved.values())[saved_before:]
            if any(each.grad_fn and "Softmax" in each.grad_fn.name() for each in saved):
                counts["largest"] = max(counts["largest"], scores)
            else:
                counts["scores"] += scores
        known = {_address(tensor) for tensor in inputs}
        made = [tensor for tensor in leaves(result, Tensor) if _address(tensor) not in known]
        flops = self._product_flops(name, args, inputs, made[0]) if made else 0
        counts["flops"] += flops
        if name in ("linear", "addmm", "mm") and (weights := list(filter(self._is_matrix, inputs))):
            is_trained = any(weight.requires_grad for weight in weights)
            counts["weight_flops" if is_trained else "frozen_flops"] += flops
        is_wide = name in _WIDENING or not (flops or "norm" in name or known.isdisjoint(self._wide))
        for tensor in made:
            counts["written"] += tensor.numel()
            counts["largest"] = max(counts["largest"], tensor.numel())
            if is_wide and tensor.requires_grad:
                self._wide[_address(tensor)] = tensor
        return result

    def _product_flops(self, name: str, args: Any, inputs: list[Tensor], output: Tensor) -> int:
        """Count two for each multiplication. torch 2.0 has no FlopCounterMode to do so."""
        if name in _PRODUCTS:
            return 2 * output.numel() * inputs[_PRODUCTS[name]].shape[-1]
        if name == "einsum" and isinstance(args[0], str) and len(inputs) > 1:
            return 2 * output.numel() * _summed_size(args[0], inputs)
        if name == "scaled_dot_product_attention":
            return 2 * _scores(name, args, inputs) * (inputs[0].shape[-1] + inputs[2].shape[-1])
        if name.startswith("conv") and len(inputs) > 1:
            transposed = "transpose" in name or (name == "convolution" and args[6])
            return (
                2 * (inputs[0] if transposed else output).numel() * math.prod(inputs[1].shape[1:])
            )
        if name == "linear":
            return 2 * output.numel() * inputs[0].shape[-1]
        if name.startswith(("lstm", "gru", "rnn", "multi_head")):
            # Each matrix meets each position once.
            weights = [t for t in inputs if t.ndim == 2 and _address(t) in self._weight_addresses]
            attention = 4 * output.numel() * len(inputs[1]) if name.startswith("multi_head") else 0
            return attention + 2 * math.prod(output.shape[:-1]) * sum(map(Tensor.numel, weights))
        return 0

    def _is_matrix(self, tensor: Tensor) -> bool:
        return _address(tensor) in self._weight_addresses and tensor.ndim == 2

    def _save(self, tensor: Tensor) -> Tensor:
        if _address(tensor) not in self._weight_addresses:
            self._saved[_address(tensor)] = tensor
        return tensor.detach()


def _scores(name: str, args: Any, inputs: Sequence[Tensor]) -> int:
    """The pairs of a query and a key in a call of attention."""
    if name == "scaled_dot_product_attention":
        return math.prod(inputs[0].shape[:-1]) * inputs[1].shape[-2]
    if name == "multi_head_attention_forward":
        return math.prod(inputs[0].shape[:-1]) * args[4] * len(inputs[1])
    return 0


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
    """Return the size in floats of a tensor's whole storage, which a view keeps alive."""
    return tensor.untyped_storage().nbytes() // 4
