"""What a user of the first release did, on its public API alone, so that any release can run it.

As a script, this file leaves the user's runs and results in the working folder.
"""

import contextlib
import dataclasses
import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import nn

import ipu_lm
from graphs import Graph, Stream
from ipu_lm import task_kit
from ipu_lm.cli import main  # the `ipu-lm` command

STEPS, STOPPED_AT = 6, 2
ANIMALS, PLACES = ["fox", "owl", "cat", "hen", "elk"], ["barn", "lake", "wood", "hill"]
QUESTION, REVIEW = "where is the fox ?", "the owl is near"
PASSAGE = "the owl lives near the lake . the fox lives near the barn ."
POINTS = np.linspace(-1, 1, 20, dtype=np.float32)[:, None]

_RUN = {"steps": STEPS, "global_batch_size": 8, "learning_rate": 0.01, "warmup_steps": 1}
_RUN.update(backend="cpu", micro_batch_size=4, keep_checkpoints=1, wandb=False)
# At the default, Adam turns the rounding noise in a gradient of zero into whole steps.
_RUN.update(epsilon=1e-3)
_ENCODER = {"hf_model": None, "tokenizer": "vocab.txt", "layers": 1, "hidden_size": 8, "heads": 2}
_ENCODER.update(sequence_length=32, max_positional_length=32, initializer_range=0.3)
_TEXTS = {"train_file": "text.jsonl", "validation_file": "text.jsonl", "eval_batch_size": 8}
_REVIEWS = {"train_file": "reviews.csv", "validation_file": "reviews.csv"}
# Each run's command and flags. The data ends more than once in STEPS updates.
COMMANDS = {
    "squad": (
        "squad",
        {"config": "demo", "train_file": "qa.jsonl", "validation_file": "qa.jsonl", **_ENCODER},
    ),
    "pretrain": (
        "pretrain",
        {"config": "demo", **_TEXTS, **_ENCODER, "eval_steps": 2, "max_eval_steps": 1},
    ),
    "encoder": ("sentiment", {"config": "bert", **_REVIEWS, **_ENCODER}),
    "lstm": ("sentiment", {"config": "demo", **_REVIEWS, "hidden_size": 4, "embed_size": 4}),
}
RUNS = [*COMMANDS, "own"]


@dataclasses.dataclass(frozen=True)
class Model:
    dropout_prob: float = task_kit.option(0.0, "of the hidden units", minimum=0)
    slope: float = task_kit.option(1.0, "of the line to fit")


@dataclasses.dataclass(frozen=True)
class Settings(task_kit.RunSettings):
    model: Model


class Stem(nn.Linear):
    def forward(self, point):
        return super().forward(point).tanh()


class Head(nn.Linear):
    def forward(self, hidden, target, label_weights):
        return {"loss": (super().forward(hidden)[:, 0] - target).square() * label_weights}


def own_graph(dropout):
    number = Stream((), torch.float32)
    inputs = {"point": Stream((1,), torch.float32), "target": number, "label_weights": number}
    stages = {"stem": Stem(1, 4), "dropout": nn.Dropout(dropout), "head": Head(4, 1)}
    graph = Graph(stages, inputs, {"loss": number})
    for weight in graph.parameters():
        weight.data = torch.linspace(-0.5, 1, weight.numel()).view_as(weight)
    return graph


class Fit(task_kit.Task):
    outputs = ("loss",)
    uses_best = True

    def __init__(self, settings):
        self.settings, self.graph = settings, own_graph(settings.model.dropout_prob)

    def fill(self, rows):
        points = POINTS[[index for (index,) in rows]]
        targets, weights = self.settings.model.slope * points[:, 0], [1 / len(rows)] * len(rows)
        return {"point": points, "target": targets, "label_weights": np.float32(weights)}

    def feed(self):
        size, seed = self.settings.training.global_batch_size, self.settings.training.seed
        return task_kit.PackedFeed(np.ones(len(POINTS), int), self.fill, "points", 1, 1, size, seed)

    def initial_weights(self, source):
        return own_graph(0.0).state_dict()

    def evaluation(self):
        return self

    def monitor(self, feed):
        return task_kit.Monitor(self, 2, "fit")

    def score(self, infer, step):
        batches = infer([(index,) for index in range(8)], self.fill)
        return task_kit.Scores({"fit": -sum(float(found["loss"].sum()) for _, found in batches)})

    def export(self, folder, weights, write):
        content = safetensors.torch.save(dict(weights))
        if write:
            task_kit.write_folder(folder, {"model.safetensors": content})


