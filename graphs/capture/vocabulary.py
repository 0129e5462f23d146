"""Rewrites a recorded stage to use a vocabulary's tables one slice of their rows at a time.

A lookup takes each token from the slice that has it. A head computes one slice's logits, folds them
into a running log-sum-exp, picks out the labels that fall there, and has no more use for them.
"""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, Callable, Collection, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from graphs.capture.recording import Node, Recording, map_leaves

aten = torch.ops.aten

# What may lie between a head's product and its loss, as long as the classes stay on the last axis.
_KEEPS_CLASSES_APART = {
    *("_to_copy", "alias", "clone", "reshape", "select", "slice", "squeeze", "unsqueeze"),
    *("add", "sub", "mul", "div", "tanh"),
}


def slice_name(table: str, index: int) -> str:
    return f"{table}[{index}]"


class SlicedRecording:
    """A recording in which each of the parameters `tables` is several, of `sizes` rows.

    `starts` has the first node of each slice's work but the first's, which is where to cut it, and
    `in_head` says of each whether it belongs to a head. Any other use of a table joins the slices.
    """

    def __init__(self, recording: Recording, tables: Collection[str], sizes: Sequence[int]) -> None:
        stops = list(itertools.accumulate(sizes))
        self._spans = [range(stop - size, stop) for size, stop in zip(sizes, stops)]
        self._old, self._classes = recording.nodes, stops[-1]
        self._nodes: list[Node] = []
        self._new: dict[Node, Node] = {}
        self._slices: dict[Node, list[Node]] = {}
        self.starts: list[Node] = []
        self.in_head: list[bool] = []
        for node in recording.nodes:
            if node.kind == "parameter" and node.target in tables:
                self._slices[node] = [
                    node.like(
                        "parameter", slice_name(node.target, i), shape=(size, *_shape(node)[1:])
                    )
                    for i, size in enumerate(sizes)
                ]
                self._nodes += self._slices[node]
            elif node not in self._new:
                self._new[node] = self._lookup(node) or self._head(node) or self._copy(node)
        outputs = map_leaves(self._new.get, recording.outputs, Node)
        self.recording = Recording.of(self._nodes, outputs)

    def _copy(self, node: Node) -> Node:
        if node.kind == "input" and "parameter" in node.depends:
            # What an earlier stage computed is at hand in the first part alone, unlike a stream.
            self._nodes.append(node)
            return self._call(node, aten.alias.default, node)
        joined = {
            table: self._call(table, aten.cat.default, self._slices[table])
            for table in node.sources
            if table in self._slices
        }
        return self._add(node.with_sources({**self._new, **joined}))

    def _lookup(self, node: Node) -> Node | None:
        if node.target is not functional.embedding or node.args[1] not in self._slices:
            return None
        if node.kwargs["max_norm"] is not None or node.kwargs["scale_grad_by_freq"]:
            return None
        ids, padding, found = self._new[node.args[0]], node.kwargs["padding_idx"], None
        for span, table in zip(self._spans, self._slices[node.args[1]]):
            is_here = padding is not None and padding % self._classes in span
            own_padding = padding % self._classes - span.start if is_here else None
            found = self._call(node, _look_up, found, ids, table, span, self._classes, own_padding)
            self._start_slice(span, found, in_head=False)
        return found

    def _head(self, node: Node) -> Node | None:
        """Slice a cross-entropy, or a label's entry of a log-softmax, and any argmax beside it."""
        scores, labels = _scored(node)
        path = self._path_to(scores) if scores else None
        if not path or not labels or labels.dtype is None or labels.dtype.is_floating_point:
            return None
        labels, wide = self._new[labels], dataclasses.replace(node, dtype=torch.float32)
        ignored = node.kwargs.get("ignore_index")
        guesses = [n for n in self._old if _is_argmax_of(n, path[-1]) and n not in self._new]
        guess: Any
        normaliser = picked = best = guess = None
        for index, span in enumerate(self._spans):
            first = len(self._nodes)
            logits = self._logits(path, index)
            self._start_slice(span, self._nodes[first], in_head=True)
            logits = self._call(dataclasses.replace(logits, dtype=torch.float32), _widen, logits)
            each = dataclasses.replace(wide, shape=_shape(logits)[:-1])
            normaliser = self._call(each, _add_to_normaliser, normaliser, logits)
            picked = self._call(each, _pick, picked, logits, labels, span, self._classes, ignored)
            if guesses:
                guess = self._call(guesses[0], _guess, guess, best, logits, span)
                best = self._call(each, _best, best, logits)
        self._new.update(dict.fromkeys(guesses, guess))
        if node.name == "gather":
            return self._call(node, _log_likelihood, normaliser, picked, node.dtype)
        return self._call(node, _cross_entropy, normaliser, picked, labels, ignored, node.dtype)

    def _path_to(self, scores: Node) -> list[Node] | None:
        """The calls from a product with a table to `scores`, if each class goes its own way."""
        path = [scores]
        while path[0].target is not functional.linear:
            node = path[0]
            if node.name not in _KEEPS_CLASSES_APART or node.kind != "call":
                return None
            operand, *others = node.sources
            is_fixed = all(other in self._slices or not other.varies for other in others)
            if not is_fixed or not _shape(node)[-1:] == _shape(operand)[-1:] == (self._classes,):
                return None
            path.insert(0, operand)
        hidden, weight, *bias = path[0].sources
        is_sliced = weight in self._slices and hidden not in self._slices
        tables = [source for node in path[1:] for source in node.sources if source in self._slices]
        return path if is_sliced and all(len(_shape(t)) == 1 for t in (*tables, *bias)) else None

    def _logits(self, path: Sequence[Node], index: int) -> Node:
        """Copy a path for the classes of one slice."""
        span, own = self._spans[index], {table: each[index] for table, each in self._slices.items()}
        for node in path:
            shape = (*_shape(node)[:-1], len(span))
            for other in node.sources[1:]:
                if other not in own and _shape(other)[-1:] == (self._classes,):  # such as a buffer
                    narrow = dataclasses.replace(other, shape=(*_shape(other)[:-1], len(span)))
                    arguments = self._new[other], -1, span.start, span.stop
                    own[other] = self._call(narrow, aten.slice.Tensor, *arguments)
            own[node] = dataclasses.replace(node.with_sources({**self._new, **own}), shape=shape)
            if node.name == "reshape":
                own[node].args = own[node].args[0], list(shape)
            self._add(own[node])
        return own[path[-1]]

    def _start_slice(self, span: range, node: Node, in_head: bool) -> None:
        if span.start:
            self.starts.append(node)
            self.in_head.append(in_head)

    def _call(self, like: Node, function: Callable[..., Any], *args: Any) -> Node:
        return self._add(like.like("call", function, *args))

    def _add(self, node: Node) -> Node:
        node.depends = node.depends.union(*(source.depends for source in node.sources))
        self._nodes.append(node)
        return node


def _scored(node: Node) -> tuple[Node | None, Node | None]:
    """The logits, with their classes last, and the labels of a call that scores each label."""
    if node.target is functional.cross_entropy:
        options, (scores, labels) = node.kwargs, node.args
        if options["reduction"] != "none" or options["weight"] or options["label_smoothing"]:
            return None, None
        if len(_shape(scores)) == 2:
            return scores, labels
        if len(_shape(scores)) == 3 and scores.name in ("transpose", "permute"):
            swapped = scores.target(torch.empty(1, 2, 3), *scores.args[1:]).shape == (1, 3, 2)
            return (scores.args[0], labels) if swapped else (None, None)
    elif node.target is aten.gather.default and node.args[0].target is aten._log_softmax.default:
        likelihoods, axis, labels = node.args
        is_last = {axis, likelihoods.args[1]} <= {-1, len(_shape(node)) - 1}
        if is_last and _shape(node) == (*_shape(likelihoods)[:-1], 1):
            return likelihoods.args[0], labels
    return None, None


def _is_argmax_of(node: Node, logits: Node) -> bool:
    over_classes = (logits, -1), (logits, len(_shape(logits)) - 1)
    return node.target is aten.argmax.default and node.args in over_classes


def _shape(node: Node) -> tuple[int, ...]:
    return node.shape or ()


def _within(ids: Tensor, span: range, classes: int) -> Tensor:
    """Number the ids from a slice's start. One outside the whole table stays an error."""
    if span.start > 0:
        ids = torch.where(ids < span.start, 0, ids - span.start)
    return torch.where(ids < len(span), ids, 0) if span.stop < classes else ids


def _look_up(
    found: Tensor | None, ids: Tensor, table: Tensor, span: range, classes: int, padding: int | None
) -> Tensor:
    """Look up the ids in one slice of a table, keeping what earlier slices have `found`.

    Later slices overwrite the rows for their own ids, so those pass no gradient to this one.
    """
    rows = functional.embedding(_within(ids, span, classes), table, padding)
    return rows if found is None else torch.where((ids < span.start).unsqueeze(-1), found, rows)


def _widen(logits: Tensor) -> Tensor:
    return logits.float()


def _best(best: Tensor | None, logits: Tensor) -> Tensor:
    own = logits.detach().amax(-1)
    return own if best is None else torch.where(own > best, own, best.detach())


def _guess(guess: Tensor | None, best: Tensor | None, logits: Tensor, span: range) -> Tensor:
    own = logits.argmax(-1) + span.start
    return (
        own
        if guess is None or best is None
        else torch.where(_best(None, logits) > best, own, guess)
    )


def _add_to_normaliser(normaliser: Tensor | None, logits: Tensor) -> Tensor:
    """The log-sum-exp of all logits so far."""
    shift = _best(normaliser, logits)
    total = (logits - shift.unsqueeze(-1)).exp().sum(-1)
    return shift + (total if normaliser is None else total + (normaliser - shift).exp()).log()


def _pick(
    picked: Tensor | None, logits: Tensor, labels: Tensor, span: range, classes: int, ignored: Any
) -> Tensor:
    """Each label's logit, if it lies in a slice so far."""
    labels = labels.reshape(logits.shape[:-1])
    labels = labels if ignored is None else torch.where(labels == ignored, 0, labels)
    own = logits.gather(-1, _within(labels, span, classes).unsqueeze(-1)).squeeze(-1)
    return own if picked is None else torch.where(labels < span.start, picked, own)


def _log_likelihood(normaliser: Tensor, picked: Tensor, dtype: torch.dtype) -> Tensor:
    return (picked - normaliser).unsqueeze(-1).to(dtype)


def _cross_entropy(
    normaliser: Tensor, picked: Tensor, labels: Tensor, ignored: int, dtype: torch.dtype
) -> Tensor:
    return torch.where(labels == ignored, 0.0, normaliser - picked).to(dtype)
