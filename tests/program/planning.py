"""Targets, full-size graphs and shorthands for the planner's tests."""

import functools

import torch

from graphs.encoder import EncoderConfig
from graphs.span import span_graph
from ipu_lm.program.planner import fitting_program, make_plan
from ipu_lm.program.settings import ExecutionSettings
from ipu_lm.program.target import IPU_MEMORY, Target
from tests.support import ADAMW, CPU

BASE = EncoderConfig(30522, 768, 12, 12, 3072)
LARGE = EncoderConfig(30522, 1024, 24, 16, 4096)


@functools.lru_cache(maxsize=None)
def squad_graph(config):
    with torch.device("meta"):
        return span_graph(config, 384, 3)


def ipus(backend, count, precision="float16", **changes):
    return Target(backend, count, IPU_MEMORY, precision, name=f"IPU-POD{count}", **changes)


def described(graph, target=CPU, *, rows=16, optimizer=ADAMW, **execution):
    return make_plan(graph, target, ExecutionSettings(**execution), rows=rows, optimizer=optimizer)


def planned(graph, target=CPU, **arguments):
    return fitting_program(described(graph, target, **arguments))


def layer_counts(program):
    """The encoder layers on each device of a pipeline, or in each phase that has any."""
    layers = range(1, program.blocks[-1].stages.stop - 1)
    counts = [len(set(block.stages) & set(layers)) for block in program.blocks]
    return tuple(counts[: len(program.devices)] if program.order else filter(None, counts))
