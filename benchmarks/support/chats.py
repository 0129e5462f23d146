"""Fine-tuning in plain Transformers and PEFT, with one example in each row."""

from __future__ import annotations

import csv
import gzip
import json
from pathlib import Path
from typing import Any, Iterable

import numpy as np
import torch

from benchmarks.support.baseline import IGNORED, Examples
from benchmarks.support.data import DataFile

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def read_pairs(file: DataFile, count: int | None = None) -> list[tuple[str, str]]:
    with gzip.open(file.path(), "rt", encoding="utf-8", newline="") as lines:
        records = csv.DictReader(lines) if ".csv" in file.name else map(json.loads, lines)
        return [tuple(record.values()) for record in records][:count]  # type: ignore[misc]


def write_pairs(folder: str, name: str, pairs: Iterable[tuple[str, str]]) -> str:
    lines = (json.dumps({"prompt": one, "completion": two}) + "\n" for one, two in pairs)
    Path(folder, name).write_text("".join(lines))
    return str(Path(folder, name))


def chat_examples(model: str, pairs: Iterable[tuple[str, str]]) -> Examples:
    """Two-turn chats, in which the reply and the end token are trained."""
    from transformers import AutoTokenizer

    tokenizer, examples = AutoTokenizer.from_pretrained(model), []
    for prompt, reply in pairs:
        asked = [{"role": "user", "content": prompt}]
        start = tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
        read, trained = tokenizer([start, reply + tokenizer.eos_token])["input_ids"]
        labels = [IGNORED] * len(read) + trained
        examples.append({"input_ids": np.array(read + trained), "labels": np.array(labels)})
    return examples


def lora_model(model: str, precision: str) -> Any:
    """The frozen weights have the precision, and the adapter stays float32."""
    import peft
    from transformers import AutoModelForCausalLM, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    base = AutoModelForCausalLM.from_pretrained(model, use_cache=False)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(base.to(getattr(torch, precision)), config)


@torch.no_grad()
def validation_loss(model: Any, examples: Examples) -> float:
    """The mean over trained tokens. An encoder-decoder's labels are all trained."""
    total = count = 0
    for example in examples:
        batch = {name: torch.tensor(values)[None] for name, values in example.items()}
        tokens = int((batch["labels"] != IGNORED).sum())
        total, count = total + model.eval()(**batch).loss.item() * tokens, count + tokens
    return total / count
