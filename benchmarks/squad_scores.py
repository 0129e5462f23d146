"""Scores on English XQuAD: of small models after an epoch on SQuAD, and of a published model."""

from __future__ import annotations

import tempfile

import ipu_lm
from benchmarks.support.arguments import DISTILBERT_SQUAD, TINY, Parser
from benchmarks.support.data import SQUAD, XQUAD, write_slice
from benchmarks.support.runs import run_once

# Each checkpoint with its learning rate, or None if it is scored as it comes.
MODELS = {
    "BERT-tiny": (TINY, 5e-4),
    "MiniLM": ("sentence-transformers/all-MiniLM-L6-v2", 2e-4),
    "DistilBERT": (DISTILBERT_SQUAD, None),
}
ONE_EPOCH = {"epochs": 1, "global_batch_size": 32}


def main() -> None:
    parser = Parser(__doc__)
    parser.option("models", list(MODELS), "which to score", quick=["BERT-tiny"], choices=MODELS)
    parser.option("dropouts", [0.1, 0.15], "a training run for each", quick=[0.1])
    parser.option("precision", "float32", "of every run", choices=("float32", "bfloat16"))
    arguments = parser.parse()

    with tempfile.TemporaryDirectory() as folder:
        train, validation = (
            write_slice(file, 2, folder) if arguments.quick else file.path()
            for file in (SQUAD, XQUAD)
        )
        for name in arguments.models:
            model, rate = MODELS[name]
            training = {"train_file": train, "learning_rate": rate, **ONE_EPOCH}
            runs = {f"dropout {p}": {**training, "dropout_prob": p} for p in arguments.dropouts}
            for label, flags in (runs if rate else {"as published": {"do_train": False}}).items():
                run = run_once(
                    ipu_lm.squad,
                    "tiny",
                    hf_model=model,
                    validation_file=validation,
                    precision=arguments.precision,
                    **flags,
                )
                print(
                    f"{model}, {label}: exact match {run.metrics['exact_match']:.1f}, "
                    f"F1 {run.metrics['f1']:.1f}, in {run.cpu_minutes:.1f} CPU minutes",
                    flush=True,
                )


if __name__ == "__main__":
    main()
