"""Pre-training at length 128: speed and memory, beside Transformers on the same examples.

ipu-lm's time includes masking. `BertForPreTraining` is given the examples ready masked, has SDPA
and fused AdamW, and takes whichever of its micro-batch sizes proves fastest.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Mapping

import numpy as np

from benchmarks.support.arguments import Parser
from benchmarks.support.baseline import IGNORED, Baseline, Examples
from benchmarks.support.data import wikipedia_files
from benchmarks.support.ours import Job, Streams
from benchmarks.support.turns import print_comparison, take_turns


def new_bert(encoder: Mapping[str, Any]) -> Any:
    from transformers import BertConfig, BertForPreTraining

    config = BertConfig(
        num_hidden_layers=encoder["layers"],
        hidden_size=encoder["hidden_size"],
        num_attention_heads=encoder["heads"],
        intermediate_size=encoder["feed_forward_size"],
        attn_implementation="sdpa",
    )
    return BertForPreTraining(config)


def unpack_examples(streams: Streams) -> Examples:
    """A streamed corpus has one example in each row."""
    labels = np.full_like(streams["input_ids"], IGNORED)
    rows, slots = np.nonzero(streams["masked_weights"])
    labels[rows, streams["masked_positions"][rows, slots]] = streams["masked_ids"][rows, slots]
    return [
        {
            "input_ids": streams["input_ids"][row, real],
            "token_type_ids": streams["token_type_ids"][row, real],
            "labels": labels[row, real],
            "next_sentence_label": streams["sentence_labels"][row, 0],
        }
        for row, real in enumerate(streams["segment_ids"] > 0)
    ]


def main() -> None:
    parser = Parser(__doc__)
    parser.option("preset", "base_128", "a BERT preset", quick="tiny")
    parser.option("batch", 16, "examples a step", quick=2)
    parser.option("rounds", 3, "timed steps, after one to warm up", quick=1)
    parser.option("baseline_micro_batch", [2, 4, 8, 16], "sizes to try", quick=[2])
    arguments = parser.parse()

    files = wikipedia_files()[: 1 if arguments.quick else None]
    job = Job("pretrain", arguments.preset, global_batch_size=arguments.batch, input_files=files)
    steps = [unpack_examples(streams) for streams in job.steps(arguments.rounds + 1)]
    make_model = partial(new_bert, job.task().stored_architecture())
    contenders = {"ipu-lm": partial(job.contender, arguments.rounds)}
    for name, pad_to in ("sorted", None), ("padded", job.settings.model.sequence_length):
        baseline = Baseline(make_model, pad_to=pad_to).tuned(
            arguments.baseline_micro_batch, steps[0]
        )
        contenders[f"Transformers, {name}"] = partial(baseline.contender, steps)
    timings = take_turns(contenders, arguments.rounds)
    tokens = [sum(len(example["input_ids"]) for example in step) for step in steps[1:]]
    title = f"{arguments.preset}, batch {arguments.batch} of {np.mean(tokens):.0f} tokens"
    print_comparison(title, timings, "tokens", tokens)


if __name__ == "__main__":
    main()
