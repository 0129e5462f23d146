"""Whether optimum-graphcore's IPUTrainer trains and evaluates on the emulator.

Each model has two layers and random weights, and learns a rule from synthetic rows on two IPUs,
with the library's defaults. Plain Transformers then scores the saved model on the held-out rows.

It needs the environment that docs/emulator-poptorch.md describes.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
import tempfile
from typing import Any, Callable, Dict, NamedTuple

import torch

from benchmarks.support.arguments import SKIPPED, Parser
from ipu_lm import emulator

Rows = Dict[str, torch.Tensor]

VOCABULARY, LENGTH, SIDE, HELD_OUT = 64, 16, 16, 48
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def sentences(count: int) -> Rows:
    """A row's label says which half of the vocabulary its tokens come from."""
    labels, half = torch.randint(2, (count,)), VOCABULARY // 2
    ids = torch.randint(half, (count, LENGTH)) + half * labels[:, None]
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}


def counting(count: int) -> Rows:
    """Each token is one more than the last."""
    ids = (torch.randint(VOCABULARY, (count, 1)) + torch.arange(LENGTH)) % VOCABULARY
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}


def images(count: int) -> Rows:
    """An image's label says whether it is brighter than the noise."""
    labels = torch.randint(2, (count,))
    pixels = torch.randn(count, 3, SIDE, SIDE) + labels.view(-1, 1, 1, 1) - 0.5
    return {"pixel_values": pixels, "labels": labels}


class Model(NamedTuple):
    head: str
    settings: dict[str, int]
    rows: Callable[[int], Rows]


MODELS = {
    "bert": Model(
        "SequenceClassification", {"vocab_size": VOCABULARY, "intermediate_size": 64}, sentences
    ),
    "gpt2": Model("CausalLM", {"vocab_size": VOCABULARY}, counting),
    "vit": Model(
        "ImageClassification",
        {"image_size": SIDE, "patch_size": 4, "intermediate_size": 64},
        images,
    ),
}


def as_dataset(rows: Rows) -> list[Rows]:
    return [dict(zip(rows, row)) for row in zip(*rows.values())]


def train(name: str, updates: int, folder: str) -> tuple[float, float, float]:
    """The held-out loss before and after training, and that of the saved model on the CPU."""
    transformers, optimum = map(importlib.import_module, ("transformers", "optimum.graphcore"))
    head, settings, make_rows = MODELS[name]
    auto: Any = getattr(transformers, f"AutoModelFor{head}")
    torch.manual_seed(0)
    held_out = make_rows(HELD_OUT)
    trainer = optimum.IPUTrainer(
        auto.from_config(transformers.AutoConfig.for_model(name, **SHAPE, **settings)),
        optimum.IPUConfig(
            layers_per_ipu=[1, 1],
            gradient_accumulation_steps=6,
            inference_device_iterations=4,
            executable_cache_dir=f"{folder}/cache",
        ),
        optimum.IPUTrainingArguments(
            folder,
            max_steps=updates,
            learning_rate=5e-3,
            per_device_train_batch_size=2,
            per_device_eval_batch_size=2,
            report_to=[],
            disable_tqdm=True,
        ),
        train_dataset=as_dataset(make_rows(12 * updates)),
        eval_dataset=as_dataset(held_out),
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    with torch.no_grad():
        return before, after, float(auto.from_pretrained(folder).float()(**held_out).loss)


def main() -> int:
    parser = Parser(__doc__)
    parser.option("models", list(MODELS), "which", ["bert"], choices=MODELS)
    parser.option("updates", 40, "how many each model makes", 10)
    flags = parser.parse()
    if importlib.util.find_spec("optimum") is None:
        print("Skipped: it needs optimum-graphcore.")
        return SKIPPED
    emulator.install()
    results = {}
    for name in flags.models:
        with tempfile.TemporaryDirectory() as folder:
            results[name] = train(name, flags.updates, folder)
    for name, (before, after, saved) in results.items():
        print(f"{name}: held-out loss {before:.4f}, then {after:.4f}; saved model {saved:.4f}")
    return int(not all(after < before for before, after, _ in results.values()))


if __name__ == "__main__":
    sys.exit(main())
