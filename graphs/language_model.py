"""Transformers' own decoders and encoder-decoders, as graphs that score or predict tokens.

A decoder's row may hold several examples. Its `attention_mask` then numbers them from 1, with 0 for
padding. An encoder-decoder's row holds one, and the mask is that of the encoder's input.
"""

from __future__ import annotations

import inspect
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ContextManager, Literal, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from graphs.capture import watching
from graphs.capture.cutting import find_blocks
from graphs.capture.graph import CapturedGraph
from graphs.capture.padding import IGNORED_LABEL, PaddedStream
from graphs.capture.recording import map_leaves

Streams = Mapping[str, Tensor]
# What is given the mask that keeps a row's examples apart. None is one example in a row.
Packing = Literal["model", "blocks", None]


def token_loss_graph(model: Any, length: int, packing: Packing) -> CapturedGraph:
    """A graph whose `loss` is the sum of a row's cross-entropies, times its `label_weights`.

    `labels` has the token that follows each position, or -100 where nothing is trained.
    """
    return _capture(model, example_rows(model, length, bool(packing)), _TokenLoss(packing))


def next_token_graph(model: Any, length: int) -> CapturedGraph:
    """A graph whose `logits` are those of the token that follows each row's `position`."""
    rows = example_rows(model, length, packed=False)
    names = ("attention_mask", "decoder_input_ids") if model.config.is_encoder_decoder else ()
    examples = {name: rows[name] for name in ("input_ids", *names)}
    examples["position"] = rows["attention_mask"].sum(1, dtype=torch.int32) - 1
    return _capture(model, examples, _next_logits)


def example_rows(model: Any, length: int, packed: bool) -> dict[str, Tensor]:
    """Three rows of unequal length for `token_loss_graph`, of tokens that any vocabulary has."""
    positions = torch.arange(length).expand(3, -1)
    ends = torch.tensor([[13], [5], [length]]).clamp(max=length)
    is_real, is_second = positions < ends, (positions >= 3) & packed
    ids = (positions * 7 + ends) % 5 + 3
    rows = {
        "input_ids": ids * is_real,
        "attention_mask": (1 + is_second) * is_real,
        "labels": ids.roll(-1, 1).masked_fill(~is_real, IGNORED_LABEL),
    }
    if packed:
        rows["position_ids"] = (positions - 3 * is_second) * is_real
    if model.config.is_encoder_decoder:
        rows["decoder_input_ids"] = ids.flip(1) * is_real
    return {**{name: row.int() for name, row in rows.items()}, "label_weights": torch.ones(3)}


def packed_mask(segments: Tensor) -> Tensor:
    """Whether each token may attend to each other, as `[rows, 1, length, length]`.

    Padding attends to earlier padding, since attending to nothing would give it NaN.
    """
    positions = torch.arange(segments.shape[1], device=segments.device)
    is_together = segments[:, None, :, None] == segments[:, None, None, :]
    return is_together & (positions[:, None] >= positions[None, :])


def token_logits(model: Any, streams: Streams, packing: Packing = None) -> Tensor:
    """Call the model on rows that end in padding."""
    given = {"input_ids": streams["input_ids"].long()}
    if model.config.is_encoder_decoder:
        mask = streams["attention_mask"]
        is_first = torch.arange(mask.shape[1], device=mask.device) == 0  # which filler attends to
        given["attention_mask"] = ((mask != 0) | is_first).long()
        given["decoder_input_ids"] = streams["decoder_input_ids"].long()
    with ExitStack() as stack:
        if packing:  # Otherwise a decoder needs no mask, as no token attends to what follows it.
            mask = packed_mask(streams["attention_mask"])
            given["position_ids"] = streams["position_ids"].long()
            if packing == "model":
                given["attention_mask"] = _within(None, mask, model)
            else:
                given["attention_mask"] = torch.ones_like(given["input_ids"])
                stack.enter_context(_masking_blocks(model, mask))
        return model(**given, use_cache=False)["logits"]


def _masking_blocks(model: Any, mask: Tensor) -> ContextManager[None]:
    """Narrow the mask that a model makes for each block, as one with a sliding window does."""
    blocks = {model.get_submodule(name) for name in find_blocks(model)}
    call = watching.module_handler()

    def narrow(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if module in blocks:
            place = list(inspect.signature(module.forward).parameters).index("attention_mask")
            if place < len(args):
                args = (*args[:place], _within(args[place], mask, model), *args[place + 1 :])
            else:
                kwargs = {
                    **kwargs,
                    "attention_mask": _within(kwargs.get("attention_mask"), mask, model),
                }
        return call(module, args, kwargs)

    return watching.module_calls(narrow)


def _within(own: Tensor | None, mask: Tensor, model: Any) -> Tensor:
    """A model's own mask, if it has one, without what `mask` forbids. Eager attention adds it."""
    if own is None and model.config._attn_implementation == "eager":
        own = torch.zeros(1, dtype=model.dtype, device=mask.device)
    if own is None or own.dtype == torch.bool:
        return mask if own is None else mask & own
    return (
        own[..., : mask.shape[-1]].expand(mask.shape).masked_fill(~mask, torch.finfo(own.dtype).min)
    )


def _capture(model: Any, examples: Streams, forward: Any) -> CapturedGraph:
    inputs = {
        name: PaddedStream(rows.shape[1:], rows.dtype, IGNORED_LABEL if name == "labels" else 0)
        for name, rows in examples.items()
    }
    return CapturedGraph(model, inputs, examples, forward)


@dataclass(frozen=True)
class _TokenLoss:
    """A call of the model that gives each row's weighted loss."""

    packing: Packing

    def __call__(self, model: Any, streams: Streams) -> dict[str, Tensor]:
        logits, labels = token_logits(model, streams, self.packing), streams["labels"].long()
        losses = functional.cross_entropy(
            logits.float().flatten(0, 1), labels.flatten(), reduction="none"
        )
        return {"loss": losses.view(labels.shape).sum(1) * streams["label_weights"]}


def _next_logits(model: Any, streams: Streams) -> dict[str, Tensor]:
    """Return the logits at each row's `position`.

    The position is picked out before the vocabulary's projection, where the model allows.
    """

    def at_position(values: Tensor) -> Tensor:
        if values.ndim != 3 or values.shape[1] == 1:
            return values
        positions = streams["position"].long()[:, None, None]
        return values.gather(1, positions.expand(-1, 1, values.shape[2]))

    decoder = model.get_decoder() if model.config.is_encoder_decoder else model.base_model
    with decoder.register_forward_hook(lambda _, __, out: map_leaves(at_position, out, Tensor)):
        logits = token_logits(model, streams)
    return {"logits": at_position(logits)[:, 0].float()}
