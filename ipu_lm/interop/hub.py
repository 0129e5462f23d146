"""Finds models and data sets in a folder, on the Hugging Face hub or in its cache.

A hub that does not answer is given up on within seconds.
"""

from __future__ import annotations

import json
import os
import re
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

import huggingface_hub
from huggingface_hub import errors as hub_errors

from ipu_lm.core import limits
from ipu_lm.core.errors import UserError, describe
from ipu_lm.core.timeouts import call_with_timeout

FIRST_ANSWER_SECONDS = 5.0
LATER_ANSWER_SECONDS = 60.0

_COMMIT = re.compile(r"[0-9a-f]{40}")
_run_commits: ContextVar[dict[str, str]] = ContextVar("commits")


@contextmanager
def one_commit_each(known: Mapping[str, str]) -> Iterator[None]:
    """Inside, a hub model is always opened at one commit: the `known` one, or the first found."""
    token = _run_commits.set(dict(known))
    try:
        yield
    finally:
        _run_commits.reset(token)


def commits_in_use() -> dict[str, str]:
    """The commit of each hub model that has been opened inside `one_commit_each`."""
    return dict(_run_commits.get({}))


class ModelFiles:
    """A model's files. Those on the hub are downloaded when first asked for, all from one commit.

    `revision` is a branch, a tag or a commit's whole hash.
    """

    def __init__(self, name_or_folder: str | Path, revision: str | None = None) -> None:
        self.name, self._revision = str(name_or_folder), revision
        path = os.path.expanduser(self.name)
        self._folder = Path(path) if os.path.isdir(path) else None
        self._hub_answered = False
        self._hub_problem: str | None = None
        if os.path.isfile(path):
            raise UserError(f"{self.name} is a file: give the folder that holds the model")
        if self._folder and revision:
            raise UserError(f"{self.name} is a folder, which has no revision {revision}")
        self._commits = _run_commits.get({})
        is_commit = _COMMIT.fullmatch(revision or "")
        # On the hub, it is known at the latest when a file has been found.
        self.commit = revision if is_commit or self._folder else self._commits.get(self.name)

    @property
    def location(self) -> str:
        """The name on the hub, or the folder's absolute path."""
        return os.path.abspath(self._folder) if self._folder else self.name

    @cached_property
    def config(self) -> dict[str, Any]:
        """The content of config.json."""
        path = self.find("config.json")
        if path is None:
            raise self.missing("config.json")
        return read_json(path)

    def find(self, filename: str) -> Path | None:
        """The file's place on disk, or None if the model has no such file."""
        if self._folder is not None:
            path = self._folder / filename
            return path if path.is_file() else None
        found = self._cached(filename, self.commit) if self.commit else None
        if found := found or self._find_on_hub(filename):
            self.commit = found.parent.name  # The cache has a folder for each.
            self._commits.setdefault(self.name, self.commit)
        return found

    def _find_on_hub(self, filename: str) -> Path | None:
        if self._hub_problem is None:
            seconds = LATER_ANSWER_SECONDS if self._hub_answered else FIRST_ANSWER_SECONDS
            answer = _ask(seconds, self._metadata, filename)
            if not isinstance(answer, Exception):
                self._hub_answered = True
                # A download also notes where a branch points, which the cache needs offline.
                cached = self._cached(filename, self._wanted)
                is_current = cached and cached.parent.name == answer.commit_hash
                return cached if is_current else self._download(filename)
            if isinstance(answer, hub_errors.RevisionNotFoundError):
                raise UserError(f"The model {self.name} has no revision {self._wanted}")
            if _status(answer) == 404 and not _is_unknown(answer):
                self._hub_answered = True
                return None
            if isinstance(answer, hub_errors.HFValidationError):
                raise UserError(f"Cannot load the model {self.name}: there is no such folder")
            if self._hub_answered:  # Taking the file for absent could change the model silently.
                raise self._download_error(filename, answer)
            self._hub_problem = _explain(answer, "model")
        return self._cached(filename, self._wanted)

    def missing(self, what: str) -> UserError:
        """Make the error to raise when `find` gave None for something that is needed."""
        what += f" at the revision {self._wanted}" if self._revision else ""
        if self._hub_problem is None:
            return UserError(f"The model {self.name} has no {what}")
        return UserError(
            f"Cannot load the model {self.name}: it is not a folder, {self._hub_problem}, "
            f"and the cache has no {what}. Without the hub, give the model as a folder and "
            "the data as local files, or try --config demo"
        )

    @property
    def _wanted(self) -> str:
        return self.commit or self._revision or "main"

    def _metadata(self, filename: str, timeout: float) -> Any:
        url = huggingface_hub.hf_hub_url(self.name, filename, revision=self._wanted)
        return huggingface_hub.get_hf_file_metadata(url, timeout=timeout)

    def _cached(self, filename: str, revision: str | None) -> Path | None:
        path = huggingface_hub.try_to_load_from_cache(self.name, filename, revision=revision)
        return Path(path) if isinstance(path, str) else None

    def _download(self, filename: str) -> Path:
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, filename, revision=self._wanted))
        except Exception as error:
            raise self._download_error(filename, error) from error

    def _download_error(self, filename: str, error: Exception) -> UserError:
        return UserError(f"Cannot download {filename} of {self.name}: {describe(error)}")


