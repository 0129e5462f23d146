"""Finds each task's shards, from the settings or from Senta's lists of tasks and files."""

from __future__ import annotations

import math
import os
import re
import reprlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Sequence

from ipu_lm.core import limits
from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError
from ipu_lm.data.files import read_json_values, read_lines
from ipu_lm.tasks.pretrain.data.records import Limits, SentenceTask, Shard
from ipu_lm.tasks.pretrain.data.sequences import DATA_FUNCTIONS
from ipu_lm.tasks.pretrain.data.shards import FileShard, dataset_shards, find_files
from ipu_lm.tasks.pretrain.settings import CorpusSettings

_PATH_AND_NUMBER = re.compile(r"(.*?[^\s,;])[\s,;]+([-+]?[\d.]+(?:,\d+)?(?:[eE][-+]?\d+)?)")


@dataclass(frozen=True)
class Split:
    """The shards that a task trains on, or those that it validates on."""

    name: str
    shards: Sequence[Shard] = ()
    unit_probabilities: Sequence[float | None] = ()  # for each shard of one of Senta's lists


@dataclass(frozen=True)
class Source:
    """A task with its data."""

    task: SentenceTask
    limits: Limits
    train: Split
    validation: Split | None  # None holds out a slice of `train`
    share: float = 1.0
    data_func: str = ""


@dataclass(frozen=True)
class GroupedTask:
    """An entry in Senta's list of tasks."""

    task: SentenceTask
    share: float  # of the steps, before normalising
    train_list: Path | None
    validation_list: Path | None
    data_func: str  # a key of DATA_FUNCTIONS, or empty


def plain_source(
    corpus: CorpusSettings,
    validation_files: Sequence[str] | None,
    task: SentenceTask,
    limits: Limits,
) -> Source:
    def files(patterns: Sequence[str]) -> Split:
        has_units = not corpus.hack_old_data
        paths = find_files(patterns)
        shards = [FileShard(path, corpus.input_format, limits, has_units) for path in paths]
        return Split(", ".join([*patterns[:3], "..."] if patterns[3:] else patterns), shards)

    if corpus.input_files:
        train = files(corpus.input_files)
    elif corpus.dataset:
        shards = dataset_shards(corpus.dataset, corpus.dataset_config, corpus.input_format)
        train = Split(corpus.dataset, shards)
    elif validation_files:
        train = Split("--input_files, --dataset or --task_group_path")
    else:
        raise UserError("There is no data; give --input_files, --dataset or --task_group_path")
    validation = files(validation_files) if validation_files else None
    return Source(task, limits, _without(validation, train), validation)


def grouped_sources(
    corpus: CorpusSettings,
    validation_files: Sequence[str] | None,
    limits_of: Callable[[SentenceTask], Limits],
) -> list[Source]:
    if corpus.input_files or validation_files:
        raise UserError(
            "--task_group_path names its own files, in train_filelist and valid_filelist; "
            "leave out either it or --input_files and --validation_file"
        )

    def listed(path: Path, limits: Limits) -> Split:
        paths, probabilities = zip(*read_file_list(path))
        shards = [FileShard(each, "senta", limits, not corpus.hack_old_data) for each in paths]
        return Split(str(path), shards, probabilities)

    sources = []
    for member in read_task_group(Path(str(corpus.task_group_path))):
        limits = limits_of(member.task)
        train = Split(f"the train_filelist of the task {member.task.name}")
        if member.train_list:
            train = listed(member.train_list, limits)
        validation = listed(member.validation_list, limits) if member.validation_list else None
        train = _without(validation, train)
        sources.append(
            Source(member.task, limits, train, validation, member.share, member.data_func)
        )
    return sources


def _without(validation: Split | None, train: Split) -> Split:
    """Leave the validation files out of `train`, since a folder or pattern easily has both."""

    def real_path(shard: Shard) -> Path | None:
        return shard.path.resolve() if isinstance(shard, FileShard) else None

    if validation is None:
        return train
    scored = set(map(real_path, validation.shards))
    kept = [index for index, shard in enumerate(train.shards) if real_path(shard) not in scored]
    if len(kept) == len(train.shards):
        return train
    if not kept:
        logger.warning(f"{train.name} is also validation data, so the scores are not held out")
        return train
    logger.info(f"Validation files left out of {train.name}: {len(train.shards) - len(kept)}")
    probabilities = train.unit_probabilities and [train.unit_probabilities[each] for each in kept]
    return Split(train.name, [train.shards[each] for each in kept], probabilities)


