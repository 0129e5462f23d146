"""Takes needless reshapes out of a recording, since in a differentiated graph each is a copy.

torch reshapes before and after every product. A reshape is moved past whatever doesn't need it,
until it meets the next one, and the two then become one or none.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch

from graphs.capture.recording import Node, Recording, map_leaves

_RESHAPE = torch.ops.aten.reshape.default
_KEEP_THE_ORDER = ("reshape", "squeeze", "unsqueeze", "alias", "clone")
_ELEMENTWISE = (
    "add",
    "sub",
    "mul",
    "div",
    "pow",
    "gelu",
    "relu",
    "silu",
    "sigmoid",
    "tanh",
    "_to_copy",
)


def with_fewer_copies(recording: Recording) -> Recording:
    nodes: list[Node] = []
    new: dict[Node, Node] = {}
    for old in recording.nodes:
        args, kwargs, state = map_leaves(new.get, (old.args, old.kwargs, old.state), Node)
        node = dataclasses.replace(old, args=args, kwargs=kwargs, state=state)
        if node.varies and hasattr(node.target, "overloadpacket"):
            if _only_reshapes(node):
                node = _reshaped(_before_reshape(args[0]), like=node)
            elif (shape := _shape_without_reshapes(node)) is not None:
                sources = map_leaves(_before_reshape, args, Node)
                nodes.append(dataclasses.replace(node, args=sources, shape=shape))
                node = _reshaped(nodes[-1], like=node)
        new[old] = node
        nodes.append(node)
    return Recording.of(dict.fromkeys(nodes), map_leaves(new.get, recording.outputs, Node))


def _only_reshapes(node: Node) -> bool:
    if node.name == "expand":
        return math.prod(node.shape or ()) == math.prod(node.args[0].shape)
    return node.name in _KEEP_THE_ORDER


def _reshaped(source: Node, like: Node) -> Node:
    if source.shape == like.shape:
        return source
    return dataclasses.replace(like, target=_RESHAPE, args=(source, like.shape), kwargs={})


def _before_reshape(node: Node) -> Node:
    return node.args[0] if node.target is _RESHAPE and node.varies else node


def _shape_without_reshapes(node: Node) -> tuple[int, ...] | None:
    """The shape of a call's result if it can take its operands as they were before a reshape."""
    given: list[Any] = [source.shape for source in node.sources]
    before: list[Any] = [_before_reshape(source).shape for source in node.sources]
    if given == before or node.shape is None:
        return None
    if node.name in _ELEMENTWISE and set(given) == {node.shape} and len(set(before)) == 1:
        return before[0]
    if node.name == "bmm" and before[0][:-2] == before[1][:-2]:
        same_matrices = all(old[-2:] == new[-2:] for old, new in zip(before, given))
        return (*before[0][:-2], *node.shape[1:]) if same_matrices else None
    return None
