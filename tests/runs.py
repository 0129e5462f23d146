"""Running the command line in the test's own process, on data small enough to take a moment."""

import json
import socket
import sys
from pathlib import Path

from ipu_lm.cli import main
from ipu_lm.tasks.sentiment.reviews import Columns, read_labelled
from ipu_lm.tasks.squad.synthetic import generate_questions
from ipu_lm.training.checkpoints import latest_checkpoint

ROOT = Path(__file__).resolve().parents[1]
# Keeps torch.distributed off the network.
LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def flags(**values):
    arguments = []
    for name, value in values.items():
        items = value if isinstance(value, (list, tuple)) else [value]
        arguments += [f"--{name}", *map(str, items)]
    return arguments


def write_questions(path, count=20, split="train"):
    records = [
        {
            "id": question.id,
            "question": question.question,
            "context": question.context,
            "answers": [{"text": a.text, "answer_start": a.start} for a in question.answers],
        }
        for question in generate_questions(split)[:count]
    ]
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def squad_arguments(**changes):
    """20 questions at 8 a step: three steps an epoch, the last one short."""
    if not Path("questions.jsonl").exists():
        write_questions("questions.jsonl")
    values = {
        "config": "demo",
        "train_file": "questions.jsonl",
        "validation_file": "questions.jsonl",
        "hidden_size": 16,
        "heads": 2,
        "global_batch_size": 8,
        "micro_batch_size": 2,
        "steps": 5,
        "log_steps": 1,
        "do_eval": False,
        "backend": "cpu",
        "executable_cache_dir": "executables",
        "output_dir": "run",
        **changes,
    }
    return ["squad", *flags(**values)]


def squad(**changes):
    return main(squad_arguments(**changes))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def torchrun(*arguments):
    """The command, with a meeting place of its own on this machine."""
    meeting = ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", *meeting, *map(str, arguments)]


def log_of(folder="run", name="log.jsonl"):
    return [json.loads(line) for line in Path(folder, name).read_text().splitlines()]


def metrics_of(folder="run"):
    return json.loads(Path(folder, "metrics.json").read_text())


def weights_of(folder="run"):
    return dict(latest_checkpoint(Path(folder, "checkpoints")).state.weights)


def only_error(capsys):
    """What was written to standard error, which must be a single line."""
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    return line


def read_reviews(path, labels, *columns):
    return read_labelled(path, Columns(*columns)).reviews(labels)