def read_task_group(path: Path) -> list[GroupedTask]:
    values = [value for _, value in read_json_values(path)]
    entries = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    group = [_parse_task(entry, path, number) for number, entry in enumerate(entries, 1)]
    names = [member.task.name for member in group]
    if len(set(names)) < len(names):
        raise UserError(f"{path}: two tasks have the same task_name")
    if not any(member.share for member in group):
        raise UserError(f"{path}: holds no task whose 'prob' is above 0")
    return group


def read_file_list(path: Path) -> list[tuple[Path, float | None]]:
    """Each data file, with the probability that an epoch masks its units rather than its tokens."""
    entries: list[tuple[Path, float | None]] = []
    for line in read_lines(path, limits.SIDE_FILE_BYTES):
        name = line.text.replace('"', "").strip()  # Spreadsheets quote their cells.
        probability, place = None, f"{path}, line {line.number}"
        if not name or name.startswith("#"):
            continue
        if not os.path.isfile(_locate(name, path)) and (match := _PATH_AND_NUMBER.fullmatch(name)):
            name, written = match[1], match[2].replace(",", ".")
            probability = _number(written, "the mask probability", place)
            if probability > 1:
                raise UserError(f"{place}: the mask probability {probability} is above 1")
        if not os.path.isfile(_locate(name, path)):
            raise UserError(
                f"{place}: no file {name[:200]!r} beside the list or in the working folder; "
                "a line is a path, a tab and a mask probability"
            )
        entries.append((_locate(name, path), probability))
    if not entries:
        raise UserError(f"{path}: lists no files")
    return entries


def _parse_task(entry: Any, path: Path, number: int) -> GroupedTask:
    place = f"{path}, task {number}"
    if not isinstance(entry, dict):
        raise UserError(f"{place}: expected an object, not {reprlib.repr(entry)}")

    def text(key: str) -> str:
        if not isinstance(entry.get(key) or "", str):
            raise UserError(f"{place}: '{key}' must be text, not {reprlib.repr(entry[key])}")
        return (entry.get(key) or "").strip()

    def amount(key: str) -> float:
        if key not in entry:
            raise UserError(f"{place}: no '{key}' field among {reprlib.repr(list(entry))}")
        return _number(entry[key], f"'{key}'", place)

    name, data_func = text("task_name"), text("data_func")
    if not name:
        raise UserError(f"{place}: no 'task_name' field among {reprlib.repr(list(entry))}")
    if data_func and data_func not in DATA_FUNCTIONS:
        raise UserError(
            f"{place}: unknown data_func {data_func[:80]!r}; there is {', '.join(DATA_FUNCTIONS)}"
        )
    # RoBERTa's tasks have no head, and need not describe one.
    entry = {"num_labels": 0, "lm_weight": 1, "loss_weight": 1, **entry}
    if not amount("num_labels").is_integer():
        raise UserError(f"{place}: 'num_labels' must be a whole number")
    has_head = amount("num_labels") > 1 and amount("loss_weight") > 0
    num_labels = int(amount("num_labels")) if has_head else 0
    task = SentenceTask(name, num_labels, amount("lm_weight"), amount("loss_weight"))
    train, validation = (
        _locate(text(key), path) if text(key) else None
        for key in ("train_filelist", "valid_filelist")
    )
    return GroupedTask(task, amount("prob"), train, validation, data_func)


def _number(value: Any, name: str, place: str) -> float:
    try:
        if math.isfinite(float(value)) and float(value) >= 0:
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise UserError(f"{place}: {name} must be a number from 0, not {reprlib.repr(value)}")


def _locate(name: str, named_in: Path) -> Path:
    """Find a file beside the one that names it, or else in the working folder, as Senta does."""
    beside = named_in.parent / os.path.expanduser(name)
    return beside if os.path.exists(beside) else Path(name)
