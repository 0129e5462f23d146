"""The settings of `ipu-lm sentiment`."""

# Annotations here are read at run time, also on Python 3.8, and `--help` must not import torch.
from dataclasses import dataclass
from typing import Iterator, Literal, Optional, Tuple

from ipu_lm.task_kit import RunSettings, option
from ipu_lm.tasks.model_settings import ModelSettings


@dataclass(frozen=True)
class ClassifierSettings:
    architecture: Literal["lstm", "encoder"] = option("lstm", "the encoder is --hf_model")
    labels: Tuple[str, ...] = option(
        ("negative", "positive"), "the classes' names; in data, also their numbers from 0"
    )
    keep: Literal["ends", "start"] = option(
        "ends", "what stays of a text over --sequence_length; ends is 1/4 start and 3/4 end"
    )


@dataclass(frozen=True)
class LstmSettings:
    glove_path: Optional[str] = option(
        None, "frozen word vectors: a GloVe text file, or its folder or zip", path=True
    )
    embed_size: Optional[int] = option(
        None, "the word vectors' width; by default the GloVe file's, or 50", minimum=1
    )
    glove_words: int = option(50000, "the most words to take from GloVe", minimum=1)
    learned_words: int = option(
        0, "so many of the commonest words without a GloVe vector get a trained one", minimum=0
    )
    bidirectional: bool = option(True, "read each text in both directions")
    pooling: Literal["max", "ends"] = option(
        "max", "classify from each feature's largest value, or from the first and last word"
    )


@dataclass(frozen=True)
class SentimentData:
    dataset: str = option(
        "stanfordnlp/imdb", "a hub data set, or `synthetic` for the demo's generated reviews"
    )
    aclimdb_path: Optional[str] = option(
        None, "the aclImdb folder or its tar.gz, instead of the data set", path=True
    )
    train_file: Optional[str] = option(
        None, "CSV or JSON lines of text and label to train on, instead of either", path=True
    )
    text_column: Optional[str] = option(None, "by default text, review, sentence or text_a")
    label_column: Optional[str] = option(
        None, "by default label, sentiment, polarity, class or target"
    )
    held_out: float = option(
        0.1, "share of the training data that chooses the best epoch", minimum=0, below=1
    )


@dataclass(frozen=True)
class SentimentValidation:
    validation_file: Optional[str] = option(
        None, "CSV or JSON lines to score at the end, instead of the test set", path=True
    )


@dataclass(frozen=True)
class SentimentSettings(RunSettings):
    classifier: ClassifierSettings
    model: ModelSettings
    lstm: LstmSettings
    data: SentimentData
    validation: SentimentValidation

    def idle_settings(self) -> Iterator[Tuple[bool, Tuple[str, ...], str]]:
        data, scores = self.data, self.actions.do_eval
        test_file = self.validation.validation_file
        yield not scores, ("validation_file",), "with --do_eval False"
        has_every_file = bool(data.train_file and (test_file or not scores))
        yield has_every_file, ("aclimdb_path",), "beside your own files"
        is_synthetic = data.dataset == "synthetic"  # which also gives an encoder its vocabulary
        is_replaced = bool(data.aclimdb_path or (data.train_file and not is_synthetic))
        yield is_replaced, ("dataset",), "beside your own files"
        has_columns = data.train_file or test_file or not (data.aclimdb_path or is_synthetic)
        yield not has_columns, ("text_column", "label_column"), "on data that has no columns"
        vocabulary = ("glove_path", "glove_words", "learned_words", "embed_size")
        yield bool(self.training.load), vocabulary, "beside --load, which brings its own words"
        yield not self.lstm.glove_path, ("glove_words",), "without --glove_path"
