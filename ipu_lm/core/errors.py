"""The errors that end a command with a message and no traceback."""

from __future__ import annotations

import os
import re

_KEY_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "WANDB_API_KEY")
_SHORTEST_KEY = 20
_URL_LOGIN = re.compile(r"(?<=://)[^\s/]+(?=@)")
_URL_QUERY = re.compile(r"(https?://[^\s?]{1,2000}\?)[^\s)'\"]+")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")


class UserError(Exception):
    """Raised for a file, flag or setting that the user can correct. The message names the cause."""

    def __str__(self) -> str:
        return without_secrets(super().__str__())


class UnsupportedStage(UserError):
    """A stage that an IPU back end cannot compile. The Session adds which back ends can."""


class Stopped(KeyboardInterrupt):
    """Raised in every process when a signal or the time limit has stopped training.

    It is a KeyboardInterrupt, so that it also stops the cells that a notebook has queued.
    """

    def __init__(self, message: str, signal_number: int | None) -> None:
        """Set the exit status from the signal. None means that --max_hours ran out."""
        super().__init__(message)
        self.exit_status = 128 + signal_number if signal_number else 0


def describe(error: BaseException) -> str:
    """The cause of another library's error, in one line."""
    text = getattr(error, "strerror", None) or str(error)
    return text.strip().partition("\n")[0] or type(error).__name__


def without_secrets(text: str) -> str:
    """Mask the tokens, passwords and URL queries that another library's message may quote."""
    for name in _KEY_VARIABLES:
        if len(key := os.environ.get(name, "").strip()) >= _SHORTEST_KEY:
            text = text.replace(key, "***")
    return _HUB_TOKEN.sub("***", _URL_QUERY.sub(r"\1***", _URL_LOGIN.sub("***", text)))
