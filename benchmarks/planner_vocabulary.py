"""Plans for Transformers models with large vocabularies on a POD16, beside PopXL's own count.

The count is the emulator's peak of live tensors in the program that the back end builds. All layers
are alike, so that program is built with one of them, and for one replica.
"""

from __future__ import annotations

import time
from contextlib import closing
from typing import Any

import numpy as np
import torch
import transformers

import ipu_lm
from benchmarks.support.arguments import Parser
from graphs import Graph
from ipu_lm.api.adapter import for_training
from ipu_lm.backends.session import Session
from ipu_lm.core.state import LazyTensors, State
from ipu_lm.emulator.popxl._engine.counting import count
from ipu_lm.program.optimizer import Optimizer
from ipu_lm.program.planner import plan_program
from ipu_lm.program.program import Program
from ipu_lm.program.settings import ExecutionSettings
from ipu_lm.program.target import Target

_GPT2, _XLMR = transformers.GPT2LMHeadModel, transformers.XLMRobertaForMaskedLM
# The class, the tokens in a row, the layers, and what else differs from the default configuration.
MODELS: dict[str, tuple[Any, int, int, dict[str, int]]] = {
    "GPT-2-small": (_GPT2, 1024, 12, {}),
    "GPT-2-large": (_GPT2, 1024, 36, {"n_embd": 1280, "n_head": 20}),
    "XLM-R-base": (_XLMR, 384, 12, {"vocab_size": 250_002, "max_position_embeddings": 514}),
    "GPT-2-narrow": (_GPT2, 1024, 2, {"n_embd": 64, "n_head": 1}),
}


def weightless_graph(name: str, layers: int | None = None) -> Graph:
    kind, length, all_layers, sizes = MODELS[name]
    with torch.device("meta"):
        model = kind(kind.config_class(num_hidden_layers=layers or all_layers, **sizes))
    ids = np.full((2, length), 5)
    data = {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": ids}
    return ipu_lm.to_graph(model, data)


def counted_peak(name: str, slices: int) -> int:
    graph = for_training(weightless_graph(name, layers=1))
    target = Target("popxl", precision="float16", emulated=True)
    settings = ExecutionSettings(micro_batch_size=1, vocabulary_slices=slices)
    program = plan_program(graph, target, settings, rows=2, optimizer=Optimizer("sgd"))
    return counted_bytes(graph, program, target)


def counted_bytes(graph: Graph, program: Program, target: Target) -> int:
    shapes = {name: tensor.shape for name, tensor in graph.named_parameters()}
    zeros = LazyTensors(shapes, lambda name: torch.zeros(()).expand(shapes[name]))
    with closing(Session(graph, program, target, State(zeros))) as session:
        return max(count(session.executor.ir).peak_live_bytes)


def main() -> None:
    parser = Parser(__doc__)
    parser.option("models", list(MODELS)[:3], "to plan", quick=["GPT-2-narrow"], choices=MODELS)
    for name in parser.parse().models:
        graph = weightless_graph(name)
        for backend in "popxl", "poptorch":
            began = time.process_time()
            plan = ipu_lm.plan(
                graph, backend=backend, target="pod16", micro_batch_size=1, global_batch_size=128
            )
            program, seconds = plan.program, time.process_time() - began
            fullest = max(plan.memory[: program.depth], key=lambda usage: usage.total)
            print(
                f"{name} on {backend}: {program.vocabulary_slices} slices, "
                f"{program.batch.replicas} x {program.depth} IPUs, {fullest.total / 1e6:.0f} MB, "
                f"{plan.problem or 'fits'}; planned in {seconds:.0f} CPU seconds",
                flush=True,
            )
            if backend == "popxl":
                tensors = fullest.total - fullest.kinds["reserved"]
                peak = counted_peak(name, program.vocabulary_slices)
                print(f"  tensors: estimated {tensors / 1e6:.0f} MB, counted {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
