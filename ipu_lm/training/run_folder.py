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

from ipu_lm.backends import processes
from ipu_lm.backends.state import State
from ipu_lm.errors import UserError
from ipu_lm.training import checkpoints
from ipu_lm.training.identity import short_hash
from ipu_lm.training.settings import RunSettings

_CONFIG_HEADER = "# The settings of this ipu-lm run. Pass the file to --config to repeat it.\n"
# These say what one command does, or where, and would mislead in a recipe.
_NOT_SAVED = ("plan", "compile_only", "profile", "output_dir")


class RunFolder:
    def __init__(self, settings: RunSettings, name: str) -> None:
        """`name` begins the default folder's name."""
        self._settings = settings
        default = Path("runs", f"{name}-{short_hash(settings)}")
        self.path = Path(settings.output.output_dir or default).expanduser()
        self.checkpoints = self.path / "checkpoints"
        self.is_writer = processes.process_index() == 0

    def create(self) -> None:
        """Make the folder and write config.yml."""
        config = self.path / "config.yml"
        with self._writing(config):
            if config.exists() and not config.read_bytes().startswith(_CONFIG_HEADER.encode()):
                raise UserError(
                    f"{config} is not from a run, and would be overwritten; choose another "
                    "--output_dir"
                )
        processes.barrier()
        sections = {
            name: {key: value for key, value in section.items() if key not in _NOT_SAVED}
            for name, section in dataclasses.asdict(self._settings).items()
        }
        text = yaml.safe_dump(sections, sort_keys=False, allow_unicode=True)
        self.write_text("config.yml", _CONFIG_HEADER + text)
        processes.barrier()
        if not config.exists():
            raise UserError(f"{self.path} must be on a file system that every process shares")

    def write_text(self, name: str, text: str) -> None:
        """Replace a file, never leaving half of it."""
        if self.is_writer:
            partial = self.path / f".{name}.partial"
            with self._writing(self.path / name):
                self.path.mkdir(parents=True, exist_ok=True)
                partial.write_bytes(text.encode())
                os.replace(partial, self.path / name)

    def rewind_log(self, step: int) -> None:
        """Drop the lines of updates after `step`, which are about to be made again."""
        path = self.path / "log.jsonl"
        if self.is_writer and path.exists():
            with self._writing(path):
                lines = path.read_text(encoding="utf-8").splitlines(keepends=True)
            kept = [line for line in lines if _logged_step(line) <= step]
            self.write_text(path.name, "".join(kept))

    def append_log(self, record: Mapping[str, Any]) -> None:
        if self.is_writer:
            path = self.path / "log.jsonl"
            # JSON has no NaN.
            line = {
                key: None if isinstance(value, float) and not math.isfinite(value) else value
                for key, value in record.items()
            }
            with self._writing(path), path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(line) + "\n")

    def save_checkpoint(self, state: State, metadata: dict[str, Any]) -> Path:
        path = checkpoints.save_checkpoint(self.checkpoints, state, metadata, write=self.is_writer)
        if self.is_writer:
            checkpoints.prune_checkpoints(self.checkpoints, self._settings.output.keep_checkpoints)
        processes.barrier()
        return path

    @contextmanager
    def _writing(self, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error.strerror}") from error


def _logged_step(line: str) -> float:
    """Infinite for a line that a kill cut short."""
    try:
        return json.loads(line)["step"] if line.endswith("\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf
