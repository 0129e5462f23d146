"""PopTorch's exceptions, raised with the line of the user's program that caused them."""

from __future__ import annotations

import logging
import os
from typing import Any, Callable

import torch

from ipu_lm.emulator.location import caller_line
from ipu_lm.emulator.unsupported import NotEmulatedError, missing_names

logger = logging.getLogger("poptorch::python")

_TORCH = (os.path.dirname(torch.__file__) + os.sep,)


class Error(Exception):
    """What PopTorch raises when it refuses a model or a call."""

    type = "poptorch_py_error"
    message = ""
    location = ""


class RecoverableError(Error):
    """A hardware fault that a reset cures. The emulator has none."""


class UnrecoverableError(Error):
    """A hardware fault that no reset cures. The emulator has none."""


def user_line() -> str:
    return caller_line(skip=_TORCH)


def located(message: str, line: str | None = None) -> str:
    return f"{line or user_line()}: {message}"


def refusal(message: str, line: str | None = None) -> Error:
    error = Error(located(message, line))
    error.message, error.location = message, line or user_line()
    return error


def createPoptorchError(msg: str) -> Error:
    return refusal(msg)


def require(condition: object, message: str) -> None:
    """Check what the SDK checks with `assert`, and raise the type that its callers catch."""
    if not condition:
        raise AssertionError(located(message))


def not_emulated(what: str, line: str | None = None) -> NotEmulatedError:
    return NotEmulatedError(located(f"{what} is not emulated.", line))


def module_getattr(module: str) -> Callable[[str], Any]:
    return missing_names(module, not_emulated)
