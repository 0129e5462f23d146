"""Finds a recorded vocabulary head and its loss, and joins them into `linear_cross_entropy`."""

from __future__ import annotations

import dataclasses
from typing import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from graphs.capture.recording import Node, Recording, call, map_leaves
from graphs.operations import linear_cross_entropy

_MOVES_POSITIONS = {"alias", "clone", "reshape", "select", "slice", "squeeze", "unsqueeze"}
_CHANGES_LOGITS = {"_to_copy", "add", "sub", "mul", "div", "tanh"}  # such as a scale, or a cap


def with_fused_heads(part: Recording, module_at: Callable[[str], nn.Module]) -> Recording:
    """Rewrite each cross-entropy that alone reads the logits of a linear layer."""
    for loss in part.nodes:
        path = _path_to(loss, module_at)
        if path is None:
            continue
        fused = _fused(path, loss, module_at(path[0].target))
        new = {loss: fused[-1]}
        nodes: list[Node] = []
        for node in part.nodes:
            if node is loss:
                nodes += fused
            else:
                is_changed = any(source in new for source in node.sources)
                nodes.append(new.setdefault(node, node.with_sources(new)) if is_changed else node)
        outputs = map_leaves(lambda node, new=new: new.get(node, node), part.outputs, Node)  # type: ignore[misc]
        rewritten = Recording.of(nodes, outputs)
        if path[0] not in rewritten.nodes:
            return with_fused_heads(rewritten, module_at)
    return part


def _path_to(loss: Node, module_at: Callable[[str], nn.Module]) -> list[Node] | None:
    """The calls from a linear layer to the scores of `loss`, if each keeps the classes last."""
    if loss.target is not functional.cross_entropy:
        return None
    (scores, labels), options = loss.args, loss.kwargs
    is_plain = options["weight"] is None and not options["label_smoothing"]
    if not is_plain or options["reduction"] != "none" or labels.shape != scores.shape[:-1]:
        return None
    if len(scores.shape) != 2:
        return None
    path = [scores]
    while path[0].kind == "call" and path[0].name in _MOVES_POSITIONS | _CHANGES_LOGITS:
        node = path[0]
        operand, *others = node.sources
        if operand.shape is None or operand.shape[-1:] != node.shape[-1:]:
            return None
        if not all(_is_one_row_of_constants(other) for other in others):
            return None
        path.insert(0, operand)
    head = path[0]
    is_linear = head.kind == "module" and isinstance(module_at(head.target), nn.Linear)
    return path if is_linear and len(head.args) == 1 and not head.kwargs else None


def _is_one_row_of_constants(node: Node) -> bool:
    shape = node.shape or ()
    return not node.varies and len(shape) <= 2 and all(size == 1 for size in shape[:-1])


def _fused(path: Sequence[Node], loss: Node, layer: nn.Module) -> list[Node]:
    """Move the head's input as its logits were moved, and then compute the loss."""
    hidden, nodes = path[0].args[0], []
    for operand, node in zip(path, path[1:]):
        if node.name in _MOVES_POSITIONS and node.shape != operand.shape:
            shape = (*(node.shape or ())[:-1], hidden.shape[-1])
            arguments = (list(shape),) if node.name == "reshape" else node.args[1:]
            hidden = hidden.like("call", node.target, hidden, *arguments, shape=shape)
            nodes.append(hidden)
    steps = [node for node in path[1:] if node.name in _CHANGES_LOGITS]
    while steps and steps[-1].name == "_to_copy" and steps[-1].dtype == torch.float32:
        steps.pop()  # The loss widens its logits itself, without a copy.
    constants = [source for node in steps for source in node.sources[1:]]

    def head_loss(hidden: Tensor, labels: Tensor, *values: Tensor) -> Tensor:
        head = _Head(layer, steps, dict(zip(constants, values)))
        losses = linear_cross_entropy(hidden, head, labels, loss.kwargs["ignore_index"])
        return losses.to(loss.dtype)

    arguments = hidden, loss.args[1], *constants
    return [*nodes, dataclasses.replace(loss, target=head_loss, args=arguments, kwargs={})]


class _Head(nn.Module):
    """A linear layer, and the recorded calls that change its logits one by one."""

    def __init__(
        self, layer: nn.Module, steps: Sequence[Node], constants: dict[Node, Tensor]
    ) -> None:
        super().__init__()
        self.layer, self._steps, self._constants = layer, steps, constants

    def forward(self, hidden: Tensor) -> Tensor:
        logits = self.layer(hidden)
        for step in self._steps:
            values = {step.sources[0]: logits, **self._constants}
            logits = call(step.on(logits.device), step.target, values)
        return logits
