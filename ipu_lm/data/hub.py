"""Opens a data set through `datasets`, without waiting long on a hub that does not answer."""

from __future__ import annotations

import os
from typing import Any

from ipu_lm.core.errors import UserError
from ipu_lm.core.timeouts import call_with_timeout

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
        # Before version 4, it would otherwise offer to run a data set's own script.
        return datasets.load_dataset(name, config, split=split, trust_remote_code=False)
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
    from huggingface_hub.errors import HFValidationError

    if datasets.config.HF_HUB_OFFLINE:
        return "offline mode is on and it is not in the cache"
    api, seconds = HfApi(datasets.config.HF_ENDPOINT), HUB_TIMEOUT_SECONDS
    answer = call_with_timeout(seconds, lambda: api.dataset_info(name, timeout=2 * seconds))
    if not isinstance(answer, Exception):
        return None
    if status := getattr(getattr(answer, "response", None), "status_code", None):
        return f"the Hugging Face hub answered HTTP {status}"
    if isinstance(answer, TimeoutError):
        return f"the Hugging Face hub did not answer in {seconds:g} seconds"
    if isinstance(answer, HFValidationError):
        return "it is neither a folder nor a name on the Hugging Face hub"
    return f"the Hugging Face hub is unreachable: {type(answer).__name__}"


def _describe(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
