"""The `ipu-lm` command. It imports torch only once the flags are known to be good."""

from __future__ import annotations

import errno
import os
import sys
from functools import partial
from typing import Sequence

from ipu_lm.config.schema import suggestion
from ipu_lm.core.errors import Stopped, UserError
from ipu_lm.core.memory import explaining_out_of_memory
from ipu_lm.core.version import VERSION
from ipu_lm.core.watchdog import defer_to_first_process
from ipu_lm.tasks.catalogue import TASKS
from ipu_lm.tasks.commands import Command, TaskSpec

_INTERRUPTED, _PIPE_CLOSED = 130, 141
_EMULATE_USAGE = (
    "usage: ipu-lm emulate [--counters] [--num-instances N] [--num-replicas N] "
    "(script.py | -m module) [arguments]"
)
_DISK_TROUBLE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


def _run_task(task: TaskSpec, arguments: Sequence[str]) -> int:
    flags = task.flags(arguments)
    config = flags.pop("config", None)
    try:
        task.run(config, task.settings(config, flags))
    except Stopped as stopped:
        return stopped.exit_status
    return 0


def _emulate(arguments: Sequence[str]) -> int:
    from ipu_lm import emulator
    from ipu_lm.emulator import counters, poprun

    wants_counters, sizes, program = _emulator_options(arguments)
    if program[:1] in (["-h"], ["--help"]):
        print(_EMULATE_USAGE)
        return 0
    if not program:
        raise UserError(_EMULATE_USAGE)
    is_module = len(program) > 1 and program[0] == "-m"
    if not is_module and not os.path.isfile(program[0]):
        raise UserError(f"there is no script {program[0]}; {_EMULATE_USAGE}")
    if sizes:
        instances = sizes.get("--num-instances", 1)
        replicas = sizes.get("--num-replicas", instances)
        if replicas % instances:
            raise UserError(f"{instances} instances cannot share {replicas} replicas equally")
        flags = ["--counters"] if wants_counters else []
        command = [sys.executable, "-m", "ipu_lm", "emulate", *flags, *program]
        return poprun.run_instances(command, instances, replicas)
    run = emulator.run_module if is_module else emulator.run_script
    name, *rest = program[1:] if is_module else program
    if not wants_counters:
        return run(name, rest)
    with counters.recording() as runs:
        status = run(name, rest)
    print(counters.describe(runs), file=sys.stderr)
    return status


def _emulator_options(arguments: Sequence[str]) -> tuple[bool, dict[str, int], list[str]]:
    """Split off the options that come before the program: `--counters`, and those of `poprun`."""
    wants_counters, sizes, rest = False, {}, list(arguments)
    while rest and rest[0].partition("=")[0] in ("--counters", "--num-instances", "--num-replicas"):
        flag, equals, value = rest.pop(0).partition("=")
        if flag == "--counters":
            wants_counters = True
            continue
        if rest and not equals:
            value = rest.pop(0)
        if not value.isdecimal() or int(value) < 1:
            raise UserError(f"{flag} takes a positive whole number, not {value!r}")
        sizes[flag] = int(value)
    return wants_counters, sizes, rest


def _doctor(arguments: Sequence[str]) -> int:
    usage = "usage: ipu-lm doctor"
    if arguments and arguments[0] in ("-h", "--help"):
        print(usage)
        return 0
    if arguments:
        raise UserError(usage)
    from ipu_lm.doctor import run_doctor

    return run_doctor()


_PREDICTING = {name: command for task in TASKS for name, command in task.commands.items()}
_COMMANDS = {
    **{task.name: Command(task.summary, partial(_run_task, task)) for task in TASKS},
    **_PREDICTING,
    "doctor": Command("Check this machine and compare its back ends with the CPU.", _doctor),
    "emulate": Command("Run a PopXL or PopTorch script on the emulator.", _emulate),
}


def main(arguments: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        if name in ("-h", "--help"):
            print("usage: ipu-lm COMMAND [--help]\n       ipu-lm --version\n")
            print("\n".join(f"  {name:10}{summary}" for name, (summary, _) in _COMMANDS.items()))
            return 0
        if name == "--version":
            print(f"ipu-lm {VERSION}")
            return 0
        if name not in _COMMANDS:
            known = ", ".join(_COMMANDS)
            raise UserError(f"{name} is not one of {known}{suggestion(name, _COMMANDS)}")
        with explaining_out_of_memory():
            status = _COMMANDS[name].main(rest)
        sys.stdout.flush()
        return status
    except UserError as error:
        defer_to_first_process()
        print(f"error: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as into `head`. Python would flush again on exit, and complain.
        if name not in _PREDICTING:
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
    except KeyboardInterrupt:
        resumes = " The same command resumes from the last checkpoint."
        is_task = any(task.name == name for task in TASKS)
        print(f"Interrupted.{resumes if is_task else ''}", file=sys.stderr)
        return _INTERRUPTED
