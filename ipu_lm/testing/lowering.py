"""Whether a graph can be compiled for each IPU back end."""

from __future__ import annotations

from graphs import Graph
from ipu_lm.api import contract
from ipu_lm.api.adapter import check_graph, for_inference, for_training
from ipu_lm.backends.custom import IPU_BACKENDS
from ipu_lm.backends.discovery import open_target
from ipu_lm.backends.session import Session
from ipu_lm.config.resolve import execution_settings
from ipu_lm.core.errors import UserError
from ipu_lm.program.optimizer import Optimizer
from ipu_lm.program.planner import plan_program

_ROWS = 2


def lowering_problems(graph: Graph) -> dict[str, str]:
    """For each of "popxl" and "poptorch" that cannot compile the graph, the stage and the cause.

    It compiles for the emulator in float16: inference and, if there is a loss, training.
    """
    check_graph(graph)
    problems = {}
    for backend in IPU_BACKENDS:
        try:
            contract.check_shapes(graph, {})
            model = contract.cpu_copy(graph)
            if "loss" in graph.outputs:
                _compile(for_training(model), backend, Optimizer())
            _compile(for_inference(model), backend, None)
        except UserError as error:
            problems[backend] = str(error)
    return problems


def _compile(graph: Graph, backend: str, optimizer: Optimizer | None) -> None:
    settings = execution_settings(
        {
            "backend": backend,
            "emulate": True,
            "micro_batch_size": _ROWS,
            "executable_cache_dir": None,
        }
    )
    outputs = ("loss",) if optimizer else tuple(graph.outputs)
    with open_target(settings) as target:
        program = plan_program(
            graph, target, settings, rows=_ROWS, outputs=outputs, optimizer=optimizer
        )
        Session(graph, program, target).close()
