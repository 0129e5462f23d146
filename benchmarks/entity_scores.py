"""The entity example's F1 on Universal NER, beside plain Transformers with the same settings.

Both start from the same weights, the new head's too, take the sentences in the same order, and are
scored by the same function. Each draws its own dropout masks.
"""

from __future__ import annotations

import math
import tempfile
import time
from pathlib import Path
from typing import Any, Sequence

import numpy as np
import torch
from transformers import (
    AutoModelForTokenClassification,
    AutoTokenizer,
    DataCollatorForTokenClassification,
    get_linear_schedule_with_warmup,
)

from benchmarks.support.arguments import TINY, Parser
from benchmarks.support.data import ENTITIES_DEV, ENTITIES_TEST
from examples import entities
from ipu_lm.training.settings import TrainingSettings

BATCH, MICRO_BATCH, SEED = 32, 8, TrainingSettings.seed
CONTENDERS = ["ours", "transformers"]


def train_in_plain_torch(
    model: Any, rows: list[Any], collate: Any, rate: float, epochs: int
) -> None:
    """With `ipu_lm.train`'s defaults. A step is sorted and split only to compute less padding."""
    groups = [
        {"params": [each for each in model.parameters() if each.ndim > 1], "weight_decay": 0.01},
        {"params": [each for each in model.parameters() if each.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=rate, eps=1e-6)
    steps = epochs * math.ceil(len(rows) / BATCH)
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    model.train()
    for epoch in range(epochs):
        order = np.random.RandomState([SEED, epoch]).permutation(len(rows))
        for numbers in torch.as_tensor(order).split(BATCH):
            parts = micro_batches([rows[number] for number in numbers], collate)
            counts = [(part["labels"] != entities.IGNORED).sum() for part in parts]
            for part, count in zip(parts, counts):
                (model(**part).loss * count / sum(counts)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()


def micro_batches(rows: list[Any], collate: Any) -> list[Any]:
    """Sorts `rows` by length, in place."""
    rows.sort(key=lambda row: len(row["labels"]))
    return [collate(rows[at : at + MICRO_BATCH]) for at in range(0, len(rows), MICRO_BATCH)]


def transformers_f1(files: Sequence[str], name: str, rate: float, epochs: int) -> float:
    sentences = [entities.read_sentences(path) for path in files]
    tags = sorted({tag for part in sentences for sentence in part for _, tag in sentence})
    tokenizer = AutoTokenizer.from_pretrained(name)
    train, test = ([entities.encode(each, tokenizer, tags) for each in part] for part in sentences)
    torch.manual_seed(0)
    model = AutoModelForTokenClassification.from_pretrained(name, num_labels=len(tags))
    collate = DataCollatorForTokenClassification(tokenizer)
    train_in_plain_torch(model, train, collate, rate, epochs)
    with torch.no_grad():
        logits = [
            row for part in micro_batches(test, collate) for row in model.eval()(**part).logits
        ]
    return entities.entity_f1(logits, test, tags)


def first_sentences(path: str, count: int, target: Path) -> str:
    sentences = entities.read_sentences(path)[:count]
    lines = ("".join(f"0\t{word}\t{tag}\n" for word, tag in each) for each in sentences)
    target.write_text("\n".join(lines), "utf-8")
    return str(target)


def main() -> None:
    parser = Parser(__doc__)
    parser.option("contenders", CONTENDERS, "which to run", choices=CONTENDERS)
    parser.option("model", "sentence-transformers/all-MiniLM-L6-v2", "an encoder", quick=TINY)
    parser.option("learning_rate", 3e-4, "at its peak")
    parser.option("epochs", 3, "passes over the training sentences", quick=1)
    parser.option("sentences", 10_000, "of each file, at most", quick=40)
    given = parser.parse()
    scores = []
    with tempfile.TemporaryDirectory() as folder:
        files = [
            first_sentences(file.path(), given.sentences, Path(folder, name))
            for name, file in [("train", ENTITIES_DEV), ("test", ENTITIES_TEST)]
        ]
        flags = [
            f"--{name}={getattr(given, name)}" for name in ("model", "learning_rate", "epochs")
        ]
        for contender in given.contenders:
            began = time.process_time()
            if contender == "ours":
                f1 = entities.main([*files, *flags, "--backend=cpu", f"--save={folder}/model"])
            else:
                f1 = transformers_f1(files, given.model, given.learning_rate, given.epochs)
            minutes = (time.process_time() - began) / 60
            scores.append(f"{contender}: entity F1 {f1:.1f}, in {minutes:.1f} CPU minutes")
    print(*scores, sep="\n")


if __name__ == "__main__":
    main()
