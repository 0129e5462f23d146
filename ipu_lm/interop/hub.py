"""Finds models and data sets in a folder, on the Hugging Face hub or in its cache.

huggingface_hub does the waiting and falls back on its cache. This module says why it failed.
"""

from __future__ import annotations

import json
import os
import re
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

import huggingface_hub
from huggingface_hub import errors as hub_errors

from ipu_lm.core import limits
from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError, describe

_COMMIT = re.compile(r"[0-9a-f]{40}")
_run_commits: ContextVar[dict[str, str]] = ContextVar("commits")


@contextmanager
def one_commit_each(known: Mapping[str, str]) -> Iterator[None]:
    """Pin each hub model to one commit inside the block: the `known` one, or the first found."""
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
        self._is_downloading = False  # whether the hub has added to the cached copy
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
        return read_json(self.config_path)

    @property
    def config_path(self) -> Path:
        path = self.find("config.json")
        if path is None:
            raise self.missing("config.json")
        return path

    def find(self, filename: str) -> Path | None:
        """The file's place on disk, or None if the model has no such file."""
        if self._folder is not None:
            path = self._folder / filename
            return path if path.is_file() else None
        try:
            cached = self._cached(filename)
        except hub_errors.HFValidationError:
            raise UserError(f"Cannot load the model {self.name}: there is no such folder") from None
        if self._hub_problem or (self.commit and cached):  # A commit's files never change.
            found = cached
        else:
            found = self._download(filename)
            self._is_downloading |= not (cached or self._hub_problem)
        if not isinstance(found, str):
            return None
        self.commit = Path(found).parents[filename.count("/")].name  # The cache has a folder each.
        self._commits.setdefault(self.name, self.commit)
        return Path(found)

    def missing(self, what: str) -> UserError:
        """Make the error to raise when `find` gave None for something that is needed."""
        what += f" at the revision {self._wanted}" if self._revision else ""
        if self._hub_problem is None:
            return UserError(f"The model {self.name} has no {what}")
        return UserError(
            f"Cannot load the model {self.name}: it is not a folder, the cache has no {what}, "
            f"and {self._hub_problem}. Without the hub, give the model as a folder and "
            "the data as local files, or try --config demo"
        )

    @property
    def _wanted(self) -> str:
        return self.commit or self._revision or "main"

    def _cached(self, filename: str) -> object:
        """The file's path, a true value if the cache knows that there is none, or else None."""
        return huggingface_hub.try_to_load_from_cache(self.name, filename, revision=self._wanted)

    def _download(self, filename: str) -> str | None:
        try:
            return huggingface_hub.hf_hub_download(self.name, filename, revision=self._wanted)
        except hub_errors.RevisionNotFoundError:
            raise UserError(f"The model {self.name} has no revision {self._wanted}") from None
        except Exception as error:
            if _status(error) == 404 and not _caused_by(error, hub_errors.RepositoryNotFoundError):
                return None
            problem = _explain(error, "model", self.name)
            # In half a copy, taking the file for absent could change the model silently.
            if self._is_downloading or problem is None:
                raise UserError(
                    f"Cannot download {filename} of {self.name}: {problem or describe(error)}"
                ) from error
            if self.commit and not _caused_by(error, hub_errors.OfflineModeIsEnabled):
                logger.warning(f"Using the cached copy of {self.name}, since {problem}")
            self._hub_problem = problem
            return None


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

    folder = Path(name).expanduser()
    try:
        if (folder / "dataset_dict.json").is_file():
            splits = datasets.load_from_disk(str(folder))
            if split is None:
                return splits
            if split not in splits:
                raise ValueError(f"it has no split {split}, only {', '.join(splits)}")
            return splits[split]
        if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
            if split is None:
                return {"train": datasets.load_from_disk(str(folder))}
            if split != "train":  # Scoring on it would score the training data.
                raise ValueError(f"it is one split, which serves for training but not as {split}")
            return datasets.load_from_disk(str(folder))
        # Before version 4, it would otherwise offer to run a data set's own script.
        load = partial(datasets.load_dataset, split=split, trust_remote_code=False)
        if folder.is_dir():
            return load(str(folder), config)
        return _cached_while_hub_is_down(name, partial(load, name, config)) or load(name, config)
    except Exception as error:  # Its errors, and those of its HTTP clients, share no other base.
        problem = _explain(error, "data set", name) or describe(error)
        raise UserError(f"Cannot load the data set {name} ({problem}). {remedy}") from error


def _cached_while_hub_is_down(name: str, load: Callable[[], Any]) -> Any:
    """A data set's cached copy, to which `datasets` would turn only after minutes of retries."""
    import datasets

    if datasets.config.HF_HUB_OFFLINE:
        return None
    with suppress(Exception):
        api = huggingface_hub.HfApi(datasets.config.HF_ENDPOINT)
        api.dataset_info(name, timeout=huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)
        return None
    datasets.config.HF_HUB_OFFLINE = True
    try:
        return load()
    except ConnectionError:  # There is no copy, so the retries are worth waiting for.
        return None
    finally:
        datasets.config.HF_HUB_OFFLINE = False


def _explain(error: Exception, kind: str, name: str) -> str | None:
    """Say why the hub did not serve a model or a data set, or None if the hub is not the cause."""
    status, login = _status(error), "set HF_TOKEN or run `hf auth login`"
    if _caused_by(error, hub_errors.OfflineModeIsEnabled):
        return "offline mode is on"
    if _caused_by(error, hub_errors.HFValidationError):
        return "it is neither a folder nor a name on the Hugging Face hub"
    # `datasets` keeps only the words of this error.
    if _caused_by(error, hub_errors.GatedRepoError) or "is a gated dataset" in str(error):
        return (
            f"it is gated: accept its terms on the Hugging Face hub's page for {name}, and {login} "
            "with a valid token of that account"
        )
    if status == 401 and huggingface_hub.get_token():
        return (
            f"the Hugging Face hub rejected your token (HTTP 401): {login} with a valid one, or "
            "remove it"
        )
    if status in (401, 403, 404) or "doesn't exist on the Hub" in str(error):
        answer = f" (HTTP {status})" if status else ""
        return (
            f"the Hugging Face hub has no such {kind} that you may read{answer}; for a private "
            f"one, {login}"
        )
    if status:
        return f"the Hugging Face hub answered HTTP {status}"
    # By name, since huggingface_hub's versions use different HTTP clients.
    kinds = " ".join(type(cause).__name__ for cause in _causes(error))
    if "Timeout" in kinds:
        return "the Hugging Face hub did not answer (HF_HUB_ETAG_TIMEOUT sets the seconds to wait)"
    if re.search("Connect|Proxy|LocalEntryNotFound", kinds):
        return "the Hugging Face hub is unreachable"
    return None


def _causes(error: BaseException | None) -> list[BaseException]:
    """An error and those behind it, even where a library has hidden them."""
    causes: list[BaseException] = []
    while error and error not in causes:
        causes.append(error)
        error = error.__cause__ or error.__context__
    return causes


def _caused_by(error: Exception, kinds: Any) -> bool:
    return any(isinstance(cause, kinds) for cause in _causes(error))


def _status(error: Exception) -> int | None:
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return next(filter(None, (getattr(each, "status_code", None) for each in responses)), None)
