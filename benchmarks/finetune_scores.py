"""Validation losses of fine-tuning, on GSM8K and E2E, beside plain Transformers and PEFT.

Each side tokenises for itself and draws its own starting adapter and dropout, on the same batches.
"""

from __future__ import annotations

import random
import tempfile
from typing import Any, Sequence

import torch

import ipu_lm
from benchmarks.support import chats
from benchmarks.support.arguments import Parser
from benchmarks.support.baseline import IGNORED, Examples, by_length
from benchmarks.support.data import E2E_DEV, E2E_TEST, GSM8K_TEST, GSM8K_TRAIN
from benchmarks.support.runs import run_once
from ipu_lm.data.packing import deal_epoch
from ipu_lm.tasks.finetune import demo

T5 = "google-t5/t5-small"
ROWS = ("untrained", "lora", "seq2seq")
BATCH, MICRO_BATCH, SEED = 16, 4, 42
Pairs = Sequence["tuple[str, str]"]


def train(model: Any, examples: Examples, steps: int, rate: float) -> None:
    """AdamW at a constant rate, on the mean loss of each step's trained tokens."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, rate, weight_decay=0)
    lengths = [max(map(len, example.values())) for example in examples]
    for step in deal_epoch(lengths, BATCH, SEED, epoch=0)[:steps]:
        own = by_length([examples[number] for number in step])
        parts = [
            collate(own[start : start + MICRO_BATCH]) for start in range(0, BATCH, MICRO_BATCH)
        ]
        counts = [int((part["labels"] != IGNORED).sum()) for part in parts]
        for part, count in zip(parts, counts):
            (model.train()(**part).loss * count / sum(counts)).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()


def collate(examples: Examples) -> dict[str, torch.Tensor]:
    def padded(rows: list[torch.Tensor], fill: int = 0) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=fill)

    ids, labels = ([torch.tensor(e[name]) for e in examples] for name in ("input_ids", "labels"))
    mask = padded([torch.ones_like(row) for row in ids])
    return {"input_ids": padded(ids), "attention_mask": mask, "labels": padded(labels, IGNORED)}


def theirs(name: str, training: Pairs, scored: Pairs, steps: int, rate: float) -> float:
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    torch.manual_seed(0)
    if name == T5:
        model, tokenizer = (
            AutoModelForSeq2SeqLM.from_pretrained(T5),
            AutoTokenizer.from_pretrained(T5),
        )
        sets = [
            [
                {"input_ids": tokenizer.encode(one), "labels": tokenizer.encode(two)}
                for one, two in pairs
            ]
            for pairs in (training, scored)
        ]
    else:
        model = chats.lora_model(name, "float32")
        sets = [chats.chat_examples(name, pairs) for pairs in (training, scored)]
    train(model, sets[0], steps, rate)
    return chats.validation_loss(model, sets[1])


def ours(name: str, training: Pairs, scored: Pairs, steps: int, rate: float) -> float:
    """In the preset's precision if it trains, and otherwise in float32."""
    with tempfile.TemporaryDirectory() as folder:
        flags: dict[str, Any] = {"do_train": False, "precision": "float32"}
        if steps:
            flags = {"steps": steps, "learning_rate": rate, "function": "constant"}
            flags["train_file"] = chats.write_pairs(folder, "train.jsonl", training)
        flags["validation_file"] = chats.write_pairs(folder, "test.jsonl", scored)
        preset = "seq2seq" if name == T5 else "chat"
        run = run_once(ipu_lm.finetune, preset, hf_model=name, sample_replies=0, **flags)
    return run.metrics["loss"]


def main() -> None:
    parser = Parser(__doc__)
    parser.option("rows", list(ROWS), "which to make", quick=["untrained"], choices=ROWS)
    parser.option("sides", ["ours", "theirs"], "which to run", choices=("ours", "theirs"))
    parser.option("model", chats.CHAT_MODEL, "a chat model, or `demo`", quick="demo")
    parser.option("steps", 40, "updates of 16 examples", quick=1)
    parser.option("scored", 100, "test examples", quick=2)
    arguments = parser.parse()
    model = str(demo.model_folder()) if arguments.model == "demo" else arguments.model

    for row in arguments.rows:
        steps = 0 if row == "untrained" else arguments.steps
        if row == "seq2seq":
            name, rate, training, test = (
                T5,
                3e-4,
                chats.read_pairs(E2E_DEV),
                chats.read_pairs(E2E_TEST),
            )
            test = test[:: len(test) // arguments.scored]  # Neighbours describe the same facts.
        else:
            name, rate = model, 5e-4
            training, test = chats.read_pairs(GSM8K_TRAIN), chats.read_pairs(GSM8K_TEST)
        training = random.Random(0).sample(training, steps * BATCH)
        for side in arguments.sides:
            score = ours if side == "ours" else theirs
            loss = score(name, training, test[: arguments.scored], steps, rate)
            print(f"{row}, {side}: validation loss {loss:.4f}", flush=True)


if __name__ == "__main__":
    main()
