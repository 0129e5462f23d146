"""The settings of `ipu-lm squad`."""

# Annotations here are read at run time, also on Python 3.8, and `--help` must not import torch.
from dataclasses import dataclass
from typing import Iterator, Optional, Tuple

from ipu_lm.core.options import option
from ipu_lm.tasks.model_settings import ModelSettings
from ipu_lm.training.settings import RunSettings


@dataclass(frozen=True)
class SquadData:
    dataset: str = option(
        "rajpurkar/squad", "a hub data set, or `synthetic` for the demo's generated questions"
    )
    train_file: Optional[str] = option(
        None, "SQuAD JSON or JSON lines to train on, instead of the data set's", path=True
    )
    window_overlap: Optional[int] = option(
        None, "passage tokens that neighbouring windows share; 128 at length 384", minimum=0
    )
    max_question_length: Optional[int] = option(
        None, "tokens kept of a question; 64 at length 384", minimum=1
    )


@dataclass(frozen=True)
class SquadValidation:
    validation_file: Optional[str] = option(
        None, "SQuAD JSON or JSON lines to score, instead of the data set's", path=True
    )


@dataclass(frozen=True)
class SquadSettings(RunSettings):
    model: ModelSettings
    data: SquadData
    validation: SquadValidation

    def idle_settings(self) -> Iterator[Tuple[bool, Tuple[str, ...], str]]:
        trains, scores = self.actions.do_train, self.actions.do_eval
        yield not trains, ("train_file",), "with --do_train False"
        yield not scores, ("validation_file",), "with --do_eval False"
        reads_dataset = (
            (trains and not self.data.train_file)
            or (scores and not self.validation.validation_file)
            or self.data.dataset == "synthetic"  # for its vocabulary
        )
        yield not reads_dataset, ("dataset",), "beside your own files"