def within_limit(path: Path) -> Path:
    """Return `path`, unless it is too large for a config or vocabulary, as weights would be."""
    limits.check_size(path.stat().st_size, path, limits.SIDE_FILE_BYTES)
    return path


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(within_limit(path).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path}: cannot read it as JSON ({describe(error)})") from None
    if not isinstance(value, dict):
        raise UserError(f"{path}: expected a JSON object")
    return value


def load_split(name: str, split: str | None, *, remedy: str, config: str | None = None) -> Any:
    """Return a split of a hub data set, of its cached copy, or of a local data set folder.

    With no `split`, it returns them all by name.
    `remedy` ends the error message: it tells the user how to do without the hub.
    """
    import datasets

    was_offline = datasets.config.HF_HUB_OFFLINE
    if os.path.isdir(name):
        problem = None
    elif was_offline:
        problem = "offline mode is on and it is not in the cache"
    else:
        api = huggingface_hub.HfApi(datasets.config.HF_ENDPOINT)
        answer = _ask(FIRST_ANSWER_SECONDS, api.dataset_info, name)
        problem = _explain(answer, "data set") if isinstance(answer, Exception) else None
    # Offline, `datasets` goes straight to its cache instead of retrying for minutes.
    datasets.config.HF_HUB_OFFLINE = was_offline or problem is not None
    try:
        # Before version 4, it would otherwise offer to run a data set's own script.
        return datasets.load_dataset(name, config, split=split, trust_remote_code=False)
    except Exception as error:  # Its errors, and those of its HTTP clients, share no other base.
        if problem is None or not isinstance(error, ConnectionError):
            problem = describe(error)
        raise UserError(f"Cannot load the data set {name} ({problem}). {remedy}") from error
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline


def _ask(seconds: float, request: Callable[..., Any], name: str) -> Any:
    """Return the hub's answer to a request, or the exception that came instead."""
    return call_with_timeout(seconds, lambda: request(name, timeout=2 * seconds))


def _explain(error: Exception, kind: str) -> str:
    """Say why the hub did not serve a model or a data set."""
    if isinstance(error, hub_errors.OfflineModeIsEnabled):
        return "offline mode is on"
    if isinstance(error, hub_errors.HFValidationError):
        return "it is neither a folder nor a name on the Hugging Face hub"
    if _is_unknown(error):
        return f"the Hugging Face hub has no such {kind} that you may read (HTTP {_status(error)})"
    if _status(error):
        return f"the Hugging Face hub answered HTTP {_status(error)}"
    if isinstance(error, TimeoutError):
        return f"the Hugging Face hub did not answer ({error})"
    return f"the Hugging Face hub is unreachable ({type(error).__name__})"


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _is_unknown(error: Exception) -> bool:
    return isinstance(error, hub_errors.RepositoryNotFoundError) or _status(error) in (401, 403)
