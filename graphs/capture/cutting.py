"""Finds a model's repeated blocks, and cuts a recording into parts that hand on tuples of rows."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any, Collection, Iterator, Sequence

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from graphs.capture.recording import Node, Recording, ancestors, is_item, leaves, map_leaves

aten = torch.ops.aten


def find_blocks(model: nn.Module) -> list[str]:
    """The names of the modules in a model's outermost lists of blocks."""
    # Transformers names its blocks' classes, which tells a block from a group of them.
    classes = {
        name
        for module in model.modules()
        for name in getattr(module, "_no_split_modules", ()) or ()
    }
    return list(_blocks(model, "", classes))


def _blocks(module: nn.Module, prefix: str, classes: Collection[str]) -> Iterator[str]:
    children = {name: child for name, child in module.named_children() if has_parameters(child)}
    repeats = max(Counter(map(type, children.values())).values(), default=0) > 1
    repeats |= any(type(child).__name__ in classes for child in children.values())
    is_list = isinstance(module, nn.ModuleList) or (isinstance(module, nn.Sequential) and repeats)
    for name, child in children.items():
        own, *inner = (type(each).__name__ in classes for each in child.modules())
        is_group = isinstance(child, (nn.ModuleList, nn.ModuleDict)) or (any(inner) and not own)
        if is_list and not is_group:
            yield prefix + name
        elif not isinstance(child, ParametrizationList):
            yield from _blocks(child, f"{prefix}{name}.", classes)


def has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def is_recomputed(node: Node) -> bool:
    """Whether each part gets this for itself, like a mask or a parameter, and none hands it on."""
    return node.kind != "call" or not node.depends & {"parameter", "random"}


def cut(recording: Recording, starts: Sequence[Node], rows: int) -> list[Recording]:
    """Cut a recording of `rows` rows before each of `starts`. A repeated one gives an empty part.

    Each part but the last returns a tuple of tensors with rows first, and the next takes them as
    its inputs "previous 0", "previous 1" and so on.
    """
    cuts, part = Counter(starts), 0
    home: dict[Node, int] = {}  # the part that computes each node that is handed on
    for node in recording.nodes:
        part += cuts[node]
        if not is_recomputed(node):
            home[node] = home[node.args[0]] if is_item(node) else part
    last_use = dict.fromkeys(leaves(recording.outputs, Node), len(starts))
    for node, part in home.items():
        for source in node.sources:
            last_use[source] = max(last_use.get(source, 0), part)

    parts: list[Recording] = []
    received: list[Node] = []
    for part in range(len(starts) + 1):
        handed = [node for node in home if home[node] <= part < last_use.get(node, 0)]
        outputs = recording.outputs if part == len(starts) else tuple(handed)
        parts.append(_part(recording, received, outputs, rows if part < len(starts) else 0, rows))
        received = handed
    return parts


def _part(
    recording: Recording, received: Sequence[Node], outputs: Any, rows_out: int, rows_in: int
) -> Recording:
    """Copy what computes `outputs` from the `received` nodes."""
    nodes: list[Node] = []
    copies: dict[Node, Node] = {}
    inputs: dict[Node, Node] = {}
    for index, node in enumerate(received):
        shape = _travelling_shape(node, rows_in)
        inputs[node] = node.like("input", f"previous {index}", shape=shape)
        nodes += [inputs[node], *_unpack(inputs[node], node)]
        copies[node] = nodes[-1]
    needed = ancestors(leaves(outputs, Node), stop=lambda node: node in inputs)
    for node in recording.nodes:
        if node in needed and node not in inputs:
            copies[node] = node.with_sources(copies)
            nodes.append(copies[node])

    def output(node: Node) -> Node:
        if rows_out and node in inputs:
            return inputs[node]
        packing = _pack(copies[node], rows_out) if rows_out else []
        nodes.extend(packing)
        return packing[-1] if packing else copies[node]

    results = map_leaves(output, outputs, Node)
    return Recording.of(nodes, results)


def _travelling_shape(node: Node, rows: int) -> tuple[int, ...]:
    """Return the shape, with rows first, in which a tensor crosses a cut.

    A tensor without rows first is reshaped to have them, or else repeated for each row.
    """
    shape = node.shape or ()
    if shape[:1] == (rows,):
        return shape
    if "input" in node.depends and math.prod(shape) % rows == 0:
        return rows, math.prod(shape) // rows
    return rows, *shape


def _pack(node: Node, rows: int) -> list[Node]:
    shape = _travelling_shape(node, rows)
    if shape == node.shape:
        return []
    repeats = math.prod(shape) != math.prod(node.shape or ())
    operation = aten.expand.default if repeats else aten.reshape.default
    return [node.like("call", operation, node, list(shape), shape=shape)]


def _unpack(packed: Node, node: Node) -> list[Node]:
    if packed.shape == node.shape:
        return []
    if math.prod(packed.shape or ()) != math.prod(node.shape or ()):
        return [node.like("call", aten.select.int, packed, 0, 0)]
    return [node.like("call", aten.reshape.default, packed, list(node.shape or ()))]
