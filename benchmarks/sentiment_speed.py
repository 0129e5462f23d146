"""Training speed of the LSTM on IMDB, beside the same model as a plain nn.LSTM padded to 500."""

from __future__ import annotations

import argparse
import itertools
from functools import partial
from typing import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.common import data_file, take_turns
from graphs.classifier import lstm_classifier
from graphs.lstm import LstmConfig
from ipu_lm.backends.discovery import open_target
from ipu_lm.backends.session import Session
from ipu_lm.config.resolve import resolve_settings
from ipu_lm.program.planner import plan_program
from ipu_lm.tasks.sentiment.settings import SentimentSettings
from ipu_lm.tasks.sentiment.task import SentimentTask

RATE = 1e-3
STEPS_A_ROUND = 3

Steps = Sequence[Mapping[str, np.ndarray]]


def ours(settings: SentimentSettings, config: LstmConfig, rounds: Sequence[Steps]) -> Callable:
    graph, rows = lstm_classifier(config, 2), settings.training.global_batch_size
    with open_target(settings.execution) as target:
        program = plan_program(
            graph, target, settings.execution, rows=rows, optimizer=settings.optimizer
        )
    session = Session(graph, program, target)

    def run_round(number: int) -> None:
        with session:
            session.run_steps([{**step, "learning_rate": RATE} for step in rounds[number]])

    return run_round


class PaddedLstm(nn.Module):
    """It reads padding like any word. All its word vectors are frozen, which saves it time."""

    def __init__(self, config: LstmConfig) -> None:
        super().__init__()
        words = config.frozen_words + config.learned_words
        self.embedding = nn.Embedding(words, config.embed_size).requires_grad_(False)
        self.lstm = nn.LSTM(
            config.embed_size, config.hidden_size, config.layers, bidirectional=config.bidirectional
        )
        self.takes_max = config.pooling == "max"
        self.classifier = nn.Linear(config.output_size * (1 if self.takes_max else 2), 2)

    def forward(self, word_ids: Tensor) -> Tensor:
        outputs = self.lstm(self.embedding(word_ids.t()))[0]
        pooled = outputs.amax(0) if self.takes_max else torch.cat([outputs[0], outputs[-1]], -1)
        return self.classifier(pooled)


def padded(settings: SentimentSettings, config: LstmConfig, rounds: Sequence[Steps]) -> Callable:
    model = PaddedLstm(config)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(trained, RATE)
    if settings.optimizer.name == "sgd":
        optimizer = torch.optim.SGD(trained, RATE, settings.optimizer.momentum)

    def run_round(number: int) -> None:
        for step in rounds[number]:
            logits = model(torch.from_numpy(step["word_ids"]))
            labels = torch.from_numpy(step["labels"][:, 0]).long()
            nn.functional.cross_entropy(logits, labels).backward()
            optimizer.step()
            optimizer.zero_grad()

    return run_round


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="lstm")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    flags = {
        "backend": "cpu",
        "aclimdb_path": data_file("imdb/aclImdb-labelled.tar.gz"),
        "glove_path": data_file("imdb/glove.6B.50d.10k.txt.gz"),
    }
    settings = resolve_settings("sentiment", SentimentSettings, arguments.config, flags)
    task = SentimentTask(settings)
    steps = (step.streams for step in task.feed().steps(None))
    rounds = [list(itertools.islice(steps, STEPS_A_ROUND)) for _ in range(arguments.rounds + 1)]
    work = settings, task.model.config, rounds
    results = take_turns(
        {"ipu-lm": partial(ours, *work), "nn.LSTM, padded": partial(padded, *work)},
        arguments.rounds,
    )
    batch = settings.training.global_batch_size
    print(f"\n{arguments.config}, batch {batch}, {torch.get_num_threads()} threads")
    print(f"{'':18}{'reviews/s':>10}{'ipu-lm is':>11}")
    for name, (seconds, _) in results.items():
        ratio = seconds / results["ipu-lm"][0]
        print(f"{name:18}{STEPS_A_ROUND * batch / seconds:10.1f}{ratio:10.2f}x")


if __name__ == "__main__":
    main()
