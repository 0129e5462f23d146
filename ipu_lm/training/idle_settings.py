"""Tells the user which of their settings have no effect on this run."""

from __future__ import annotations

from typing import Iterator

from ipu_lm.config.schema import options_of
from ipu_lm.core.console import logger
from ipu_lm.program.target import Target
from ipu_lm.training.settings import RunSettings

_SCALING_RULE = ("incr_every_n_steps", "decr_every_n_nan_or_inf", "incr_ratio", "decr_ratio")


def report_idle_settings(settings: RunSettings, target: Target) -> None:
    """One line for each reason. A setting is named under the first that applies."""
    given = list(settings.actions.given)
    if "eval" in given:
        given.remove("eval")
        logger.warning(
            "eval only turns dropout off, as in Graphcore's scripts; to score without training, "
            "use --do_train False"
        )
    foreign = tuple(name for name in given if name not in options_of(type(settings)))
    for applies, names, reason in [
        (True, foreign, "on this task"),
        *_execution_rules(settings, target),
        *_training_rules(settings),
        *settings.idle_settings(),
    ]:
        if applies and (idle := [name for name in names if name in given]):
            logger.warning(f"No effect {reason}: {', '.join(idle)}")
            given = [name for name in given if name not in idle]


def _execution_rules(
    settings: RunSettings, target: Target
) -> Iterator[tuple[bool, tuple[str, ...], str]]:
    execution, here = settings.execution, f"on the {target.backend} back end"
    for_ipus = (
        "half_partials",
        "available_memory_proportion",
        "stochastic_rounding",
        "executable_cache_dir",
    )
    yield not target.is_ipu, ("io_tiles", *for_ipus), here
    yield target.backend == "poptorch", ("io_tiles",), here
    for_half = (
        "loss_scaling",
        "dynamic_loss_scaling",
        *_SCALING_RULE,
        "stochastic_rounding",
        "half_partials",
    )
    yield target.precision != "float16", for_half, f"in {target.precision}"
    yield not execution.dynamic_loss_scaling, _SCALING_RULE, "without --dynamic_loss_scaling"
    pipelined = execution.schedule_on(target.backend) == "pipelined"
    yield pipelined, ("layers_per_phase",), "in a pipeline"
    yield not pipelined, ("layers_per_ipu", "pipeline_order", "recompute"), "in the phased schedule"


def _training_rules(settings: RunSettings) -> Iterator[tuple[bool, tuple[str, ...], str]]:
    name, rate = settings.optimizer.name, settings.learning_rate
    yield name == "sgd", ("beta1", "beta2", "epsilon", "bias_correction"), f"with {name}"
    yield name != "sgd", ("momentum",), f"with {name}"
    at_rate = f"with a {rate.function} rate"
    yield rate.function != "polynomial", ("poly_power",), at_rate
    yield rate.function == "constant", ("decay_steps", "final_rate"), at_rate
    yield rate.function == "noam", ("decay_steps",), at_rate
    yield settings.training.steps is not None, ("epochs",), "beside --steps"
    yield rate.warmup_steps is not None, ("warmup_proportion",), "beside --warmup_steps"
    yield not settings.output.save, ("save_precision",), "without --save"
