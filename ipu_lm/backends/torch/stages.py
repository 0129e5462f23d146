"""Running a block's stages on one micro-batch, with repeatable dropout and no padding."""

from __future__ import annotations

import itertools
from typing import Any, Mapping

import numpy as np
import torch
from torch import Tensor

from graphs.graph import Boundary, Graph, map_boundary


class RealTokens:
    """A micro-batch's tokens without its padding, laid out as one long row."""

    def __init__(self, segment_ids: Tensor) -> None:
        self._shape = segment_ids.shape
        self._index = segment_ids.reshape(-1).nonzero().squeeze(1)
        first_ids = torch.arange(len(segment_ids)).unsqueeze(1) * int(segment_ids.max())
        self.segment_ids = self.gather(segment_ids + segment_ids.sign() * first_ids)

    def gather(self, rows: Tensor) -> Tensor:
        return rows.flatten(0, 1).index_select(0, self._index).unsqueeze(0)

    def scatter(self, row: Tensor) -> Tensor:
        rows = row.new_zeros(self._shape.numel(), *row.shape[2:])
        return rows.index_copy(0, self._index, row[0]).unflatten(0, self._shape)


def run_stages(
    graph: Graph,
    stages: range,
    previous: Boundary | None,
    streams: Mapping[str, Tensor],
    generator: torch.Generator,
    seed: tuple[int, ...],
) -> Any:
    """`seed` identifies the micro-batch. Each stage adds its index, so no split changes a mask."""
    modules = graph.stages
    segments = graph.segments or ""
    # On a GPU, finding the padding would stall the queue of kernels.
    has_tokens = segments and streams[segments].is_cpu and bool(streams[segments].any())
    result: Any = previous
    for per_token, group in itertools.groupby(
        stages, lambda index: has_tokens and getattr(modules[index], "per_token", False)
    ):
        indices = list(group)
        if not per_token:
            result = _run_seeded(graph, indices, result, streams, generator, seed)
            continue
        tokens = RealTokens(streams[segments])
        names = {name for index in indices for name in graph.stage_streams[index]}
        gathered = {name: tokens.gather(streams[name]) for name in names}
        gathered[segments] = tokens.segment_ids
        row = _run_seeded(
            graph, indices, map_boundary(tokens.gather, result), gathered, generator, seed
        )
        result = map_boundary(tokens.scatter, row)
    return result


def _run_seeded(
    graph: Graph,
    indices: list[int],
    result: Any,
    streams: Mapping[str, Tensor],
    generator: torch.Generator,
    seed: tuple[int, ...],
) -> Any:
    for index in indices:
        stage_seed = np.random.SeedSequence([*seed, index]).generate_state(1, np.uint64)
        generator.manual_seed(int(stage_seed[0]))
        result = graph.run_stage(index, result, streams)
    return result