def write_data():
    facts = [(animal, place) for place in PLACES for animal in ANIMALS]
    texts = [f"the {animal} lives near the {place} ." for animal, place in facts]
    questions = [
        {
            "id": str(number),
            "question": f"where is the {animal} ?",
            "context": " ".join([text, *texts[: number % 3]]),
            "answers": [{"text": place, "answer_start": text.index(place)}],
        }
        for number, ((animal, place), text) in enumerate(zip(facts, texts))
    ]
    documents = [{"text": "\n".join(texts[start : start + 7])} for start in range(0, 20, 4)]
    reviews = [f"{text},{'positive' if 'o' in text else 'negative'}" for text in texts]
    words = ["the", "lives", "near", "where", "is", "?", ".", *ANIMALS, *PLACES]
    for name, lines in {
        "qa.jsonl": map(json.dumps, questions),
        "text.jsonl": map(json.dumps, documents),
        "reviews.csv": ["text,label", *reviews],
        "vocab.txt": ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words],
    }.items():
        Path(name).write_bytes("".join(f"{line}\n" for line in lines).encode())


def command(name, **flags):
    """Run an `ipu-lm` command, which must succeed, and return what it printed."""
    words = [word for flag, value in flags.items() for word in (f"--{flag}", str(value))]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main([name, *words])
    assert status == 0, output.getvalue()
    return output.getvalue()


def run(name, dropout, **changes):
    """Start or continue one of RUNS, in its default folder."""
    flags = {**_RUN, "dropout_prob": dropout, **changes}
    if name == "own":
        with contextlib.suppress(KeyboardInterrupt if "max_hours" in flags else ()):
            task_kit.run_task(Fit, Settings, slope=2.0, **flags)
    else:
        task, own_flags = COMMANDS[name]
        command(task, **{**own_flags, **flags})


def predictions(name, model):
    """What `answer` or `classify` says with the model of a run."""
    if name == "squad":
        flags = {"question": QUESTION, "passage": PASSAGE}
        return json.loads(command("answer", model=model, backend="cpu", **flags))
    return json.loads(command("classify", model=model, backend="cpu", text=REVIEW))


def losses_of_train(dropout):
    data = {"point": POINTS, "target": 2 * POINTS[:, 0], "label_weights": POINTS[:, 0] + 2}
    settings = {"global_batch_size": 8, "steps": STEPS, "backend": "cpu"}
    return ipu_lm.train(own_graph(dropout), data, learning_rate=0.1, **settings).losses


def leave_runs(dropout):
    """Keep each run in stopped/NAME and in finished/NAME, and the other results in a file."""
    write_data()
    results = {"train": losses_of_train(dropout), "predictions": {}}
    for name in RUNS:
        for _ in range(STOPPED_AT):
            run(name, dropout, max_hours=1e-9)  # It stops after one update.
        shutil.copytree("runs", f"stopped/{name}")
        shutil.rmtree("runs")
        run(name, dropout)
        if name in ("squad", "encoder", "lstm"):
            results["predictions"][name] = predictions(name, *Path("runs").iterdir())
        shutil.copytree("runs", f"finished/{name}")
        shutil.rmtree("runs")
    Path("results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    assert Path(ipu_lm.__file__).parents[1] == Path(sys.argv[1]), "another release was imported"
    leave_runs(dropout=float(sys.argv[2]))
