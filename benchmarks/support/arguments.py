"""The command line that every benchmark has."""

from __future__ import annotations

import argparse
from typing import Any

BASE = "google-bert/bert-base-uncased"
TINY = "google/bert_uncased_L-2_H-128_A-2"
DISTILBERT_SQUAD = "distilbert/distilbert-base-cased-distilled-squad"
SKIPPED = 77  # the exit status of a benchmark that this machine cannot run


class _Help(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter):
    pass


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None) -> None:
        super().__init__(description=description, formatter_class=_Help, allow_abbrev=False)
        self.add_argument("--quick", action="store_true", help="tiny sizes, to see that it works")
        self._quick_defaults: dict[str, Any] = {}

    def option(self, name: str, default: Any, help: str, quick: Any = None, **more: Any) -> None:
        """A flag of its default's type, or a list of such. `quick` is its default under --quick."""
        example = default
        if isinstance(default, list):
            example, more["nargs"] = default[0], "+"
        kind = _positive if isinstance(example, int) else type(example)
        self.add_argument(f"--{name}", default=default, help=help, **{"type": kind, **more})
        if quick is not None:
            self._quick_defaults[name] = quick

    def parse(self) -> argparse.Namespace:
        if self.parse_args().quick:
            self.set_defaults(**self._quick_defaults)
        return self.parse_args()


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive whole number")
    return int(text)
