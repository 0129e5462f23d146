"""The settings of `ipu-lm squad`."""

from dataclasses import dataclass
from typing import Any, Mapping, Optional

from ipu_lm.config.graphcore import DEFAULT_SIZE, their_defaults
from ipu_lm.core.options import NoEffect, option
from ipu_lm.program.settings import NO_TRAINING
from ipu_lm.tasks.model_settings import ModelSettings
from ipu_lm.training.settings import RunSettings

MAX_ANSWER_LENGTH = 30

_SIZES = {"base": {"layers": 12, "hidden_size": 768, "heads": 12}, "large": DEFAULT_SIZE}


def validates(run: Any) -> bool:
    """Whether a run with these settings reads validation data."""
    return bool(run.actions.do_eval or (run.actions.do_train and run.validation.eval_steps))


def _has_every_file(run: Any) -> bool:
    lacks_training = run.actions.do_train and not run.data.train_file
    lacks_validation = validates(run) and not run.validation.validation_file
    gives_vocabulary = run.data.dataset == "synthetic"
    return not (lacks_training or lacks_validation or gives_vocabulary)


@dataclass(frozen=True)
class SquadData:
    """The training questions, and how their passages are cut into windows."""

    dataset: str = option(
        "rajpurkar/squad",
        "a hub data set, or `synthetic` for the demo's generated questions",
        idle=[NoEffect("beside your own files", _has_every_file)],
    )
    train_file: Optional[str] = option(
        None,
        "a file of questions to train on, instead of the data set's",
        path=True,
        idle=[NoEffect("with --do_train False", NO_TRAINING.applies)],
    )
    window_overlap: Optional[int] = option(
        None, "passage tokens that neighbouring windows share; 128 at length 384", minimum=0
    )
    max_question_length: Optional[int] = option(
        None, "tokens kept of a question; 64 at length 384", minimum=1
    )
    skip_bad_records: bool = option(False, "leave out and report questions that cannot be used")


@dataclass(frozen=True)
class SquadValidation:
    """The questions to score, and when."""

    validation_file: Optional[str] = option(
        None,
        "a file of questions to score, instead of the data set's",
        path=True,
        idle=[NoEffect("with --do_eval False", lambda run: not validates(run))],
    )
    eval_steps: Optional[int] = option(
        None,
        "updates between validations; the best weights by F1 are then exported",
        minimum=1,
        idle=[NO_TRAINING],
    )
    max_answer_length: int = option(MAX_ANSWER_LENGTH, "the most tokens in an answer", minimum=1)


@dataclass(frozen=True)
class SquadSettings(RunSettings):
    """All the settings of `ipu-lm squad`."""

    model: ModelSettings
    data: SquadData
    validation: SquadValidation


def their_squad_defaults(preset: str, chosen: Mapping[str, Any]) -> Mapping[str, Any]:
    """What Graphcore's script assumes, which starts from the pre-trained BERT of its size."""
    if "hf_model" not in chosen and not chosen.get("model_config"):
        size = {name: chosen.get(name, value) for name, value in DEFAULT_SIZE.items()}
        for name in (preset.lower(), *(name for name in _SIZES if _SIZES[name] == size)):
            if name in _SIZES:
                model = {"hf_model": f"google-bert/bert-{name}-uncased"}
                return {**their_defaults({**chosen, **model}), **model}
    return their_defaults(chosen)
