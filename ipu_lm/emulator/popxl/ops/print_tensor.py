"""Printing from a running program."""

from __future__ import annotations

import sys

import numpy as np
import torch

from .._engine.op import Gradient, Kernel, compute
from ..errors import refusal
from ..tensor import Tensor
from ._rules import check_operands


def print_tensor(
    t: Tensor,
    title: str | None = None,
    print_self: bool = True,
    print_gradient: bool = False,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 75,
    digits: int = 8,
    float_format: str = "auto",
    separator: str = " ",
    open_bracket: str = "[",
    close_bracket: str = "]",
) -> Tensor:
    """Print the tensor to standard error whenever it is computed, in NumPy's style."""
    check_operands(t)
    if {len(separator), len(open_bracket), len(close_bracket)} != {1}:
        raise refusal("The separator and the brackets are single characters.", ValueError)
    notation = {"auto": "g", "none": "g", "fixed": "f", "scientific": "e"}[float_format]

    def printer(heading: str, enabled: bool) -> Kernel:
        def show(x: torch.Tensor) -> torch.Tensor:
            if enabled:
                text = np.array2string(
                    x.numpy(),
                    max_line_width or sys.maxsize,
                    separator=separator,
                    formatter={"float_kind": lambda number: f"{number:.{digits}{notation}}"},
                    threshold=summarise_threshold or sys.maxsize,
                    edgeitems=edge_items,
                )
                brackets = str.maketrans("[]", open_bracket + close_bracket)
                print(f"{heading}: {text.translate(brackets)}", file=sys.stderr)
            return x

        return show

    heading = f"print_{t.name}" if title is None else title
    gradient = Gradient(printer(f"{heading}_gradient", print_gradient))
    return compute("print", printer(heading, print_self), [t], t.spec, [gradient], exact=True)
