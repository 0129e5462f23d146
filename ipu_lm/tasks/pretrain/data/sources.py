"""Where each task's examples come from, according to the settings."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Sequence

from ipu_lm.core.errors import UserError
from ipu_lm.tasks.pretrain.data.dataset_shards import dataset_shards
from ipu_lm.tasks.pretrain.data.example import SentenceTask
from ipu_lm.tasks.pretrain.data.file_shards import FileShard, find_files
from ipu_lm.tasks.pretrain.data.records import Limits, Shard
from ipu_lm.tasks.pretrain.data.task_groups import read_file_list, read_task_group
from ipu_lm.tasks.pretrain.settings import CorpusSettings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Split:
    name: str
    shards: Sequence[Shard] = ()
    unit_probabilities: Sequence[float | None] = ()  # for each shard of one of Senta's lists


@dataclass(frozen=True)
class Source:
    task: SentenceTask
    limits: Limits
    train: Split
    validation: Split | None  # None holds out a slice of `train`
    share: float = 1.0
    data_func: str = ""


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
        return Split(", ".join(patterns[:3]) + ", ..." * (len(patterns) > 3), shards)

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
    """A folder or a pattern easily takes in the validation files too."""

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
