"""The planner's step time against that of training over two one-thread processes.

Each model trains with random weights and full rows. The decoder is Transformers' Llama, cut by
`to_graph`, with a head that is tied to its embeddings.
"""

from __future__ import annotations

import dataclasses
import itertools
import time
from contextlib import closing
from functools import partial
from statistics import median
from typing import Any, Sequence

import numpy as np

import ipu_lm
from benchmarks.planner_memory import ROWS, full_rows, random_state
from benchmarks.support.arguments import Parser
from benchmarks.support.processes import in_joined_processes, seconds_together
from benchmarks.support.shapes import MODELS, weightless_graph
from graphs import Graph
from ipu_lm.api.adapter import for_training
from ipu_lm.api.examples import weighted
from ipu_lm.backends.session import Session, open_target
from ipu_lm.core import distributed
from ipu_lm.program.optimizer import Optimizer
from ipu_lm.program.planner import make_plan
from ipu_lm.program.settings import ExecutionSettings

DECODER, TOLERANCE = "Llama", 0.25
SCHEDULES: dict[str, dict[str, Any]] = {
    "replicas": {},
    "replicas-in-phases": {"layers_per_phase": 1},
    "1f1b": {"pipeline_stages": 2},
    "zero_bubble": {"pipeline_stages": 2, "pipeline_order": "zero_bubble"},
    "interleaved": {"pipeline_stages": 2, "pipeline_order": "interleaved"},
    "afab-recompute": {"pipeline_stages": 2, "pipeline_order": "afab", "recompute": True},
}


def graph_and_step(model: str) -> tuple[Graph, dict[str, Any]]:
    if model != DECODER:
        graph = weightless_graph(model, slots=1)
        return graph, full_rows(graph)
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_attention_heads": 6}
    config = LlamaConfig(vocab_size=8192, num_hidden_layers=8, tie_word_embeddings=True, **sizes)
    ids = np.random.default_rng(0).integers(config.vocab_size, size=(ROWS, 256))
    data = {"input_ids": ids, "labels": ids}
    graph = for_training(ipu_lm.to_graph(LlamaForCausalLM(config), data))
    graph.keep_outputs(["loss"])
    return graph, {**weighted(graph, data), "learning_rate": 1e-5}


def compare(models: Sequence[str], schedules: Sequence[str], precision: Any, steps: int) -> Any:
    """The estimated and the measured seconds, by model and schedule."""
    found, common = {}, ExecutionSettings(backend="cpu", precision=precision, micro_batch_size=1)
    with open_target(common, only_planning=True) as target:
        for model in models:
            graph, step = graph_and_step(model)
            for schedule in schedules:
                settings = dataclasses.replace(common, **SCHEDULES[schedule])
                plan = make_plan(graph, target, settings, rows=ROWS, optimizer=Optimizer())
                distributed.barrier()
                began, estimate = time.perf_counter(), plan.step_seconds
                planning = time.perf_counter() - began
                session = Session(graph, plan.program, target, random_state(graph))
                with closing(session), session:
                    times = [seconds_together(partial(session.run, step)) for _ in range(steps + 1)]
                found[model, schedule] = estimate, (measured := median(times[1:]))
                if distributed.rank() == 0:
                    figures = f"{estimate:.3f} | {measured:.3f} | {estimate / measured - 1:+.0%}"
                    print(f"| {model} | {schedule} | {figures} | {planning:.1f} |", flush=True)
    return found


def main() -> None:
    parser = Parser(__doc__)
    models, known = ["MiniLM-L6", "BERT-base", DECODER], [*MODELS, DECODER]
    parser.option("models", models, "their shapes", quick=["BERT-tiny"], choices=known)
    parser.option("schedules", list(SCHEDULES), "to compare", quick=["1f1b"], choices=SCHEDULES)
    parser.option("precision", "float32", "to train in", choices=("float32", "bfloat16"))
    parser.option("steps", 3, "timed steps, after one to warm up", quick=1)
    arguments = parser.parse()
    print("| Model | Schedule | Estimate, s | Measured, s | Error | Estimating, s |", flush=True)
    chosen = arguments.models, arguments.schedules, arguments.precision, arguments.steps
    found = in_joined_processes(2, compare, *chosen)
    in_order = [
        found[model, slow][0] > found[model, fast][0]
        for model in arguments.models
        for slow, fast in itertools.permutations(arguments.schedules, 2)
        if found[model, slow][1] > (1 + TOLERANCE) * found[model, fast][1]
    ]
    print(f"{sum(in_order)} of {len(in_order)} pairs over {TOLERANCE:.0%} apart are in order")


if __name__ == "__main__":
    main()
