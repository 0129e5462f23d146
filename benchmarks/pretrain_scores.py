"""Pre-training scores of published weights: BERT-base on TFRecords, and SKEP from BERT-tiny."""

from __future__ import annotations

import ipu_lm
from benchmarks.pretrain_learning import print_heads
from benchmarks.support.arguments import BASE, TINY, Parser
from benchmarks.support.data import LEXICON, TFRECORD, wikipedia_files
from benchmarks.support.ours import Job
from benchmarks.support.processes import use_one_thread
from benchmarks.support.runs import run_once


def score_records(model: str) -> None:
    flags = {"hf_model": model, "validation_file": TFRECORD.path(), "do_train": False}
    metrics = run_once(ipu_lm.pretrain, "base_128", **flags).metrics
    names = ("masked_lm_loss", "masked_lm_accuracy", "next_sentence_loss")
    print(f"{model}:", ", ".join(f"{name} {metrics[name]:.3f}" for name in names), flush=True)


def continue_with_skep(steps: int, eval_steps: int, files: int) -> None:
    *train, held_out = wikipedia_files()[:files]
    flags = {
        "hf_model": TINY,
        "input_files": train,
        "validation_file": held_out,
        "lexicon": LEXICON.path(),
        "sequence_length": 64,
        "global_batch_size": 16,
        "micro_batch_size": 16,
        "steps": steps,
        "learning_rate": 5e-4,
        "max_eval_steps": eval_steps,
    }
    run = run_once(ipu_lm.pretrain, "skep", **flags)
    print(f"SKEP from {TINY}: {steps} updates, {run.cpu_minutes:.1f} CPU minutes")
    print_heads(run.metrics, Job("pretrain", "skep", **flags).task().evaluation().streams)


def main() -> None:
    parser = Parser(__doc__)
    parser.option("model", BASE, "to score on the records", quick=TINY)
    parser.option("steps", 300, "SKEP's updates", quick=2)
    parser.option("max_eval_steps", 100, "SKEP's", quick=2)
    parser.option("files", 8, "of Wikipedia; the last of them is held out", quick=2)
    arguments = parser.parse()
    use_one_thread()
    score_records(arguments.model)
    continue_with_skep(arguments.steps, arguments.max_eval_steps, arguments.files)


if __name__ == "__main__":
    main()
