"""What the planner knows of the `cpu` and `cuda` back ends. torch is imported only when needed."""

from __future__ import annotations

import functools
from typing import Any, ContextManager

from ipu_lm.program.settings import ExecutionSettings
from ipu_lm.program.target import BackendSpec, MemoryRules, Target


def _open(backend: str, settings: ExecutionSettings, only_planning: bool) -> ContextManager[Target]:
    from ipu_lm.backends.torch.device import open_processes

    return open_processes(backend, settings, only_planning)


def _make_executor(*arguments: Any) -> Any:
    from ipu_lm.backends.torch.executor import TorchExecutor

    return TorchExecutor(*arguments)


def _describe_product(target: Target) -> str:
    import torch

    from ipu_lm.backends.torch.kernels.product import route

    return route(getattr(torch, target.precision))


def _measure_speeds(*arguments: Any) -> Any:
    from ipu_lm.backends.torch.speeds import measure_speeds

    return measure_speeds(*arguments)


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


CPU = BackendSpec(
    name="cpu",
    device="process",
    schedules={"phased": ("none", "disk"), "pipelined": ("none",)},
    open_target=functools.partial(_open, "cpu"),
    make_executor=_make_executor,
    is_at_hand=lambda: True,
    speeds=_measure_speeds,
    describe_kernels=_describe_product,
    own_settings=("dynamic_loss_scaling",),
    # Its dropout keeps only a mask, and its linear layer adds to the gradient in place.
    memory=MemoryRules(
        separate=False,
        keeps_dropout_result=False,
        has_kernels=True,
        accumulates_in_place=True,
    ),
)
CUDA = BackendSpec(
    name="cuda",
    device="GPU",
    schedules={"phased": ("none", "ram", "disk"), "pipelined": ("none",)},
    open_target=functools.partial(_open, "cuda"),
    make_executor=_make_executor,
    is_at_hand=_has_gpu,
    speeds=_measure_speeds,
    own_settings=("dynamic_loss_scaling", "grow_micro_batches"),
    memory=MemoryRules(has_kernels=True, pins_store=True),
)
