"""Transformers' side of a comparison: training as a careful user would write it."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Callable, Dict, Iterable, List, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.support.ours import RATE, Streams
from benchmarks.support.turns import Round, fastest_size
from ipu_lm.backends import heap

Examples = List[Dict[str, Any]]
IGNORED = -100  # the label of a token that has none


def unpack_examples(streams: Streams) -> Examples:
    """A step's examples as Transformers takes them, so that both sides get the same ones."""
    examples = []
    for row, slot in zip(*np.nonzero(streams["label_weights"])):
        (places,) = np.nonzero(streams["segment_ids"][row] == slot + 1)
        tokens = {name: streams[name][row, places] for name in ("input_ids", "token_type_ids")}
        labels = {
            name: int(streams[name][row, slot] - places[0])
            for name in ("start_positions", "end_positions")
        }
        examples.append({**tokens, **labels})
    return examples


def by_length(examples: Examples) -> Examples:
    return sorted(examples, key=lambda example: len(example["input_ids"]))


def collate(examples: Examples, length: int | None = None) -> dict[str, Tensor]:
    """Padded to `length`, or else to the longest."""
    lengths = np.array([len(example["input_ids"]) for example in examples])
    length = length or lengths.max()
    batch = {"attention_mask": np.arange(length) < lengths[:, None]}
    for name in examples[0]:
        values = [example[name] for example in examples]
        if np.ndim(values[0]):
            batch[name] = np.full((len(values), length), IGNORED if name == "labels" else 0)
            batch[name][batch["attention_mask"]] = np.concatenate(values)
        else:
            batch[name] = np.array(values)
    return {name: torch.from_numpy(array).long() for name, array in batch.items()}


def load_model(name: str, **config: Any) -> Any:
    from transformers import AutoModelForQuestionAnswering, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    return AutoModelForQuestionAnswering.from_pretrained(name, attn_implementation="sdpa", **config)


def call_model(model: Any, batch: dict[str, Tensor]) -> Any:
    accepted = inspect.signature(model.forward).parameters  # DistilBERT has no token types.
    return model(**{name: batch[name].to(model.device) for name in batch if name in accepted})


def fused_adamw(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    can_fuse = torch.__version__ >= (2, 4)  # type: ignore[operator]
    return torch.optim.AdamW(parameters, RATE, eps=1e-6, fused=can_fuse or None)


@dataclass(frozen=True)
class Baseline:
    make_model: Callable[[], Any]
    micro_batch: int = 1  # in examples
    pad_to: int | None = None  # None sorts each step by length
    device: str = "cpu"
    precision: str = "float32"
    checkpointing: bool = False
    keeps_freed_memory: bool = False  # faster, as with MALLOC_TRIM_THRESHOLD_, but larger

    def tuned(self, sizes: Sequence[int], step: Examples) -> Baseline:
        """With the micro-batch size that is fastest on this step."""
        print(f"tuning Transformers, {'padded' if self.pad_to else 'sorted'}", flush=True)
        # Padded examples all cost the same, so a few of them will do.
        trial = partial(self._trial, step[: max(sizes) if self.pad_to else None])
        return replace(self, micro_batch=fastest_size(sizes, trial))

    def contender(self, steps: Sequence[Examples], steps_a_round: int = 1) -> Round:
        model = self._model()
        optimizer = fused_adamw(model.parameters())

        def run_round(number: int) -> None:
            for examples in steps[number * steps_a_round :][:steps_a_round]:
                self.backward(model, examples, self.micro_batch)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()

        return run_round

    def backward(self, model: Any, examples: Examples, micro_batch: int) -> None:
        """Add the gradient of the examples' mean loss."""
        if self.pad_to is None:
            examples = by_length(examples)
        for start in range(0, len(examples), micro_batch):
            part = examples[start : start + micro_batch]
            with torch.autocast(self.device, torch.bfloat16, self.precision == "bfloat16"):
                loss = call_model(model, collate(part, self.pad_to)).loss
            (loss * len(part) / len(examples)).backward()

    def _model(self) -> Any:
        if self.keeps_freed_memory:
            heap.keep_freed_memory()
        model = self.make_model().to(self.device).train()
        if self.checkpointing:
            newer = getattr(model, "activation_checkpointing_enable", None)
            (newer or model.gradient_checkpointing_enable)()
        return model

    def _trial(self, examples: Examples) -> Callable[[int], None]:
        return partial(self.backward, self._model(), examples)
