"""Calls one of two graphs."""

from __future__ import annotations

from typing import Any, Iterable, Mapping

from .. import dtypes
from .._engine.control import Branch
from ..errors import refusal
from ..graph import Graph
from ..tensor import Tensor
from ._rules import check_operands
from .call import bind_inputs


def conditional(
    cond: Tensor,
    then_branch: Graph,
    else_branch: Graph,
    then_inputs: Iterable[Any] | None = None,
    else_inputs: Iterable[Any] | None = None,
    then_inputs_dict: Mapping[Tensor, Any] | None = None,
    else_inputs_dict: Mapping[Tensor, Any] | None = None,
) -> tuple[Tensor, ...]:
    check_operands(cond)
    if cond.nelms != 1 or cond.dtype is not dtypes.bool:
        raise refusal(f"A condition is a single bool, not {cond}.")
    if then_branch._by_ref_inputs or else_branch._by_ref_inputs:
        raise refusal("A branch cannot take inputs by reference.", NotImplementedError)
    if [t.spec for t in then_branch.outputs] != [t.spec for t in else_branch.outputs]:
        raise refusal("The outputs of the two branches must match.", ValueError)
    arguments = [
        cond,
        *bind_inputs(then_branch, then_inputs, then_inputs_dict),
        *bind_inputs(else_branch, else_inputs, else_inputs_dict),
    ]
    parameters = [cond, *then_branch.inputs, *else_branch.inputs]
    op = Branch("conditional", arguments, parameters, then_branch, else_branch)
    for output in then_branch.outputs:
        op.add_output_like(output)
    return tuple(op.outputs)
