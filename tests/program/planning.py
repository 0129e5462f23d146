"""Targets, full-size graphs and shorthands for the planner's tests."""

import functools

import torch

from graphs.encoder import EncoderConfig
from graphs.span import span_graph
from ipu_lm.program.layout import Layout
from ipu_lm.program.plan import describe_plan
from ipu_lm.program.planner import plan_program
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


def planned(graph, target=CPU, *, rows=16, optimizer=ADAMW, must_fit=True, **execution):
    settings = ExecutionSettings(**execution)
    return plan_program(graph, target, settings, rows=rows, optimizer=optimizer, must_fit=must_fit)


def described(graph, target=CPU, **arguments):
    return describe_plan(graph, planned(graph, target, must_fit=False, **arguments), target)


def layer_counts(program):
    return Layout.of(program).layer_counts()
