"""The settings of `ipu-lm pretrain`."""

# Annotations here are read at run time, also on Python 3.8, and `--help` must not import torch.
from dataclasses import dataclass

# Annotations here are read at run time, also on Python 3.8, and `--help` must not import torch.
from typing import Iterator, Literal, Optional, Tuple

from ipu_lm.core.options import option
from ipu_lm.tasks.model_settings import MUST_MATCH, ModelSettings
from ipu_lm.training.settings import RunSettings

InputFormat = Literal[
    "auto", "sentences", "paragraphs", "wikitext", "jsonl", "tfrecord", "hetu", "senta"
]


@dataclass(frozen=True)
class CorpusSettings:
    input_files: Optional[Tuple[str, ...]] = option(
        None,
        "files, folders or globs to train on, instead of the data set",
        aliases=("train_file",),
        path=True,
    )
    input_format: InputFormat = option("auto", "the files' format; by default their content's")
    dataset: Optional[str] = option(
        None,
        "a `datasets` set with a `text` column, or `synthetic` for the demo's generated text",
        path=True,
    )
    dataset_config: Optional[str] = option(None, "which of the data set's configurations")
    task_group_path: Optional[str] = option(
        None, "Senta's JSON list of tasks, instead of files or a data set", path=True
    )
    generate_neg_sample: bool = option(
        False, "add a mismatched pair, labelled 0, for each of Senta's pairs that is labelled 1"
    )
    hack_old_data: bool = option(False, "Senta's lines have no seg_labels field")
    tokens_per_step: Optional[int] = option(
        None, "fill each update with this many tokens, not with a number of examples", minimum=1
    )


@dataclass(frozen=True)
class MaskingSettings:
    masking_strategy: Literal["token", "whole_word", "ngram", "unit", "skep"] = option(
        "token", "what is masked together; TFRecords and Hetu's shards bring their own masks"
    )
    masked_lm_prob: Optional[float] = option(
        None, "share of tokens to predict; 0.15, or 0.1 for skep", above=0, maximum=1
    )
    mask_tokens: Optional[int] = option(
        None,
        "the most predictions in an example; by default enough for masked_lm_prob",
        minimum=1,
    )
    ngram: int = option(3, "the most words in a span of ngram masking", minimum=1)
    favor_shorter_ngram: bool = option(True, "draw a span of n words in proportion to 1/n")
    do_permutation: bool = option(False, "also shuffle as many tokens again, and predict them")
    short_seq_prob: float = option(
        0.1, "share of examples from raw text that aim at a random length", minimum=0, maximum=1
    )
    sentence_task: Literal["none", "next_sentence", "sentence_order"] = option(
        "next_sentence", "what to predict about an example's two halves; task groups name their own"
    )
    lexicon: Optional[str] = option(
        None, "skep's sentiment words, each with its polarity; by default mined", path=True
    )
    positive_words: Tuple[str, ...] = option(
        ("good", "great", "excellent", "wonderful", "best", "love", "perfect", "beautiful"),
        "positive words from which a lexicon is mined",
    )
    negative_words: Tuple[str, ...] = option(
        ("bad", "poor", "terrible", "awful", "worst", "hate", "boring", "horrible"),
        "negative words from which a lexicon is mined",
    )


@dataclass(frozen=True)
class PretrainValidation:
    validation_file: Optional[Tuple[str, ...]] = option(
        None, "files, folders or globs to score; by default a held-out slice", path=True
    )
    eval_steps: int = option(1000, "updates between validations", minimum=1)
    max_eval_steps: int = option(100, "the most batches that a validation scores", minimum=1)
    eval_batch_size: int = option(64, "examples in each of those batches", minimum=1)


@dataclass(frozen=True)
class PretrainModel(ModelSettings):
    sequence_length: int = option(128, "the most tokens in an example", minimum=8)
    weight_sharing: Optional[bool] = option(
        None, f"predict tokens with the word embeddings, as by default; {MUST_MATCH}"
    )


@dataclass(frozen=True)
class PretrainSettings(RunSettings):
    model: PretrainModel
    data: CorpusSettings
    masking: MaskingSettings
    validation: PretrainValidation

    def idle_settings(self) -> Iterator[Tuple[bool, Tuple[str, ...], str]]:
        # A task group may name other strategies.
        strategy, alone = self.masking.masking_strategy, self.data.task_group_path is None
        reason = f"with {strategy} masking"
        yield alone and strategy != "ngram", ("ngram", "favor_shorter_ngram"), reason
        yield strategy != "skep", ("lexicon", "positive_words", "negative_words"), reason
        yield bool(self.masking.lexicon), ("positive_words", "negative_words"), "beside --lexicon"
        for_raw_data = (
            "sentence_task",
            "dataset",
            "dataset_config",
            "input_format",
            "short_seq_prob",
        )
        yield not alone, for_raw_data, "beside --task_group_path"
        has_files = bool(self.data.input_files or self.validation.validation_file)
        may_be_senta = not alone or (has_files and self.data.input_format in ("auto", "senta"))
        yield not may_be_senta, ("generate_neg_sample", "hack_old_data"), "without Senta's files"
        yield bool(self.data.input_files), ("dataset", "dataset_config"), "beside --input_files"
        scoring = ("eval_steps", "max_eval_steps", "eval_batch_size")
        yield not self.actions.do_eval, scoring, "with --do_eval False"
