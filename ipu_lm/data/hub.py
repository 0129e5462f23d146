"""Opens a data set through `datasets`, without waiting long on a hub that does not answer."""

from __future__ import annotations

import os
import threading
from typing import Any

from ipu_lm.errors import UserError

HUB_TIMEOUT_SECONDS = 5.0


def load_split(name: str, split: str, *, remedy: str, config: str | None = None) -> Any:
    """Return a split of a hub data set, of its cached copy, or of a local data set folder.

    `remedy` ends the error message: it tells the user how to do without the hub.
    """
    import datasets

    problem = None if os.path.isdir(name) else _hub_problem(name)
    was_offline = datasets.config.HF_HUB_OFFLINE
    # Offline, `datasets` goes straight to its cache instead of retrying for minutes.
    datasets.config.HF_HUB_OFFLINE = was_offline or problem is not None
    try:
        return datasets.load_dataset(name, config, split=split)
    except Exception as error:  # Its errors, and those of its HTTP clients, share no other base.
        if problem is None or not isinstance(error, ConnectionError):
            problem = _describe(error)
        raise UserError(f"Cannot load the data set {name} ({problem}). {remedy}") from error
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline


def _hub_problem(name: str) -> str | None:
    """Why the hub cannot serve this data set now, or None when it can."""
    import datasets
    from huggingface_hub import HfApi

    if datasets.config.HF_HUB_OFFLINE:
        return "offline mode is on and it is not in the cache"
    problems: list[str | None] = []

    def ask() -> None:
        try:
            HfApi(datasets.config.HF_ENDPOINT).dataset_info(name, timeout=2 * HUB_TIMEOUT_SECONDS)
            problems.append(None)
        except Exception as error:
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status is not None:
                problems.append(f"the Hugging Face hub answered HTTP {status}")
            elif isinstance(error, ValueError):
                problems.append("it is neither a folder nor a name on the Hugging Face hub")
            else:
                problems.append(f"the Hugging Face hub is unreachable: {type(error).__name__}")

    # A request's own timeout covers neither name lookup nor retries.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(HUB_TIMEOUT_SECONDS)
    if problems:
        return problems[0]
    return f"the Hugging Face hub did not answer in {HUB_TIMEOUT_SECONDS:g} seconds"


def _describe(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
