"""Every benchmark: the module `benchmarks.NAME`, the page that quotes it, and its rough length."""

from __future__ import annotations

import ast
from pathlib import Path
from typing import NamedTuple


class Benchmark(NamedTuple):
    page: str  # in docs/
    minutes: float  # on two cores


BENCHMARKS = {
    "squad_speed": Benchmark("performance.md", 12),
    "evaluation_speed": Benchmark("performance.md", 5),
    "captured_speed": Benchmark("performance.md", 14),
    "attention_memory": Benchmark("performance.md", 1),
    "feed_speed": Benchmark("performance.md", 1),
    "pipeline_speed": Benchmark("performance.md", 6),
    "two_hosts": Benchmark("several-machines.md", 2),
    "cuda_speed": Benchmark("performance.md", 3),
    "offload_memory": Benchmark("gpu-and-offload.md", 4),
    "large_model_lora": Benchmark("gpu-and-offload.md", 7),
    "emulator_speed": Benchmark("emulator.md", 2),
    "graphcore_programs": Benchmark("emulator-addons.md", 2),
    "graphcore_bert": Benchmark("emulator-addons.md", 1),
    "optimum_trainer": Benchmark("emulator-poptorch.md", 1),
    "emulator_census": Benchmark("emulator.md", 5),
    "squad_scores": Benchmark("squad.md", 50),
    "squad_preparation": Benchmark("squad-data.md", 1),
    "pretrain_speed": Benchmark("pretraining.md", 5),
    "pretrain_learning": Benchmark("pretraining.md", 20),
    "pretrain_scores": Benchmark("pretraining.md", 2),
    "corpus_scaling": Benchmark("pretraining-data.md", 2),
    "sentiment_speed": Benchmark("sentiment.md", 1),
    "sentiment_scores": Benchmark("sentiment.md", 20),
    "finetune_speed": Benchmark("finetuning.md", 9),
    "finetune_scores": Benchmark("finetuning.md", 25),
    "planner_memory": Benchmark("planning.md", 8),
    "planner_time": Benchmark("planning.md", 4),
    "planner_placements": Benchmark("planning.md", 1),
    "planner_vocabulary": Benchmark("planning.md", 4),
    "popxl_build": Benchmark("popxl.md", 1),
    "checkpoint_cost": Benchmark("checkpoints.md", 1),
    "kill_resume": Benchmark("runs.md", 3),
    "reader_scaling": Benchmark("files.md", 2),
    "refusal_cost": Benchmark("limits.md", 1),
    "model_sweep": Benchmark("models.md", 25),
    "entity_scores": Benchmark("from-trainer.md", 6),
    "gelu_difference": Benchmark("from-graphcore.md", 1),
}


def summary(name: str) -> str:
    """The first line of its docstring, read without importing torch."""
    source = Path(__file__).with_name(f"{name}.py").read_text("utf-8")
    return (ast.get_docstring(ast.parse(source)) or "").splitlines()[0]
