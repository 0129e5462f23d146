"""Builds the PopXL training programs of BERT base and large on the emulator, without running them.

    python benchmarks/popxl_build.py [base] [large]

This times tracing, lowering and the emulator's checks. Poplar's compilation is not part of it.
"""

from __future__ import annotations

import multiprocessing
import sys
import time

import torch
from common import peak_memory

from graphs.encoder import EncoderConfig
from graphs.span import span_graph
from ipu_lm.backends.session import Session
from ipu_lm.backends.state import LazyTensors, State
from ipu_lm.program.optimizer import Optimizer
from ipu_lm.program.planner import plan_program
from ipu_lm.program.settings import ExecutionSettings
from ipu_lm.program.target import IPU_MEMORY, IpuOptions, Target

MODELS = {
    "base": EncoderConfig(30522, 768, layers=12, heads=12, feed_forward_size=3072),
    "large": EncoderConfig(30522, 1024, layers=24, heads=16, feed_forward_size=4096),
}
LENGTH, SLOTS, ROWS, REPLICAS = 384, 6, 64, 16


def build(model: str) -> None:
    with torch.device("meta"):
        graph = span_graph(MODELS[model], LENGTH, SLOTS)
    shapes = {name: tensor.shape for name, tensor in graph.named_parameters()}
    state = State(LazyTensors(shapes, lambda name: torch.full(shapes[name], 0.01)))
    target = Target(
        "popxl", REPLICAS, IPU_MEMORY, "float16", emulated=True, ipu=IpuOptions(io_tiles=64)
    )
    settings = ExecutionSettings(micro_batch_size=4, data_parallel=REPLICAS)
    program = plan_program(graph, target, settings, rows=ROWS, optimizer=Optimizer())

    wall, cpu = time.perf_counter(), time.process_time()
    session = Session(graph, program, target, state)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu

    graphs = session.executor.ir._graphs_in_use()
    parameters = sum(shape.numel() for shape in shapes.values())
    print(
        f"{model}: {parameters / 1e6:.0f}M parameters, {len(program.blocks)} phases, "
        f"{sum(len(each._ops) for each in graphs)} operations in {len(graphs)} graphs; "
        f"{cpu:.1f} CPU seconds ({wall:.1f} s), peak memory {peak_memory() / 1e9:.2f} GB; "
        f"one copy of the weights and moments is {parameters * (2 + 4 + 4) / 1e9:.2f} GB"
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        # A process each, so that each peak is its own.
        process = multiprocessing.get_context("spawn").Process(target=build, args=(name,))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(process.exitcode)
