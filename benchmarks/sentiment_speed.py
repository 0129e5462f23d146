"""Training speed of the LSTM on IMDB, beside the same model as a plain nn.LSTM padded to 500."""

from __future__ import annotations

from functools import partial
from typing import Any, Sequence

import torch
from torch import Tensor, nn

from benchmarks.support.arguments import Parser
from benchmarks.support.data import imdb_flags
from benchmarks.support.ours import RATE, Job, Streams
from benchmarks.support.turns import Round, print_comparison, take_turns
from graphs.lstm import LstmConfig

STEPS_A_ROUND = 3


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


def padded(settings: Any, config: LstmConfig, steps: Sequence[Streams]) -> Round:
    model = PaddedLstm(config)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(trained, RATE)
    if settings.optimizer.name == "sgd":
        optimizer = torch.optim.SGD(trained, RATE, settings.optimizer.momentum)

    def run_round(number: int) -> None:
        for step in steps[number * STEPS_A_ROUND :][:STEPS_A_ROUND]:
            logits = model(torch.from_numpy(step["word_ids"]))
            labels = torch.from_numpy(step["labels"][:, 0]).long()
            nn.functional.cross_entropy(logits, labels).backward()
            optimizer.step()
            optimizer.zero_grad()

    return run_round


def main() -> None:
    parser = Parser(__doc__)
    parser.option("preset", "lstm", "an LSTM preset; `demo` has synthetic reviews", quick="demo")
    parser.option("rounds", 7, "timed rounds, after one to warm up", quick=1)
    arguments = parser.parse()
    preset, rounds = arguments.preset, arguments.rounds

    job = Job("sentiment", preset, **({} if preset == "demo" else imdb_flags()))
    steps = job.steps((rounds + 1) * STEPS_A_ROUND)
    contenders = {
        "ipu-lm": partial(job.contender, rounds, STEPS_A_ROUND),
        "nn.LSTM, padded": partial(padded, job.settings, job.task().model.config, steps),
    }
    batch = job.settings.training.global_batch_size
    timings = take_turns(contenders, rounds)
    print_comparison(f"{preset}, batch {batch}", timings, "reviews", STEPS_A_ROUND * batch)


if __name__ == "__main__":
    main()
