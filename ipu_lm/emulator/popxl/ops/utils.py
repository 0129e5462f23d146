"""The helpers that PopXL offers to the authors of custom operations."""

from __future__ import annotations

from ...unsupported import missing_names
from .. import tensor
from ..errors import refusal
from ..graph import Graph


def check_in_graph(graph: Graph, *args: object, **tensors: tensor.Tensor) -> None:
    tensor.check_in_graph(graph, *args, *tensors.values())


def check_tensor_ipu_and_tile_set(*args: object, **tensors: tensor.Tensor) -> None:
    places = {(t._ipu, t._tile_set) for t in tensors.values() if t._ipu is not None}
    if len(places) > 1:
        raise refusal(f"{' and '.join(tensors)} are on different IPUs or tile sets.", ValueError)


def convert_optional_float(v: float | None) -> float | None:
    return None if v is None else float(v)


__getattr__ = missing_names("popxl.ops.utils")
