"""What `answer` and `classify` share: their flags, and a standard output of JSON lines alone."""

from __future__ import annotations

import json
import sys
from contextlib import contextmanager, redirect_stdout
from typing import Any, Collection, Iterable, Iterator, Mapping, Sequence, TypeVar

from ipu_lm.config.flags import parse_flags
from ipu_lm.config.keywords import inference_options, parse_keywords
from ipu_lm.config.schema import Option, section_options
from ipu_lm.core.errors import UserError

Request = TypeVar("Request")

MODEL = "a hub name, a model's folder or a run's folder"


def options_for(request_class: type) -> dict[str, Option]:
    return {**section_options("request", request_class), **inference_options()}


def read_flags(
    command: str,
    summary: str,
    request_class: type[Request],
    arguments: Sequence[str],
    verbatim: Collection[str],
) -> tuple[Request, dict[str, Any]]:
    """The request, and the execution settings. A `verbatim` text may be empty, or "None"."""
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
    """Under torchrun, only the first process prints."""
    from ipu_lm.core.distributed import rank

    is_unicode = "utf" in (sys.stdout.encoding or "utf").lower()
    for record in records if rank() == 0 else ():
        print(json.dumps(record, ensure_ascii=not is_unicode))
