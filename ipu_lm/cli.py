"""The `ipu-lm` command. It imports torch only once the flags are known to be good."""

from __future__ import annotations

import importlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Sequence

from ipu_lm.config.flags import parse_flags
from ipu_lm.config.resolve import resolve_settings
from ipu_lm.config.schema import options_of, suggestion
from ipu_lm.errors import UserError
from ipu_lm.tasks.squad.settings import SquadSettings
from ipu_lm.training.settings import RunSettings

_INTERRUPTED = 130


@dataclass(frozen=True)
class TaskCommand:
    name: str
    summary: str
    settings_class: type[RunSettings]
    task_class: str  # in ipu_lm.tasks.NAME.task
    default_preset: str

    def __call__(self, arguments: Sequence[str]) -> int:
        flags = parse_flags(self.name, self.summary, options_of(self.settings_class), arguments)
        config = flags.pop("config", self.default_preset)
        settings = resolve_settings(self.name, self.settings_class, config, flags)

        from ipu_lm.training.run import run_task
        from ipu_lm.training.stopping import Stopped

        module = importlib.import_module(f"ipu_lm.tasks.{self.name}.task")
        make_task = getattr(module, self.task_class)
        try:
            run_task(lambda: make_task(settings), settings, self.name, Path(config).stem.lower())
        except Stopped as stopped:
            return stopped.exit_status
        return 0


def _emulate(arguments: Sequence[str]) -> int:
    from ipu_lm import emulator

    if len(arguments) > 1 and arguments[0] == "-m":
        return emulator.run_module(arguments[1], arguments[2:])
    usage = "usage: ipu-lm emulate (script.py | -m module) [arguments]"
    if arguments and arguments[0] in ("-h", "--help"):
        print(usage)
        return 0
    if not arguments:
        raise UserError(usage)
    if not os.path.isfile(arguments[0]):
        raise UserError(f"there is no script {arguments[0]}; {usage}")
    return emulator.run_script(arguments[0], arguments[1:])


TASKS = (
    TaskCommand("squad", "Fine-tune BERT to answer questions.", SquadSettings, "SquadTask", "base"),
)
_COMMANDS: dict[str, tuple[str, Callable[[Sequence[str]], int]]] = {
    **{task.name: (task.summary, task) for task in TASKS},
    "emulate": ("Run a PopXL or PopTorch script on the emulator.", _emulate),
}


def main(arguments: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        if name in ("-h", "--help"):
            print("usage: ipu-lm COMMAND [--help]\n")
            print("\n".join(f"  {name:10}{summary}" for name, (summary, _) in _COMMANDS.items()))
            return 0
        if name not in _COMMANDS:
            known = ", ".join(_COMMANDS)
            raise UserError(f"{name} is not one of {known}{suggestion(name, _COMMANDS)}")
        return _COMMANDS[name][1](rest)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes from the last checkpoint.", file=sys.stderr)
        return _INTERRUPTED
