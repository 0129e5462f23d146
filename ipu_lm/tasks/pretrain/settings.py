"""The settings of `ipu-lm pretrain`."""

from dataclasses import dataclass, fields
from typing import Any, Iterable, Literal, Mapping, Optional, Tuple

from ipu_lm.config.graphcore import their_defaults
from ipu_lm.core.options import NoEffect, option
from ipu_lm.tasks.model_settings import MUST_MATCH, ModelSettings
from ipu_lm.training.settings import RunSettings

InputFormat = Literal[
    "auto", "sentences", "paragraphs", "wikitext", "jsonl", "tfrecord", "hetu", "senta"
]


def _lacks_senta_files(run: Any) -> bool:
    has_files = run.data.input_files or run.validation.validation_file
    may_be_senta = has_files and run.data.input_format in ("auto", "senta")
    return not (run.data.task_group_path or may_be_senta)


_STRATEGY = "with {masking.masking_strategy} masking"
# A task group may name other strategies.
_NOT_NGRAM = NoEffect(
    _STRATEGY, lambda run: run.masking.masking_strategy != "ngram" and not run.data.task_group_path
)
_NOT_SKEP = NoEffect(_STRATEGY, lambda run: run.masking.masking_strategy != "skep")
_HAS_LEXICON = NoEffect("beside --lexicon", lambda run: run.masking.lexicon)
_HAS_GROUP = NoEffect("beside --task_group_path", lambda run: run.data.task_group_path)
_HAS_FILES = NoEffect("beside --input_files", lambda run: run.data.input_files)
_NOT_SENTA = NoEffect("without Senta's files", _lacks_senta_files)
_NOT_SCORED = NoEffect("with --do_eval False", lambda run: not run.actions.do_eval)


@dataclass(frozen=True)
class CorpusSettings:
    """Where the text comes from, and how much of it makes a step."""

    input_files: Optional[Tuple[str, ...]] = option(
        None,
        "files, folders or globs to train on, instead of the data set",
        aliases=("train_file",),
        path=True,
    )
    input_format: InputFormat = option(
        "auto", "the files' format; by default their content's", idle=[_HAS_GROUP]
    )
    dataset: Optional[str] = option(
        None,
        "a `datasets` set with a `text` column, or `synthetic` for the demo's generated text",
        path=True,
        idle=[_HAS_GROUP, _HAS_FILES],
    )
    dataset_config: Optional[str] = option(
        None,
        "which of the data set's configurations",
        idle=[_HAS_GROUP, _HAS_FILES],
        belongs_to="dataset",
    )
    task_group_path: Optional[str] = option(
        None, "Senta's JSON list of tasks, instead of files or a data set", path=True
    )
    generate_neg_sample: bool = option(
        False,
        "add a mismatched pair, labelled 0, for each of Senta's pairs that is labelled 1",
        idle=[_NOT_SENTA],
    )
    hack_old_data: bool = option(False, "Senta's lines have no seg_labels field", idle=[_NOT_SENTA])
    tokens_per_step: Optional[int] = option(
        None,
        "fill each update with this many tokens, not with a number of examples",
        minimum=1,
        yields_to="global_batch_size",
    )


@dataclass(frozen=True)
class MaskingSettings:
    """What is predicted. A corpus's fingerprint holds this class's name and fields."""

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
    ngram: int = option(
        3, "the most words in a span of ngram masking", minimum=1, idle=[_NOT_NGRAM]
    )
    favor_shorter_ngram: bool = option(
        True, "draw a span of n words in proportion to 1/n", idle=[_NOT_NGRAM]
    )
    do_permutation: bool = option(False, "also shuffle as many tokens again, and predict them")
    short_seq_prob: float = option(
        0.1,
        "share of examples from raw text that aim at a random length",
        minimum=0,
        maximum=1,
        idle=[_HAS_GROUP],
    )
    sentence_task: Literal["none", "next_sentence", "sentence_order"] = option(
        "next_sentence",
        "what to predict about an example's two halves; task groups name their own",
        idle=[_HAS_GROUP],
    )
    lexicon: Optional[str] = option(
        None,
        "skep's sentiment words, each with its polarity; by default mined",
        path=True,
        idle=[_NOT_SKEP],
    )
    positive_words: Tuple[str, ...] = option(
        ("good", "great", "excellent", "wonderful", "best", "love", "perfect", "beautiful"),
        "positive words from which a lexicon is mined",
        idle=[_NOT_SKEP, _HAS_LEXICON],
    )
    negative_words: Tuple[str, ...] = option(
        ("bad", "poor", "terrible", "awful", "worst", "hate", "boring", "horrible"),
        "negative words from which a lexicon is mined",
        idle=[_NOT_SKEP, _HAS_LEXICON],
    )


@dataclass(frozen=True)
class PretrainValidation:
    """The examples to score, and when."""

    validation_file: Optional[Tuple[str, ...]] = option(
        None, "files, folders or globs to score; by default a held-out slice", path=True
    )
    eval_steps: int = option(1000, "updates between validations", minimum=1, idle=[_NOT_SCORED])
    max_eval_steps: int = option(
        100, "the most batches that a validation scores", minimum=1, idle=[_NOT_SCORED]
    )
    eval_batch_size: int = option(
        64, "examples in each of those batches", minimum=1, idle=[_NOT_SCORED]
    )


@dataclass(frozen=True)
class PretrainModel(ModelSettings):
    """The settings of the encoder and its masked-LM head, or of a decoder."""

    model_type: Optional[Literal["bert", "albert", "roberta", "ernie", "gpt2", "llama"]] = option(  # type: ignore[assignment]
        None, f"the family, which gives the default dimensions; {MUST_MATCH}"
    )
    sequence_length: int = option(128, "the most tokens in an example", minimum=8)
    weight_sharing: Optional[bool] = option(
        None, f"predict tokens with the word embeddings, as by default; {MUST_MATCH}"
    )


@dataclass(frozen=True)
class PretrainSettings(RunSettings):
    """All the settings of `ipu-lm pretrain`."""

    model: PretrainModel
    data: CorpusSettings
    masking: MaskingSettings
    validation: PretrainValidation

    @property
    def is_causal(self) -> bool:
        return self.model.model_type in ("gpt2", "llama")

    def idle_settings(self) -> Iterable[Tuple[bool, Tuple[str, ...], str]]:
        names = tuple(field.name for field in fields(MaskingSettings))
        return [(self.is_causal, names, "on a decoder, which predicts every token")]


def their_pretraining_defaults(preset: str, chosen: Mapping[str, Any]) -> Mapping[str, Any]:
    """What Graphcore's pre-training script assumes."""
    length = {} if "epochs" in chosen else {"steps": 1}
    return {**their_defaults(chosen), "mask_tokens": 20, **length}
