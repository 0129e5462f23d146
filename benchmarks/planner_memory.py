"""The planner's memory estimate against the peak resident memory of training on a CPU (Linux).

    python benchmarks/planner_memory.py [--models MODEL ...] [--executions EXECUTION ...]

Each case trains with random weights and full rows in a fresh process. What that process held once
its imports were done is subtracted, as the estimate leaves it out.
"""

from __future__ import annotations

import argparse
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

from graphs import Graph
from graphs.encoder import EncoderConfig
from graphs.span import span_graph
from ipu_lm.backends.session import Session
from ipu_lm.backends.state import LazyTensors, State
from ipu_lm.program.optimizer import Optimizer
from ipu_lm.program.plan import describe_plan
from ipu_lm.program.planner import plan_program
from ipu_lm.program.settings import ExecutionSettings
from ipu_lm.program.target import Target

LENGTH, MICRO_BATCH_SIZE, ROWS, STEPS = 384, 2, 4, 2
MODELS = {
    "MiniLM-L6": EncoderConfig(30522, 384, 6, 12, 1536),
    "DistilBERT": EncoderConfig(30522, 768, 6, 12, 3072, token_types=0),
    "BERT-base": EncoderConfig(30522, 768, 12, 12, 3072),
}
EXECUTIONS = {
    "one-phase": {},
    "layer-a-phase": {"layers_per_phase": 1},
    "disk": {"offload": "disk"},
    "1f1b": {"schedule": "pipelined"},
    "afab-recompute": {"schedule": "pipelined", "pipeline_order": "afab", "recompute": True},
}


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def full_rows(graph: Graph) -> dict:
    """One example as long as its row, which needs the most memory for attention."""
    streams = {name: np.ones((ROWS, *s.shape), np.int32) for name, s in graph.inputs.items()}
    streams["input_ids"] = np.random.default_rng(0).integers(30522, size=(ROWS, LENGTH))
    streams["position_ids"] *= np.arange(LENGTH, dtype=np.int32)
    return {**streams, "label_weights": np.full((ROWS, 1), 1 / ROWS), "learning_rate": 1e-5}


def measure(model: str, execution: str) -> tuple[int, int, int]:
    """The estimate, the measured peak above the imports, and the imports."""
    with torch.device("meta"):
        graph = span_graph(MODELS[model], LENGTH, slots=1)
    imports = peak_resident_bytes()
    settings = ExecutionSettings(micro_batch_size=MICRO_BATCH_SIZE, **EXECUTIONS[execution])
    program = plan_program(graph, Target(), settings, rows=ROWS, optimizer=Optimizer())
    estimate = describe_plan(graph, program, Target()).memory[0].total
    shapes = {name: tensor.shape for name, tensor in graph.named_parameters()}
    weights = LazyTensors(shapes, lambda name: torch.empty(shapes[name]).normal_(std=0.02))
    session = Session(graph, program, Target(), State(weights))
    with session:
        session.run_steps([full_rows(graph)] * STEPS)
    session.close()
    return estimate, peak_resident_bytes() - imports, imports


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--executions", nargs="+", choices=EXECUTIONS, default=list(EXECUTIONS))
    arguments = parser.parse_args()
    print("| Model | Execution | Estimate, MB | Measured, MB | Error | Imports, MB |")
    print("|---|---|--:|--:|--:|--:|")
    for model in arguments.models:
        for execution in arguments.executions:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                estimate, measured, imports = fresh.submit(measure, model, execution).result()
            figures = (
                f"{estimate / 1e6:.0f} | {measured / 1e6:.0f} | {estimate / measured - 1:+.0%}"
            )
            print(f"| {model} | {execution} | {figures} | {imports / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main()
