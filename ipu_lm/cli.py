"""The `ipu-lm` command. It imports torch only once the flags are known to be good."""

from __future__ import annotations

import errno
import os
import sys
from functools import partial
from typing import Callable, Sequence

from ipu_lm.api.catalogue import TASKS, TaskCommand
from ipu_lm.config.flags import parse_flags
from ipu_lm.config.schema import options_of, suggestion
from ipu_lm.core.errors import Stopped, UserError
from ipu_lm.core.watchdog import defer_to_first_process
from ipu_lm.tasks.sentiment import command as classify
from ipu_lm.tasks.squad import command as answer

_INTERRUPTED, _PIPE_CLOSED = 130, 141
_DISK_TROUBLE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


def _run_task(task: TaskCommand, arguments: Sequence[str]) -> int:
    flags = parse_flags(task.name, task.summary, options_of(task.settings_class), arguments)
    config = flags.pop("config", None)
    try:
        task.run(config, task.settings(config, flags))
    except Stopped as stopped:
        return stopped.exit_status
    return 0


def _emulate(arguments: Sequence[str]) -> int:
    from ipu_lm import emulator

    if arguments and arguments[0] == "--counters":
        with emulator.counters.recording() as runs:
            status = _emulate(arguments[1:])
        print(emulator.counters.describe(runs), file=sys.stderr)
        return status
    if len(arguments) > 1 and arguments[0] == "-m":
        return emulator.run_module(arguments[1], arguments[2:])
    usage = "usage: ipu-lm emulate [--counters] (script.py | -m module) [arguments]"
    if arguments and arguments[0] in ("-h", "--help"):
        print(usage)
        return 0
    if not arguments:
        raise UserError(usage)
    if not os.path.isfile(arguments[0]):
        raise UserError(f"there is no script {arguments[0]}; {usage}")
    return emulator.run_script(arguments[0], arguments[1:])


def _doctor(arguments: Sequence[str]) -> int:
    usage = "usage: ipu-lm doctor"
    if arguments and arguments[0] in ("-h", "--help"):
        print(usage)
        return 0
    if arguments:
        raise UserError(usage)
    from ipu_lm.doctor import run_doctor

    return run_doctor()


_COMMANDS: dict[str, tuple[str, Callable[[Sequence[str]], int]]] = {
    **{task.name: (task.summary, partial(_run_task, task)) for task in TASKS},
    "answer": (answer.SUMMARY, answer.answer),
    "classify": (classify.SUMMARY, classify.classify),
    "doctor": ("Check this machine and compare its back ends with the CPU.", _doctor),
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
        status = _COMMANDS[name][1](rest)
        sys.stdout.flush()
        return status
    except UserError as error:
        defer_to_first_process()
        print(f"error: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as into `head`. Python would flush again on exit, and complain.
        if name not in ("answer", "classify"):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except OSError as error:  # in a temporary folder, or in another library's cache
        if error.errno not in _DISK_TROUBLE:
            raise
        print(
            f"error: Cannot write {error.filename or 'a file'}: {error.strerror}", file=sys.stderr
        )
        return 1
    except MemoryError:
        print("error: Out of memory; docs/limits.md says what is held in it", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        resumes = " The same command resumes from the last checkpoint."
        is_task = any(task.name == name for task in TASKS)
        print(f"Interrupted.{resumes if is_task else ''}", file=sys.stderr)
        return _INTERRUPTED
