"""`--load` and `--save` with Graphcore's checkpoints, on disk or as Weights & Biases artifacts."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Mapping

from torch import Tensor

from graphs import Graph
from ipu_lm.core import distributed
from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError, describe
from ipu_lm.core.state import State
from ipu_lm.interop import graphcore
from ipu_lm.interop.initial import describe_new_head, random_weights
from ipu_lm.program.target import Target
from ipu_lm.training.logs import DEFAULT_PROJECT, Tracker, is_logged_in, is_offline
from ipu_lm.training.run_folder import RunFolder
from ipu_lm.training.settings import OutputSettings

_ARTIFACT = "wandb://"
_ARTIFACT_TYPE = "checkpoints"  # their loader takes no other
_THEIR_PROJECT = "popxl-bert"


def is_checkpoint(source: str) -> bool:
    """Whether `source` names one of Graphcore's checkpoints, even a missing `NAME.npz`."""
    if os.path.isfile(Path(source, "config.json")):
        return False
    named_so = source.startswith(_ARTIFACT) or Path(source).suffix.lower() == ".npz"
    return named_so or bool(graphcore.find_array_files(Path(source)))


def load_weights(source: str, graph: Graph, seed: int) -> Mapping[str, Tensor]:
    flag = f"--load {source}"
    graphcore.check_encoder(graph, flag)
    path = _fetch(source[len(_ARTIFACT) :]) if source.startswith(_ARTIFACT) else Path(source)
    files = graphcore.find_array_files(path)
    if not files:
        problem = "it has no model/*.npz" if os.path.exists(path) else "there is no such folder"
        raise UserError(f"{flag}: {problem}")
    stored = graphcore.NpzTensors(files)
    weights, new_names = graphcore.read_weights(stored, graph, random_weights(graph, seed), flag)
    logger.info(f"Starting from {source}, in Graphcore's format{describe_new_head(new_names)}")
    logger.info("That format records no heads, GELU or norm epsilon; those are this run's")
    return weights


class Saver:
    """Writes the final weights for `--save`. It refuses an unsuitable model before training."""

    def __init__(
        self, output: OutputSettings, graph: Graph, target: Target, folder: RunFolder
    ) -> None:
        place = str(output.save)
        graphcore.check_expressible(graph, f"--save {place}")
        self._artifact = place[len(_ARTIFACT) :] if place.startswith(_ARTIFACT) else None
        if self._artifact is not None and not re.fullmatch(r"[A-Za-z0-9_.-]+", self._artifact):
            raise UserError(f"--save {place}: an artifact's name takes letters, digits and _.-")
        self._path = Path(os.path.expanduser(place))
        if self._artifact:
            self._path = folder.path / "graphcore"

        automatic = "float16" if target.precision == "float16" else "float32"
        self._precision = automatic if output.save_precision == "auto" else output.save_precision
        self._is_writer = folder.is_writer
        if self._is_writer:
            graphcore.check_writable(self._path)
            if any((self._path / "model").glob("*.npz")):
                logger.warning(f"--save will replace the checkpoint in {self._path}")

    def save(self, state: State, tracker: Tracker) -> None:
        if self._is_writer:
            arrays = graphcore.their_arrays(state.weights, self._precision)
            graphcore.write_arrays(self._path, arrays, state.step)
            logger.info(
                f"Saved {self._path} for Graphcore's scripts, with --precision {self._precision}"
            )
            if self._artifact and not tracker.upload(self._path, self._artifact, _ARTIFACT_TYPE):
                logger.warning(
                    f"{_ARTIFACT}{self._artifact} was not uploaded, since this run does not report "
                    f"to Weights & Biases; to start from it, use --load {self._path}"
                )
        distributed.barrier()


def _fetch(name: str) -> Path:
    """Download an artifact. Rank 0 goes first, so that ranks on its disk find the files there."""
    if distributed.rank() > 0:
        distributed.barrier()
        return _download(name)
    path = _download(name)
    distributed.barrier()
    return path


def _download(name: str) -> Path:
    flag, names = f"--load {_ARTIFACT}{name}", [name if ":" in name else f"{name}:latest"]
    if "/" not in name:
        chosen = os.environ.get("WANDB_PROJECT")
        projects = [chosen] if chosen else [DEFAULT_PROJECT, _THEIR_PROJECT]
        names = [f"{project}/{names[0]}" for project in projects]
    import wandb

    failures = []
    for full_name in names:
        try:
            if is_offline(wandb) or not is_logged_in(wandb):
                raise UserError(
                    f"{flag} needs Weights & Biases online and logged in (see `wandb login`); or "
                    "give --load a folder, or None"
                )
            artifact = wandb.Api().artifact(full_name)
        except UserError:
            raise
        except Exception as error:  # They vary by release.
            failures.append(f"{full_name} ({describe(error)})")
            continue
        logger.info(f"Downloading the artifact {full_name}")
        try:
            return Path(artifact.download())
        except Exception as error:
            raise UserError(f"{flag}: the download failed ({describe(error)})") from error
    raise UserError(f"{flag}: cannot get {' or '.join(failures)}")
