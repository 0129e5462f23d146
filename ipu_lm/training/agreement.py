"""Checks that all the processes of a run have the same settings, data and weights.

Each builds every step by itself, and they exchange only activations and gradients. So any that
differed would go on without an error, and learn something else.
"""

from __future__ import annotations

import zlib
from typing import Any, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from ipu_lm.config.schema import options_of
from ipu_lm.core import distributed
from ipu_lm.core.errors import UserError
from ipu_lm.program.target import Target
from ipu_lm.training.settings import RunSettings

# Each machine may have its own. So may any path, since it is what the files hold that is compared.
_LOCAL_SETTINGS = (
    *("output_dir", "save", "on_save", "max_hours", "log_level", "log_steps", "wandb"),
    *("keep_checkpoints", "executable_cache_dir", "backend", "precision"),
)


def agree_on_settings(settings: RunSettings, target: Target) -> None:
    if distributed.is_alone():
        return
    facts: dict[str, Any] = {
        "the task": type(settings).__name__,
        "--backend": target.backend,
        "--precision": target.precision,
    }
    for name, option in options_of(type(settings)).items():
        if name not in _LOCAL_SETTINGS and not option.path:
            flag = option.aliases[0] if option.aliases and name == option.name else name
            facts[f"--{flag}"] = str(getattr(getattr(settings, option.section), option.name))
    distributed.agree(facts, "give every machine the same command and preset")


def agree_on_data(fingerprint: str | None) -> None:
    if rank := distributed.first_to_differ(distributed.gather(fingerprint)):
        raise UserError(
            f"process {rank} has other training data or another tokenizer than process 0; give "
            "every machine the same files, with their records in the same order"
        )


def agree_on_weights(weights: Mapping[str, Tensor]) -> None:
    if distributed.is_alone():
        return
    names = sorted(weights)
    as_bytes = (weights[name].contiguous().view(-1).view(torch.uint8).numpy() for name in names)
    checksums = distributed.gather(tuple(checksum([each]) for each in as_bytes))
    if rank := distributed.first_to_differ(checksums):
        ours, theirs = checksums[0], checksums[rank]
        places = (name for name, one, other in zip(names, ours, theirs) if one != other)
        place = next(places) if len(ours) == len(theirs) else "their number"
        raise UserError(
            f"processes 0 and {rank} start from different weights, as in {place}; give every "
            "machine the same model or, in a script, call torch.manual_seed with the same number "
            "in each, before building the graph"
        )


def agree_on_inputs(steps: Iterable[Mapping[str, np.ndarray]]) -> None:
    """Compare the steps of one call to a predictor. No steps stand for the end of the data."""
    if distributed.is_alone():
        return
    checksums = distributed.gather([checksum(step.values()) for step in steps])
    if rank := distributed.first_to_differ(checksums):
        raise UserError(
            f"process {rank} has other examples to evaluate or predict than process 0; ipu_lm "
            "divides them between the processes itself, so give each all of them, in one order"
        )


def checksum(arrays: Iterable[np.ndarray]) -> int:
    value = 0
    for array in arrays:
        value = zlib.crc32(np.ascontiguousarray(array).data, value)
    return value
