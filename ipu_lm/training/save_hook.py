"""The user's --on_save command. It may hold a key, so no message quotes it."""

from __future__ import annotations

import os
import shlex
import subprocess
from pathlib import Path

from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError


def parse_command(command: str | None) -> list[str]:
    try:
        words = shlex.split(command or "", posix=os.name != "nt")
    except ValueError as error:
        raise UserError(f"--on_save: {error}") from None
    return [os.path.expanduser(word) for word in words]


def run_command(command: list[str], checkpoint: Path) -> None:
    """With no shell, so the path stays one argument. It is awaited, so pruning can't race it."""
    try:
        subprocess.run([*command, str(checkpoint.resolve())], check=True, stdin=subprocess.DEVNULL)
    except subprocess.CalledProcessError as error:
        logger.warning(f"--on_save exited with status {error.returncode} for {checkpoint}")
    except OSError as error:
        logger.warning(f"--on_save could not start its program: {error.strerror}")
