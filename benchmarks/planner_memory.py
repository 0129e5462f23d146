"""The planner's memory estimate against the peak resident memory of training on one CPU thread.

Each case trains with random weights and full rows in a fresh process. What that process held once
its imports were done is subtracted, as the estimate leaves it out.
"""

from __future__ import annotations

import itertools
from contextlib import closing
from typing import Any

import numpy as np
import torch

from benchmarks.support.arguments import Parser
from benchmarks.support.processes import in_fresh_process, peak_memory, use_one_thread
from benchmarks.support.shapes import LENGTH, MODELS, VOCABULARY, weightless_graph
from graphs import Graph
from ipu_lm.backends.session import Session
from ipu_lm.core.state import LazyTensors, State
from ipu_lm.program.optimizer import Optimizer
from ipu_lm.program.planner import make_plan
from ipu_lm.program.settings import ExecutionSettings
from ipu_lm.program.target import Target

MICRO_BATCH_SIZE, ROWS, STEPS = 2, 4, 2
EXECUTIONS: dict[str, dict[str, Any]] = {
    "one-phase": {},
    "layer-a-phase": {"layers_per_phase": 1},
    "1f1b": {"schedule": "pipelined"},
    "afab-recompute": {"schedule": "pipelined", "pipeline_order": "afab", "recompute": True},
    "disk": {"offload": "disk"},
}


def random_state(graph: Graph) -> State:
    """Each weight is drawn when it is asked for, as it would be read from a file."""
    shapes = {name: tensor.shape for name, tensor in graph.named_parameters()}
    return State(LazyTensors(shapes, lambda name: torch.empty(shapes[name]).normal_(std=0.02)))


def full_rows(graph: Graph) -> dict[str, Any]:
    """One example as long as its row, which needs the most memory for attention."""
    streams = {name: np.ones((ROWS, *s.shape), np.int32) for name, s in graph.inputs.items()}
    streams["input_ids"] = np.random.default_rng(0).integers(VOCABULARY, size=(ROWS, LENGTH))
    streams["position_ids"] *= np.arange(LENGTH, dtype=np.int32)
    return {**streams, "label_weights": np.full((ROWS, 1), 1 / ROWS), "learning_rate": 1e-5}


def measure(model: str, execution: str) -> tuple[int, int, int]:
    """The estimate, the measured peak, and the part of it that the imports took."""
    graph = weightless_graph(model, slots=1)
    imports = peak_memory()
    settings = ExecutionSettings(micro_batch_size=MICRO_BATCH_SIZE, **EXECUTIONS[execution])
    plan = make_plan(graph, Target(), settings, rows=ROWS, optimizer=Optimizer())
    with closing(Session(graph, plan.program, Target(), random_state(graph))) as session, session:
        session.run_steps([full_rows(graph)] * STEPS)
    return plan.memory[0].total, peak_memory(), imports


def main() -> None:
    parser = Parser(__doc__)
    models = ["MiniLM-L6", "DistilBERT", "BERT-base"]
    parser.option("models", models, "which shapes", quick=["BERT-tiny"], choices=MODELS)
    parser.option("executions", list(EXECUTIONS), "which", quick=["disk"], choices=EXECUTIONS)
    arguments = parser.parse()
    use_one_thread()
    print("| Model | Execution | Estimate, MB | Measured, MB | Error | Imports, MB |")
    print("|---|---|--:|--:|--:|--:|")
    for model, execution in itertools.product(arguments.models, arguments.executions):
        estimate, peak, imports = in_fresh_process(measure, model, execution)
        measured = peak - imports
        figures = f"{estimate / 1e6:.0f} | {measured / 1e6:.0f} | {estimate / measured - 1:+.0%}"
        print(f"| {model} | {execution} | {figures} | {imports / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main()
