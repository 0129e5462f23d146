"""Where each task's examples come from, according to the settings."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Sequence

from ipu_lm.data.pretrain.dataset_shards import dataset_shards
from ipu_lm.data.pretrain.example import SentenceTask
from ipu_lm.data.pretrain.file_shards import FileShard, find_files
from ipu_lm.data.pretrain.records import Limits, Shard
from ipu_lm.data.pretrain.settings import CorpusSettings
from ipu_lm.data.pretrain.task_groups import read_file_list, read_task_group
from ipu_lm.errors import UserError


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
    else:
        train = Split("--input_files, --dataset or --task_group_path")
    return Source(task, limits, train, files(validation_files) if validation_files else None)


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
        sources.append(
            Source(member.task, limits, train, validation, member.share, member.data_func)
        )
    return sources
