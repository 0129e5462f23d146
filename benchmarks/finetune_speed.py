"""LoRA on GSM8K's chats: speed and memory, beside Transformers with PEFT on the same chats.

A round is one update. Transformers has each step sorted by length, SDPA, fused AdamW, frozen
weights in the run's precision, and glibc keeping freed memory.
"""

from __future__ import annotations

import tempfile
from functools import partial

import numpy as np

from benchmarks.support.arguments import Parser
from benchmarks.support.baseline import IGNORED, Baseline, Examples
from benchmarks.support.chats import CHAT_MODEL, lora_model, read_pairs, write_pairs
from benchmarks.support.data import GSM8K_TRAIN
from benchmarks.support.ours import Job, Streams
from benchmarks.support.turns import print_comparison, take_turns
from ipu_lm.tasks.finetune import demo


def unpack_examples(streams: Streams) -> Examples:
    """Our labels are one token ahead of the input, and Transformers shifts its own."""
    examples = []
    for ids, labels, segments in zip(*map(streams.get, ("input_ids", "labels", "attention_mask"))):
        for own in (segments == number for number in range(1, segments.max() + 1)):
            tokens = np.append(ids[own], max(labels[own][-1], 0))
            examples.append({"input_ids": tokens, "labels": np.append(IGNORED, labels[own])})
    return examples


def main() -> None:
    parser = Parser(__doc__)
    parser.option("model", CHAT_MODEL, "a chat model, or `demo`", quick="demo")
    parser.option("precision", "bfloat16", "of both", "float32", choices=("bfloat16", "float32"))
    parser.option("batch", 16, "chats a step", quick=2)
    parser.option("rounds", 9, "timed steps, after one to warm up", quick=1)
    parser.option("baseline_micro_batch", [2, 4, 8], "sizes to try, in chats", quick=[2])
    arguments = parser.parse()
    precision, rounds, batch = arguments.precision, arguments.rounds, arguments.batch
    model = str(demo.model_folder()) if arguments.model == "demo" else arguments.model

    with tempfile.TemporaryDirectory() as folder:
        chats = write_pairs(folder, "train.jsonl", read_pairs(GSM8K_TRAIN, 40 * batch))
        flags = {"hf_model": model, "global_batch_size": batch, "precision": precision}
        job = Job("finetune", "chat", train_file=chats, held_out=0, **flags)
        steps = [unpack_examples(streams) for streams in job.steps(rounds + 1)]
        make_model = partial(lora_model, model, precision)
        baseline = Baseline(make_model, precision=precision, keeps_freed_memory=True)
        baseline = baseline.tuned(arguments.baseline_micro_batch, steps[0])
        contenders = {
            "ipu-lm": partial(job.contender, rounds),
            "Transformers with PEFT": partial(baseline.contender, steps),
        }
        timings = take_turns(contenders, rounds)
    print_comparison(f"{arguments.model}, {precision}, batch {batch}", timings, "chats", batch)


if __name__ == "__main__":
    main()
