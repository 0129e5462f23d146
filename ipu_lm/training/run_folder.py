"""The output folder. Of several processes, only the first writes to it."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator, Mapping

import yaml
from filelock import FileLock, Timeout
from torch import Tensor

from ipu_lm.core import distributed, storage
from ipu_lm.core.errors import UserError
from ipu_lm.core.state import LazyTensors, State
from ipu_lm.training import checkpoints, save_hook
from ipu_lm.training.identity import short_hash
from ipu_lm.training.settings import RunSettings

_CONFIG_HEADER = "# The settings of this ipu-lm run. A built-in task takes the file as --config.\n"
# These say what one command does, or where, and would mislead in a recipe.
_NOT_SAVED = ("plan", "compile_only", "profile", "max_hours", "on_save", "output_dir", "given")
_SCORES = ("metrics.json", "predictions.json", "eval_results.txt")
_RESULTS = ("log.jsonl", "validation.jsonl", *_SCORES)


def without_nan(figures: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has neither NaN nor infinity, so they become null."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in figures.items()
    }


class RunFolder:
    def __init__(self, settings: RunSettings, name: str) -> None:
        """`name` begins the default folder's name."""
        self._settings = settings
        default = Path("runs", f"{name}-{short_hash(settings)}")
        self.path = Path(settings.output.output_dir or default).expanduser()
        self.checkpoints = self.path / "checkpoints"
        self.best = self.path / "best"
        self.is_writer = distributed.rank() == 0
        self._lock = FileLock(self.path / ".lock", timeout=0)

    def __enter__(self) -> RunFolder:
        # A new folder is made only once the inputs are known to be good.
        if self.path.is_dir():
            self._claim()
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.release(force=True)

    def make(self) -> None:
        with self._writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)

    def check_unused(self) -> None:
        """With no checkpoint to continue, only an unfinished run's files may be overwritten."""
        training = self._settings.actions.do_train
        foreign = () if (self.path / "config.yml").exists() else _RESULTS
        for name in (*foreign, *(["model"] if training else [])):
            if (self.path / name).exists():
                raise UserError(
                    f"{self.path / name} would be overwritten, and there is no checkpoint to "
                    "continue; choose another --output_dir"
                )
        if self.checkpoints.is_file():
            raise UserError(f"{self.checkpoints} is a file, where the run needs a folder")

    def begin(self) -> None:
        """Make the folder and write config.yml, unless this only scores the run there."""
        config = self.path / "config.yml"
        with self._writing(config):
            if config.exists() and not config.read_bytes().startswith(_CONFIG_HEADER.encode()):
                raise UserError(
                    f"{config} is not from a run, and would be overwritten; choose another "
                    "--output_dir"
                )
        self._claim()
        distributed.barrier()
        sections = {
            name: {key: value for key, value in section.items() if key not in _NOT_SAVED}
            for name, section in dataclasses.asdict(self._settings).items()
        }
        has_trained = self.checkpoints.exists() or (self.path / "model").exists()
        if self._settings.actions.do_train or not (has_trained and config.exists()):
            text = yaml.safe_dump(sections, sort_keys=False, allow_unicode=True)
            self.write_text("config.yml", _CONFIG_HEADER + text)
        distributed.barrier()
        if not config.exists():
            raise UserError(f"{self.path} must be on a file system that every process shares")

    def write_text(self, name: str, text: str) -> None:
        """Replace a file, never leaving half of it."""
        if self.is_writer:
            partial = self.path / f".{name}.partial"
            with self._writing(self.path / name):
                partial.write_bytes(text.encode())
                storage.sync(partial)
                os.replace(partial, self.path / name)

    def remove_scores(self) -> None:
        """Once training goes on, they would describe earlier weights."""
        for name in _SCORES if self.is_writer else ():
            with self._writing(self.path / name):
                (self.path / name).unlink(missing_ok=True)

    def rewind_log(self, name: str, step: int) -> int:
        """Drop the lines after `step`, which are about to be made again. Returns the last kept."""
        path, kept = self.path / name, []
        if self.is_writer and path.exists():
            with self._writing(path):
                lines = path.read_text("utf-8", errors="replace").splitlines(keepends=True)
            kept = [line for line in lines if _logged_step(line) <= step]
            self.write_text(name, "".join(kept))
        return distributed.broadcast(int(_logged_step(kept[-1])) if kept else 0)

    def sync_log(self, name: str) -> None:
        """So that after a power cut the log is never behind the checkpoint."""
        path = self.path / name
        if self.is_writer:
            with self._writing(path):
                path.touch()
                storage.sync(path)

    def append_log(self, name: str, record: Mapping[str, Any]) -> None:
        if self.is_writer:
            path = self.path / name
            line = without_nan(record)
            with self._writing(path), path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(line) + "\n")

    def save_checkpoint(self, state: State, metadata: Mapping[str, Any]) -> Path:
        return self._save(self.checkpoints, self._settings.output.keep_checkpoints, state, metadata)

    def save_best(self, state: State, metadata: Mapping[str, Any]) -> Path:
        return self._save(self.best, 1, state, metadata)

    def run_on_save(self, checkpoint: Path) -> None:
        if self.is_writer and (command := save_hook.parse_command(self._settings.actions.on_save)):
            save_hook.run_command(command, checkpoint)
        # If the others left now, the first process would be ended in the middle of that command.
        distributed.barrier()

    def _save(self, folder: Path, keep: int, state: State, metadata: Mapping[str, Any]) -> Path:
        finite = dataclasses.replace(
            state,
            weights=_finite(state.weights, state.step),
            moments=_finite(state.moments, state.step),
        )
        path = checkpoints.save_checkpoint(folder, finite, metadata, write=self.is_writer)
        if self.is_writer:
            checkpoints.prune_checkpoints(folder, keep)
        distributed.barrier()
        return path

    def _claim(self) -> None:
        """The system frees the lock when its process dies, however it does."""
        if self.is_writer:
            self.make()
            with self._writing(self.path):
                try:
                    self._lock.acquire()
                except Timeout:
                    raise UserError(
                        f"Another run is using {self.path}; wait for it, or choose another "
                        "--output_dir"
                    ) from None

    @contextmanager
    def _writing(self, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error.strerror}") from error


def _finite(tensors: Mapping[str, Tensor], step: int) -> Mapping[str, Tensor]:
    def checked(name: str) -> Tensor:
        tensor = tensors[name]
        if not all(bound.isfinite() for bound in tensor.aminmax()):
            raise UserError(
                f"{name} is not finite after update {step}, so no checkpoint was saved; the last "
                "one stands. Continue it with --resume_from and a lower --maximum"
            )
        return tensor

    return LazyTensors(tensors, checked)


def _logged_step(line: str) -> float:
    """Infinite for a line that a kill cut short."""
    try:
        return float(json.loads(line)["step"]) if line.endswith("\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf
