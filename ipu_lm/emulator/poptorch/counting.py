"""Works out those counters of a PopTorch program that its traced forward pass decides.

PopART chooses what to recompute, stash, shard and offload, so the rest are left uncounted.
"""

from __future__ import annotations

import math
from typing import Collection, Iterable

import torch

from ipu_lm.emulator.counters import Counters

from .enums import OutputMode
from .graph import Graph, Node
from .options import Options

# Where the two factors stand among an operator's tensors.
_FIRST_FACTOR = {
    **dict.fromkeys(("bmm", "linear", "matmul", "mm", "mv", "dot"), 0),
    **dict.fromkeys(("conv2d", "convolution", "_convolution"), 0),
    **dict.fromkeys(("addmm", "addmv", "baddbmm"), 1),
}
_WITHOUT_A_FORMULA = {"bilinear", "einsum", "gru", "lstm", "rnn_relu", "rnn_tanh", "tensordot"}


def count(graph: Graph, options: Options, loss: int | None, trained: Collection[str]) -> Counters:
    """Return the counters of one call. An inference model has no loss."""
    micro_batches = options._micro_batches // options.replication_factor
    periods = {OutputMode.All: 1, OutputMode.Final: micro_batches, OutputMode.Sum: micro_batches}
    returns = micro_batches // (periods.get(options.output_mode) or options.output_return_period)
    outputs = [number for number in graph.outputs if number not in graph.constants]
    half = single = None
    if not any(node.name in _WITHOUT_A_FORMULA for node in graph.nodes):
        half, single = (micro_batches * flops for flops in _flops(graph, options, loss, trained))
    return Counters(
        f"PopTorch {'inference' if loss is None else 'training'} model",
        bytes_from_host=micro_batches * _size(graph, graph.inputs),
        bytes_to_host=returns * _size(graph, outputs),
        flops_with_half_partials=half,
        flops_with_float_partials=single,
    )


def _size(graph: Graph, numbers: Iterable[int]) -> int:
    types = (graph.types[number] for number in numbers)
    return sum(math.prod(t.shape) * torch.empty(0, dtype=t.dtype).element_size() for t in types)


def _flops(
    graph: Graph, options: Options, loss: int | None, trained: Collection[str]
) -> tuple[int, int]:
    """Return a micro-batch's FLOPs with float16 partials, and those with float32 partials."""
    differentiated = _differentiated(graph, loss, trained)
    popart = options._Popart.options
    of_products = popart.get("partialsTypeMatMuls")
    of_convolutions = popart.get("convolutionOptions", {}).get("partialsType")
    half = single = 0
    for node in graph.nodes:
        if node.name in _FIRST_FACTOR:
            factors = node.operands[_FIRST_FACTOR[node.name] :][:2]
            # The gradient of each factor is a product of the same size.
            gradients = differentiated.intersection(factors)
            products = 1 + len(gradients) if differentiated.intersection(node.results) else 1
            flops = 2 * products * _multiplications(graph, node, factors)
            is_half = graph.types[factors[0]].dtype == torch.float16
            if is_half and (of_convolutions if "conv" in node.name else of_products) == "half":
                half += flops
            else:
                single += flops
    return half, single


def _multiplications(graph: Graph, node: Node, factors: list[int]) -> int:
    left, right = (graph.types[number].shape for number in factors)
    result = next(iter(node.results.values())).shape
    if "conv" not in node.name:
        return math.prod(result) * left[-1]
    transposed = node.name != "conv2d" and node.args[6]
    return math.prod(left if transposed else result) * math.prod(right[1:])


def _differentiated(graph: Graph, loss: int | None, trained: Collection[str]) -> set[int]:
    """Return the values that lie between a trained weight and the loss."""
    nodes = [node for node in graph.nodes if node.name != "detach"]
    after_weights, before_loss = {graph.variables[name] for name in trained}, {loss}
    for node in nodes:
        if after_weights.intersection(node.operands):
            after_weights.update(n for n, t in node.results.items() if t.dtype.is_floating_point)
    for node in reversed(nodes):
        if before_loss.intersection(node.results):
            before_loss.update(node.operands)
    return after_weights & before_loss
