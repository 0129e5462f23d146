"""SQuAD training speed and memory, side by side with Transformers on the same examples.

python -m benchmarks.squad_speed [--model NAME] [--rounds N]
"""

from __future__ import annotations

import argparse
import itertools
from functools import partial
from typing import Any, Callable, Sequence

import numpy as np
import torch

from benchmarks.common import squad_settings, take_turns, unpack_examples
from ipu_lm.backends.discovery import open_target
from ipu_lm.backends.session import Session
from ipu_lm.backends.state import State
from ipu_lm.program.planner import plan_program
from ipu_lm.tasks.squad.settings import SquadSettings
from ipu_lm.tasks.squad.task import SquadTask

RATE = 3e-5


def ours(settings: SquadSettings, steps: int) -> Callable[[int], None]:
    """Reading, planning and packing are as in `run_squad.py`; packing is timed."""
    task = SquadTask(settings)
    feed = task.feed()
    with open_target(settings.execution) as target:
        program = plan_program(
            task.graph,
            target,
            settings.execution,
            rows=feed.most_rows(steps),
            optimizer=settings.optimizer,
        )
    session = Session(task.graph, program, target, State(task.initial_weights(None)))
    session.__enter__()  # for the life of the process, so that attaching is not timed

    def run_step(step: int) -> None:
        session.run({**next(feed.steps({"step": step})).streams, "learning_rate": RATE})

    return run_step


def transformers(
    name: str, steps: Sequence[list[dict[str, Any]]], micro_batch: int, pad_to: int | None
) -> Callable[[int], None]:
    """With `pad_to` every example has that length; without, a step is sorted by length."""
    from transformers import AutoModelForQuestionAnswering, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    model = AutoModelForQuestionAnswering.from_pretrained(name).train()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, eps=1e-6, fused=True)

    def run_step(step: int) -> None:
        examples = steps[step]
        if pad_to is None:
            examples = sorted(examples, key=lambda example: len(example["input_ids"]))
        for start in range(0, len(examples), micro_batch):
            part = examples[start : start + micro_batch]
            (model(**collate(part, pad_to)).loss * len(part) / len(examples)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def collate(examples: list[dict[str, Any]], length: int | None) -> dict[str, torch.Tensor]:
    lengths = np.array([len(example["input_ids"]) for example in examples])
    length = length or lengths.max()
    batch = {"attention_mask": np.arange(length) < lengths[:, None]}
    for name in ("input_ids", "token_type_ids"):
        batch[name] = np.stack([np.pad(e[name], (0, length - len(e[name]))) for e in examples])
    for name in ("start_positions", "end_positions"):
        batch[name] = np.array([example[name] for example in examples])
    return {name: torch.from_numpy(array).long() for name, array in batch.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--baseline_micro_batch", type=int, default=4)
    arguments = parser.parse_args()

    settings = squad_settings(arguments.model, arguments.batch)
    count = arguments.rounds + 1
    fed = itertools.islice(SquadTask(settings).feed().steps(None), count)
    steps = [unpack_examples(step.streams) for step in fed]
    baseline = partial(transformers, arguments.model, steps, arguments.baseline_micro_batch)
    results = take_turns(
        {
            "ipu-lm": partial(ours, settings, count),
            "Transformers, sorted": partial(baseline, None),
            "Transformers, padded": partial(baseline, settings.model.sequence_length),
        },
        arguments.rounds,
    )
    print(f"\n{arguments.model}, batch {arguments.batch}, {torch.get_num_threads()} threads")
    print(f"{'':22}{'samples/s':>10}{'ipu-lm is':>11}{'peak GiB':>10}")
    for name, (seconds, peak) in results.items():
        ratio = seconds / results["ipu-lm"][0]
        print(f"{name:22}{arguments.batch / seconds:10.2f}{ratio:10.2f}x{peak / 2**30:10.2f}")


if __name__ == "__main__":
    main()
