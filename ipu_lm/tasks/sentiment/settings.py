"""The settings of `ipu-lm sentiment`."""

from dataclasses import dataclass
from typing import Any, Literal, Optional, Tuple

from ipu_lm.core.options import NoEffect, option
from ipu_lm.program.settings import NO_TRAINING
from ipu_lm.tasks.model_settings import ModelSettings
from ipu_lm.training.settings import RunSettings

TEXT_COLUMN = "a name, or a number from 1; by default text, review, sentence or text_a"
TEXT_PAIR_COLUMN = "the second text of a pair; by default text_b, sentence2, hypothesis or the like"


def _has_every_file(run: Any) -> bool:
    return bool(run.data.train_file and (run.validation.validation_file or not run.actions.do_eval))


def _replaces_dataset(run: Any) -> bool:
    gives_vocabulary = run.data.dataset == "synthetic"
    return bool(run.data.aclimdb_path or (run.data.train_file and not gives_vocabulary))


def _has_no_columns(run: Any) -> bool:
    has_table = run.data.train_file or run.validation.validation_file
    return not has_table and bool(run.data.aclimdb_path or run.data.dataset == "synthetic")


_LOADED = NoEffect("beside --load, which brings its own words", lambda run: run.training.load)
_NO_GLOVE = NoEffect("without --glove_path", lambda run: not run.lstm.glove_path)
_NO_COLUMNS = NoEffect("on data that has no columns", _has_no_columns)
_NOTHING_HELD_OUT = NoEffect("with --held_out 0", lambda run: not run.data.held_out)


@dataclass(frozen=True)
class ClassifierSettings:
    """The kind of classifier, and its classes."""

    architecture: Literal["lstm", "encoder"] = option(
        "lstm", "an LSTM, or the encoder that --hf_model names"
    )
    labels: Tuple[str, ...] = option(
        ("negative", "positive"),
        "the classes, unless the data has others; if given, labels may be their numbers from 0",
    )
    keep: Literal["ends", "start"] = option(
        "ends", "what stays of a text over --sequence_length; ends is 1/4 start and 3/4 end"
    )


@dataclass(frozen=True)
class LstmSettings:
    """The LSTM and its word vectors."""

    glove_path: Optional[str] = option(
        None,
        "frozen word vectors: a GloVe text file, or its folder or zip",
        path=True,
        idle=[_LOADED],
    )
    embed_size: Optional[int] = option(
        None,
        "the word vectors' width; by default the GloVe file's, or 50",
        minimum=1,
        idle=[_LOADED],
    )
    glove_words: int = option(
        50000, "the most words to take from GloVe", minimum=1, idle=[_LOADED, _NO_GLOVE]
    )
    learned_words: int = option(
        0,
        "how many of the commonest words without a GloVe vector get a trained one",
        minimum=0,
        idle=[_LOADED],
    )
    bidirectional: bool = option(True, "read each text in both directions")
    pooling: Literal["max", "ends"] = option(
        "max", "classify from each feature's largest value, or from the first and last word"
    )


@dataclass(frozen=True)
class SentimentData:
    """The labelled texts to train on."""

    dataset: str = option(
        "stanfordnlp/imdb",
        "a hub data set, or `synthetic` for the demo's generated reviews",
        idle=[NoEffect("beside your own files", _replaces_dataset)],
    )
    aclimdb_path: Optional[str] = option(
        None,
        "the aclImdb folder or its tar.gz, instead of the data set",
        path=True,
        idle=[NoEffect("beside your own files", _has_every_file)],
    )
    train_file: Optional[str] = option(
        None, "a table of texts and labels to train on, instead of the data set", path=True
    )
    text_column: Optional[str] = option(None, TEXT_COLUMN, idle=[_NO_COLUMNS])
    text_pair_column: Optional[str] = option(None, TEXT_PAIR_COLUMN, idle=[_NO_COLUMNS])
    label_column: Optional[str] = option(
        None,
        "the labels' column; by default label, sentiment, polarity, class or target",
        idle=[_NO_COLUMNS],
    )
    held_out: float = option(
        0.1, "share of the training data that chooses the best epoch", minimum=0, below=1
    )


@dataclass(frozen=True)
class SentimentValidation:
    """The texts to score, and when."""

    validation_file: Optional[str] = option(
        None,
        "a table to score at the end, instead of the test set",
        path=True,
        idle=[NoEffect("with --do_eval False", lambda run: not run.actions.do_eval)],
    )
    eval_steps: Optional[int] = option(
        None,
        "updates between validations on the held-out data; by default an epoch",
        minimum=1,
        idle=[NO_TRAINING, _NOTHING_HELD_OUT],
    )


@dataclass(frozen=True)
class SentimentSettings(RunSettings):
    """All the settings of `ipu-lm sentiment`."""

    classifier: ClassifierSettings
    model: ModelSettings
    lstm: LstmSettings
    data: SentimentData
    validation: SentimentValidation
