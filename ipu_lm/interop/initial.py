"""Random starting weights."""

from __future__ import annotations

import hashlib
import math
from typing import Callable, Mapping

import torch
from torch import Tensor, nn

from graphs import Graph
from ipu_lm.core.state import LazyTensors


def random_weights(
    graph: Graph, seed: int, initializer: str = "normal", deviation: float = 0.02
) -> Mapping[str, Tensor]:
    """By default, BERT's initialisation. A tensor depends on the seed and its own name alone."""
    shapes = {name: parameter.shape for name, parameter in graph.named_parameters()}

    def draw(name: str) -> Tensor:
        module, _, leaf = name.rpartition(".")
        tensor = torch.zeros(shapes[name], dtype=torch.float32, device="cpu")
        if "bias" in leaf:
            return tensor
        if isinstance(graph.get_submodule(module), nn.LayerNorm):
            return tensor.fill_(1.0)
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


def head_part(parameter: str) -> str:
    """The head's own module that holds a parameter, such as `head.pooler`."""
    return ".".join(parameter.split(".")[:2])


def new_head_parameters(graph: Graph, is_stored: Callable[[str], bool]) -> list[str]:
    """Those that may start at random: the parts of the last stage of which nothing is stored."""
    prefix = f"{graph.stage_names[-1]}."
    head = [name for name, _ in graph.named_parameters() if name.startswith(prefix)]
    stored = {head_part(name) for name in head if is_stored(name)}
    return [name for name in head if head_part(name) not in stored]
