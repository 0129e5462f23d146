"""The names of the reductions, in the module where PopXL keeps them."""

from __future__ import annotations

from typing import Literal, get_args

from ....unsupported import missing_names
from ...errors import refusal

CollectiveOps = Literal["add", "mean", "mul", "min", "max", "and", "or", "square_add"]


def to_collective_op(op: str) -> str:
    if op not in get_args(CollectiveOps):
        raise refusal(f"{op!r} is none of {', '.join(get_args(CollectiveOps))}.", ValueError)
    return op


__getattr__ = missing_names("popxl.ops.collectives.collectives")
