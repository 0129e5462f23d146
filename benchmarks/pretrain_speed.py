"""Pre-training speed and memory, side by side with Transformers on the same examples.

python -m benchmarks.pretrain_speed [--layers N] [--rounds N]
"""

from __future__ import annotations

import argparse
import itertools
from functools import partial
from typing import Callable, Mapping, Sequence

import numpy as np
import torch

from benchmarks.common import data_file, take_turns
from ipu_lm.backends.discovery import open_target
from ipu_lm.backends.session import Session
from ipu_lm.backends.state import State
from ipu_lm.config.resolve import resolve_settings
from ipu_lm.program.planner import plan_program
from ipu_lm.tasks.pretrain.settings import PretrainSettings
from ipu_lm.tasks.pretrain.task import PretrainTask

RATE = 1e-4
IGNORED = -100
Steps = Sequence[Mapping[str, np.ndarray]]


def ours(settings: PretrainSettings, steps: Steps) -> Callable[[int], None]:
    task = PretrainTask(settings)
    with open_target(settings.execution) as target:
        program = plan_program(
            task.graph,
            target,
            settings.execution,
            rows=settings.training.global_batch_size,
            outputs=task.training_outputs,
            optimizer=settings.optimizer,
        )
    session = Session(task.graph, program, target, State(task.initial_weights(None)))

    def run_step(step: int) -> None:
        with session:
            session.run({**steps[step], "learning_rate": RATE})

    return run_step


def transformers(settings: PretrainSettings, steps: Steps, trim: bool) -> Callable[[int], None]:
    """With `trim`, a step is sorted by length and each micro-batch cut to its longest example."""
    from transformers import BertConfig, BertForPreTraining

    model = BertForPreTraining(BertConfig(num_hidden_layers=settings.model.layers)).train()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, eps=1e-6, fused=True)
    batches = [their_batch(streams) for streams in steps]

    def run_step(step: int) -> None:
        batch = batches[step]
        lengths = batch["attention_mask"].sum(1)
        order = lengths.argsort() if trim else torch.arange(len(lengths))
        for rows in order.split(settings.execution.micro_batch_size):
            end = int(lengths[rows].max()) if trim else None
            part = {
                name: values[rows, :end] if values.ndim > 1 else values[rows]
                for name, values in batch.items()
            }
            (model(**part).loss * len(rows) / len(order)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def their_batch(streams: Mapping[str, np.ndarray]) -> dict[str, torch.Tensor]:
    labels = np.full_like(streams["input_ids"], IGNORED)
    rows, slots = np.nonzero(streams["masked_weights"])
    labels[rows, streams["masked_positions"][rows, slots]] = streams["masked_ids"][rows, slots]
    batch = {
        "input_ids": streams["input_ids"],
        "token_type_ids": streams["token_type_ids"],
        "attention_mask": streams["segment_ids"] > 0,
        "labels": labels,
        "next_sentence_label": streams["sentence_labels"][:, 0],
    }
    return {name: torch.from_numpy(array).long() for name, array in batch.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()

    flags = {
        "layers": arguments.layers,
        "global_batch_size": arguments.batch,
        "input_files": data_file("text/wikiextractor"),
        "backend": "cpu",
    }
    settings = resolve_settings("pretrain", PretrainSettings, "base_128", flags)
    fed = itertools.islice(PretrainTask(settings).feed().steps(None), arguments.rounds + 1)
    steps = [step.streams for step in fed]
    results = take_turns(
        {
            "ipu-lm": partial(ours, settings, steps),
            "Transformers, sorted": partial(transformers, settings, steps, True),
            "Transformers, padded": partial(transformers, settings, steps, False),
        },
        arguments.rounds,
    )
    tokens = np.mean([np.count_nonzero(streams["segment_ids"]) for streams in steps[1:]])
    print(
        f"\n{arguments.layers} layers, {arguments.batch} examples and {tokens:.0f} tokens a step, "
        f"{torch.get_num_threads()} threads"
    )
    print(f"{'':22}{'tokens/s':>10}{'ipu-lm is':>11}{'peak GiB':>10}")
    for name, (seconds, peak) in results.items():
        ratio = seconds / results["ipu-lm"][0]
        print(f"{name:22}{tokens / seconds:10.1f}{ratio:10.2f}x{peak / 2**30:10.2f}")


if __name__ == "__main__":
    main()
