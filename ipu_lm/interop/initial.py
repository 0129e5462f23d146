"""Random starting weights."""

from __future__ import annotations

import hashlib
import math
import re
from typing import Callable, Iterable, Mapping

import torch
from torch import Tensor, nn

from graphs import Graph
from ipu_lm.core.state import LazyTensors

# Norms share no base class, in torch or in Transformers, but they do share this in their names.
_NORM = re.compile(r"Norm(?![a-z])")


def random_weights(
    graph: Graph, seed: int, initializer: str = "normal", deviation: float = 0.02
) -> Mapping[str, Tensor]:
    """Draw weights, by default as BERT does. Each depends on the seed and its own name alone."""
    shapes = {name: parameter.shape for name, parameter in graph.named_parameters()}
    modules = dict(graph.named_modules())  # A captured graph's `model` hides a child of that name.

    def draw(name: str) -> Tensor:
        module, _, leaf = name.rpartition(".")
        tensor = torch.zeros(shapes[name], dtype=torch.float32, device="cpu")
        if "bias" in leaf or leaf == "beta":
            return tensor
        if _is_norm(owner := modules[module]):
            return tensor if _adds_one_to_gain(owner, shapes[name]) else tensor.fill_(1.0)
        digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))
        if initializer == "truncated_normal":  # at two deviations
            bound = math.erf(math.sqrt(2))
            tensor.uniform_(-bound, bound, generator=generator)
            return tensor.erfinv_().mul_(math.sqrt(2) * deviation)
        if initializer == "xavier":
            outputs, inputs = tensor.shape
            matrices = 3 if module.endswith("qkv") else 1
            return tensor.normal_(
                0.0, (2 / (inputs + outputs / matrices)) ** 0.5, generator=generator
            )
        return tensor.normal_(0.0, deviation, generator=generator)

    return LazyTensors(shapes, draw)


def new_head_parameters(graph: Graph, is_stored: Callable[[str], bool]) -> list[str]:
    """List the parameters that may start at random: the head's parts with nothing stored."""
    *earlier, last = (graph.stage_parameters(i).values() for i in range(len(graph.stages)))
    own = set(last).difference(*earlier)
    head = [name for name, _ in graph.named_parameters() if name in own]
    stored = {_head_part(name) for name in head if is_stored(name)}
    return [name for name in head if _head_part(name) not in stored]


def describe_new_head(new_names: Iterable[str]) -> str:
    """Return the end of the log's line on where a run's weights come from."""
    parts = ", ".join(dict.fromkeys(map(_head_part, new_names)))
    return f"; the head is new and starts at random in {parts}" if parts else ""


def _head_part(parameter: str) -> str:
    """Return the head's own module that holds a parameter, such as `head.pooler`."""
    return ".".join(parameter.split(".")[:-1][:2])


def _is_norm(module: nn.Module) -> bool:
    return any(_NORM.search(kind.__name__) for kind in type(module).__mro__)


def _adds_one_to_gain(norm: nn.Module, shape: torch.Size) -> bool:
    """Tell a norm that scales by `1 + weight`, as Gemma's does, by running it on zero weights."""
    tensors = [*norm.named_parameters(), *norm.named_buffers()]
    zeros = {name: torch.zeros(own.shape, dtype=own.dtype, device="cpu") for name, own in tensors}
    values = torch.arange(2.0 * shape.numel(), device="cpu").reshape(2, *shape)
    try:
        return bool(torch.func.functional_call(norm, zeros, (values,)).abs().sum() > 0)
    except (TypeError, ValueError, RuntimeError, AttributeError):  # It takes images, or a gate.
        return False
