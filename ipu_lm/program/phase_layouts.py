"""The ways to group a graph's stages into phases."""

from __future__ import annotations

import math
from typing import Iterator, Sequence

from ipu_lm.core.errors import UserError
from ipu_lm.program.layout import Layout, consecutive
from ipu_lm.program.request import Request, flag, in_groups

_OFFLOADS = {"cpu": ("none", "disk"), "cuda": ("none", "ram", "disk"), "popxl": ("ram",)}


def phase_layouts(request: Request) -> Iterator[Layout]:
    """Every layout that the settings allow, fastest first: least offloaded, then fewest phases."""
    asked = request.settings.offload
    batch = request.batch(devices=1)
    for offload in _OFFLOADS[request.target.backend] if asked == "auto" else (asked,):
        for sizes in _phase_sizes(request, offload):
            yield Layout(
                consecutive(sizes),
                (0,) * len(sizes),
                batch,
                request.training,
                offload,
                moments=request.moments,
            )


def _phase_sizes(request: Request, offload: str) -> list[Sequence[int]]:
    stages, layers = len(request.costs.stages), request.costs.layers
    counts = request.layer_counts("layers_per_phase")
    if counts is not None:
        if layers and 0 in counts:
            raise UserError(f"{flag('layers_per_phase', counts)} has an empty phase; use 1 or more")
        return [[stages] if len(counts) == 1 else [1, *counts, 1]]
    finest = [1] * stages
    # Larger phases would recompute just as much, and hold more of what was moved out to make room.
    if request.target.is_ipu or offload == "disk":
        return [finest]
    sizes = sorted({math.ceil(layers / phases) for phases in range(2, layers + 1)}, reverse=True)
    return [[stages], *([1, *in_groups(layers, size), 1] for size in sizes if size > 1), finest]
