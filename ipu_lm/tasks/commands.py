"""What a task gives the command line. Nothing here imports torch until a command runs."""

from __future__ import annotations

import json
import os
import sys
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import (
    TYPE_CHECKING,
    Any,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    NamedTuple,
    Sequence,
    TypeVar,
)

from ipu_lm.config.files import Presets
from ipu_lm.config.flags import parse_flags
from ipu_lm.config.resolve import inference_options, parse_keywords, resolve_settings, task_options
from ipu_lm.config.schema import Option, section_options
from ipu_lm.core.errors import UserError
from ipu_lm.training.settings import RunSettings

if TYPE_CHECKING:
    from ipu_lm.training.run import RunResult
    from ipu_lm.training.task import InternalTask

Request = TypeVar("Request")

MODEL = "a hub name, or the folder of a model, a run or a checkpoint"
_SMALLER_PRESETS = ("base", "tiny", "demo")


class Command(NamedTuple):
    """A command of `ipu-lm`. `main` takes its arguments, and returns the exit status."""

    summary: str
    main: Callable[[Sequence[str]], int]


@dataclass(frozen=True)
class TaskSpec:
    """A built-in task, as the command line and the Python API know it."""

    name: str
    summary: str
    settings_class: type[RunSettings]
    presets: Presets
    make_task: Callable[[Any], InternalTask]  # from its settings
    # From a model's folder, the run's settings and execution keywords, something to predict with.
    open_model: Callable[[str, Any, Mapping[str, Any]], Any]
    commands: Mapping[str, Command] = field(default_factory=dict)  # those that use a trained model

    @property
    def options(self) -> dict[str, Option]:
        return task_options(self.presets, self.settings_class)

    def flags(self, arguments: Sequence[str]) -> dict[str, Any]:
        return parse_flags(self.name, self.summary, self.options, arguments, self.presets.names)

    def settings(self, config: str | Path | None, flags: Mapping[str, Any]) -> RunSettings:
        chosen = str(config or self.presets.default)
        return resolve_settings(self.presets, self.settings_class, chosen, flags)

    def run(self, config: str | Path | None, settings: RunSettings) -> RunResult:
        from ipu_lm.training.run import run

        preset = Path(config or self.presets.default).stem.lower()
        first = {"large": 0, "tiny": 2, "demo": 3}.get(preset, 1)
        smaller = [name for name in _SMALLER_PRESETS[first:] if name in self.presets.names]
        quicker = f"--config {smaller[0]}, or fewer --steps" if smaller else "fewer --steps"
        return run(lambda: self.make_task(settings), settings, f"{self.name}-{preset}", quicker)


def check_files(settings: RunSettings, **paths: object) -> None:
    """Refuse a mistyped name before the model is fetched, which can take minutes."""
    for flag, path in paths.items():
        if path and not settings.actions.plan and not os.path.exists(str(path)):
            raise UserError(f"--{flag} {path}: there is no such file")


def options_for(request_class: type) -> dict[str, Option]:
    return {**section_options("request", request_class), **inference_options()}


def read_flags(
    command: str,
    summary: str,
    request_class: type[Request],
    arguments: Sequence[str],
    verbatim: Collection[str],
) -> tuple[Request, dict[str, Any]]:
    """Parse a prediction command's flags into its request and its execution settings.

    The flags in `verbatim` are taken as typed, so they may be empty or "None".
    """
    options = options_for(request_class)
    flags = parse_flags(command, summary, options, arguments)
    texts = {name: flags.pop(name) for name in verbatim if name in flags}
    values = parse_keywords(options, flags)
    if values.get("model") is None:
        raise UserError(f"--model is missing: give {MODEL}")
    execution = {name: values.pop(name) for name in inference_options() if name in values}
    return request_class(**values, **texts), execution


@contextmanager
def log_to_stderr() -> Iterator[None]:
    from ipu_lm.core.console import set_up_console
    from ipu_lm.core.distributed import rank

    set_up_console(None, rank() == 0)
    with redirect_stdout(sys.stderr):
        yield


def print_json_lines(records: Iterable[Mapping[str, Any]]) -> None:
    """Print each record as a line of JSON, on rank 0 only."""
    from ipu_lm.core.distributed import rank

    is_unicode = "utf" in (sys.stdout.encoding or "utf").lower()
    for record in records if rank() == 0 else ():
        print(json.dumps(record, ensure_ascii=not is_unicode))
