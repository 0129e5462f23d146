"""Transformers' own models for spans and for classes, as graphs with one example in each row.

They have the labels and the outputs of `span_graph` and `encoder_classifier`, with one slot.
"""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any, Callable, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from graphs.capture.graph import CapturedGraph
from graphs.graph import Stream

Streams = Mapping[str, Tensor]

_EXCLUDED_LOGIT = -1e9
_TOKEN_STREAMS = ("input_ids", "attention_mask", "token_type_ids")


def captured_span_graph(model: nn.Module, examples: Streams) -> CapturedGraph:
    """Cut a `...ForQuestionAnswering` model. `examples` has a few rows of its token streams."""
    return _capture(model, examples, _span_outputs, "start_positions", "end_positions")


def captured_classifier(model: nn.Module, examples: Streams) -> CapturedGraph:
    """Cut a `...ForSequenceClassification` model, with `examples` of its token streams."""
    return _capture(model, examples, _class_outputs, "labels")


def with_labels(examples: Streams, *names: str) -> dict[str, Tensor]:
    """Add labels of 1, which is a position in any row and a class of any classifier."""
    ones = torch.ones(len(examples["input_ids"]), 1, dtype=torch.int32)
    return {**dict.fromkeys(names, ones), "label_weights": ones.float(), **examples}


def _capture(model: nn.Module, examples: Streams, head: Any, *labels: str) -> CapturedGraph:
    examples = with_labels(examples, *labels)
    inputs = {name: Stream(rows.shape[1:], rows.dtype) for name, rows in examples.items()}
    return CapturedGraph(model, inputs, examples, _Forward(head))


@dataclass(frozen=True)
class _Forward:
    """A call of the model on a micro-batch, whose result `head` turns into the graph's outputs."""

    head: Callable[[Any, Tensor, Streams], dict[str, Tensor]]

    def __call__(self, model: Any, streams: Streams) -> dict[str, Tensor]:
        mask = streams["attention_mask"]
        # A filler row must attend to something, or half precision would give it NaN.
        padding = (mask == 0) & (torch.arange(mask.shape[1], device=mask.device) > 0)
        # Some models find a text's end by its padding's id.
        ids = streams["input_ids"].masked_fill(padding, model.config.pad_token_id or 0)
        given = {**streams, "input_ids": ids, "attention_mask": ~padding}
        taken = given.keys() & inspect.signature(model.forward).parameters
        result = model(**{name: given[name].long() for name in _TOKEN_STREAMS if name in taken})
        return self.head(result, padding, streams)


def _span_outputs(result: Any, padding: Tensor, streams: Streams) -> dict[str, Tensor]:
    """Return the start and end logits, and their loss.

    Padding is left out of the softmax, so that the loss doesn't depend on the row's length.
    """
    outputs, losses = {}, []
    for side in ("start", "end"):
        logits = result[f"{side}_logits"].float()
        outputs[f"{side}_logits"] = logits.masked_fill(padding, 0.0)
        own_logits = logits.masked_fill(padding, _EXCLUDED_LOGIT)
        losses.append(_weighted_loss(own_logits, streams, f"{side}_positions"))
    return {"loss": (losses[0] + losses[1]) * 0.5, **outputs}


def _class_outputs(result: Any, padding: Tensor, streams: Streams) -> dict[str, Tensor]:
    logits = result["logits"].float()
    return {"loss": _weighted_loss(logits, streams, "labels"), "logits": logits.unsqueeze(1)}


def _weighted_loss(logits: Tensor, streams: Streams, labels: str) -> Tensor:
    losses = functional.cross_entropy(logits, streams[labels][:, 0].long(), reduction="none")
    return losses * streams["label_weights"][:, 0]
