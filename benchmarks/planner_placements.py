"""The planner's estimates for Graphcore's SQuAD placements and its own, and how long it takes."""

from __future__ import annotations

import time
from typing import Any

from benchmarks.support.arguments import Parser
from benchmarks.support.shapes import weightless_graph
from graphs import Graph
from ipu_lm.program.optimizer import Optimizer
from ipu_lm.program.plan import Plan
from ipu_lm.program.planner import make_plan
from ipu_lm.program.settings import ExecutionSettings
from ipu_lm.program.target import IPU_MEMORY, IpuOptions, Target

# Graphcore's configs_squad.yml, on 16 IPUs: the split, micro-batch, accumulation and replicas.
SHIPPED = {
    "squad_base_384": ("BERT-base", (0, 4, 4, 4), 1, 8, 4),
    "squad_large_384": ("BERT-large", (2, 3, 3, 3, 3, 3, 3, 4), 4, 32, 2),
    "squad_large_384_4x4": ("BERT-large", (3, 7, 7, 7), 2, 64, 4),
}


def plan(graph: Graph, backend: str, ipus: int, rows: int, **execution: Any) -> Plan:
    settings = ExecutionSettings(**execution)
    target = Target(
        backend, ipus, IPU_MEMORY, "float16", ipu=IpuOptions(io_tiles=settings.io_tiles)
    )
    return make_plan(graph, target, settings, rows=rows, optimizer=Optimizer())


def summary(plan: Plan) -> str:
    devices = len(plan.program.devices)
    fullest = max(usage.total for usage in plan.memory[:devices])
    (split,) = (line for line in str(plan).splitlines() if line.startswith("Split"))
    return (
        f"{split.split(None, 1)[1]}, offload {plan.program.offload}: {fullest / 1e6:.0f} MB, "
        f"{plan.idle_share:.1%} idle{', does not fit' if plan.problem else ''}"
    )


def main() -> None:
    parser = Parser(__doc__)
    parser.option("rows", [1024, 65536], "in a step of the timed plans", quick=[64])
    arguments = parser.parse()
    graphs = {model: weightless_graph(model, slots=3) for model in ("BERT-base", "BERT-large")}

    for name, (model, split, size, accumulation, replicas) in SHIPPED.items():
        for label, layers in ("Graphcore's", split), ("auto", "auto"):
            batch = {"micro_batch_size": size, "data_parallel": replicas}
            rows = size * accumulation * replicas
            found = plan(graphs[model], "poptorch", 16, rows, layers_per_ipu=layers, **batch)
            print(f"{name}, {label}: {summary(found)}")
    for model, graph in graphs.items():
        found = plan(graph, "popxl", 16, 128, micro_batch_size=4, data_parallel=16, io_tiles=64)
        print(f"{model}, phased on 16 replicas: {summary(found)}")
    large = graphs["BERT-large"]
    found = plan(large, "poptorch", 1, 16, micro_batch_size=1, layers_per_ipu=24)
    print(f"BERT-large, unsplit on one IPU: {summary(found)}")

    for rows in arguments.rows:
        began = time.process_time()
        str(plan(large, "poptorch", 64, rows, micro_batch_size=2))
        seconds = time.process_time() - began
        print(
            f"Planning and describing BERT-large, 64 IPUs, {rows} rows: {seconds:.1f} CPU seconds"
        )


if __name__ == "__main__":
    main()
