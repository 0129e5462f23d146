"""What predicting needs, whatever the model: its folder, and a program that compiles once."""

from __future__ import annotations

import threading
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

from torch import Tensor

from graphs import Graph
from ipu_lm.backends.discovery import open_target
from ipu_lm.backends.session import Session
from ipu_lm.config.keywords import TRAINING_ONLY, execution_settings, settings_from
from ipu_lm.core import distributed
from ipu_lm.core.console import headlines, logger, set_up_console
from ipu_lm.core.errors import UserError
from ipu_lm.core.state import State
from ipu_lm.training.idle_settings import report_idle_settings
from ipu_lm.training.inference import plan_inference
from ipu_lm.training.settings import RunSettings


def find_model(model: str | Path) -> str:
    """A run's folder stands for the model in it. A hub name or a model's folder is kept."""
    folder = Path(model).expanduser()
    if (folder / "config.json").is_file():
        return str(folder)
    if (folder / "model").is_dir():
        return str(folder / "model")
    if (folder / "config.yml").is_file():
        raise UserError(f"the run in {model} has no model yet; its command, repeated, finishes it")
    return str(model)


class _NoTraining(RunSettings):
    def idle_settings(self) -> Iterator[tuple[bool, tuple[str, ...], str]]:
        yield True, TRAINING_ONLY, "without training"


class Inference:
    """A graph's forward pass, which compiles when it is first opened."""

    def __init__(
        self,
        graph: Graph,
        weights: Mapping[str, Tensor],
        outputs: Sequence[str],
        execution: Mapping[str, Any],
    ) -> None:
        self._graph, self._weights, self._outputs = graph, weights, outputs
        self._keywords, self._settings = execution, execution_settings(execution)
        self._session: Session | None = None
        self._turn = threading.Lock()  # A web server may share a predictor between threads.

    @contextmanager
    def open(self) -> Iterator[Session]:
        """It holds the devices only until the block ends."""
        with self._turn, open_target(self._settings) as target:
            if self._session is None:
                if not logger.hasHandlers():
                    set_up_console(None, distributed.rank() == 0)
                headlines.info(f"Back end: {target}")
                report_idle_settings(settings_from(_NoTraining, self._keywords), target)
                program = plan_inference(self._graph, target, self._settings, self._outputs)
                self._session = Session(self._graph, program, target, State(self._weights))
            reusable = False
            try:
                with self._session:
                    yield self._session
                # Under torchrun, a session's connections end with the target's block.
                reusable = distributed.world_size() == 1
            finally:
                if not reusable:
                    self.close()

    def close(self) -> None:
        session, self._session = self._session, None
        if session:
            session.close()
