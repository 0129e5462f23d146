"""Log lines and progress bars."""

from __future__ import annotations

import logging
import os
import sys
from contextlib import suppress
from typing import Any, Mapping

from tqdm.auto import tqdm

logger = logging.getLogger("ipu_lm")
# What ran and how it scored, which no --log_level hides.
headlines = logger.getChild("headlines")

_SECONDS_BETWEEN_LOGGED_BARS = 60


class _AboveTheBars(logging.Handler):
    """A log handler that prints above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        # Ctrl-C also ends the `tee` that reads this, and the run must still reach its checkpoint.
        with suppress(OSError):
            if _is_interactive():
                tqdm.write(self.format(record), file=sys.stdout)
            else:
                print(self.format(record))
            sys.stdout.flush()


class _BarsAsLines:
    """A file that logs a progress bar as lines, since in a log it cannot redraw itself."""

    def __init__(self) -> None:
        self._progress = ""

    def write(self, text: str) -> None:
        # Closing draws the bar once more, with nothing new but the times after the comma.
        progress = text.strip().partition(",")[0]
        if progress and progress != self._progress:
            self._progress = progress
            logger.info(text.strip())

    def flush(self) -> None:
        """Do nothing, since the log handler flushes each line."""


def set_up_console(level: str | None, is_leader: bool) -> None:
    name = (level or os.environ.get("APP_LOG_LEVEL", "info")).upper()
    handler = _AboveTheBars()
    handler.setFormatter(
        logging.Formatter("%(asctime)s %(levelname)s: %(message)s", "%Y-%m-%d %H:%M:%S")
    )
    others = [other for other in logger.handlers if not isinstance(other, _AboveTheBars)]
    logger.handlers = [*others, handler]
    logger.setLevel(getattr(logging, name, logging.INFO) if is_leader else logging.ERROR)
    headlines.setLevel(logging.INFO if is_leader else logging.ERROR)
    logger.propagate = False


def progress_bar(description: str, total: int | None, unit: str, initial: int = 0) -> tqdm[Any]:
    style: dict[str, Any] = {"dynamic_ncols": True}
    if not _is_interactive():
        style = {
            "file": _BarsAsLines(),
            "position": 0,  # A second bar would otherwise log the codes that move a cursor.
            "mininterval": _SECONDS_BETWEEN_LOGGED_BARS,
            "maxinterval": 10 * _SECONDS_BETWEEN_LOGGED_BARS,
            "bar_format": "{desc}: {n_fmt}/{total_fmt} {unit}s, {elapsed} spent, {remaining} left",
        }
    hidden = not logger.isEnabledFor(logging.INFO)
    return tqdm(desc=description, total=total, initial=initial, unit=unit, disable=hidden, **style)


def format_figures(figures: Mapping[str, float]) -> str:
    return " ".join(f"{name}: {value:.6g}" for name, value in figures.items())


def _is_interactive() -> bool:
    ipython = sys.modules.get("IPython")
    in_notebook = ipython is not None and hasattr(ipython.get_ipython(), "kernel")
    return in_notebook or sys.stderr.isatty()
