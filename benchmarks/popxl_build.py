"""Time and memory to build BERT's PopXL training programs on the emulator, on one core.

That is tracing, lowering and the emulator's checks. Poplar's compilation is not part of it.
"""

from __future__ import annotations

import time

import torch

from benchmarks.support.arguments import Parser
from benchmarks.support.processes import in_fresh_process, peak_memory, use_one_thread
from benchmarks.support.shapes import MODELS, weightless_graph
from ipu_lm.backends.session import Session
from ipu_lm.core.state import LazyTensors, State
from ipu_lm.program.optimizer import Optimizer
from ipu_lm.program.planner import plan_program
from ipu_lm.program.settings import ExecutionSettings
from ipu_lm.program.target import IPU_MEMORY, IpuOptions, Target

SLOTS, ROWS, REPLICAS = 6, 64, 16


def build(model: str) -> str:
    graph = weightless_graph(model, SLOTS)
    target = Target(
        "popxl", REPLICAS, IPU_MEMORY, "float16", emulated=True, ipu=IpuOptions(io_tiles=64)
    )
    settings = ExecutionSettings(micro_batch_size=4, data_parallel=REPLICAS)
    program = plan_program(graph, target, settings, rows=ROWS, optimizer=Optimizer())
    shapes = {name: tensor.shape for name, tensor in graph.named_parameters()}
    # Constant weights, since drawing random ones would take as long as the rest.
    state = State(LazyTensors(shapes, lambda name: torch.full(shapes[name], 0.01)))

    began = time.process_time()
    session = Session(graph, program, target, state)
    seconds = time.process_time() - began

    graphs = session.executor.ir._graphs_in_use()
    parameters = sum(tensor.numel() for tensor in graph.parameters())
    return (
        f"{model}: {parameters / 1e6:.0f}M parameters, {len(program.blocks)} phases, "
        f"{sum(len(each._ops) for each in graphs)} operations in {len(graphs)} graphs; "
        f"{seconds:.1f} CPU seconds, peak memory {peak_memory() / 1e9:.2f} GB; "
        f"one copy of the weights and moments is {parameters * (2 + 4 + 4) / 1e9:.2f} GB"
    )


def main() -> None:
    parser = Parser(__doc__)
    parser.option("models", ["BERT-base", "BERT-large"], "which", ["BERT-tiny"], choices=MODELS)
    models = parser.parse().models
    use_one_thread()
    for model in models:
        print(in_fresh_process(build, model), flush=True)


if __name__ == "__main__":
    main()
