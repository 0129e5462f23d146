"""The settings of `ipu-lm finetune`."""

from dataclasses import dataclass
from typing import Optional, Tuple

from ipu_lm.core.options import NoEffect, option
from ipu_lm.program.settings import NO_TRAINING
from ipu_lm.training.settings import RunSettings

_NO_LORA = NoEffect("with --lora_rank 0", lambda run: not run.lora.lora_rank)
_HAS_FILE = NoEffect("beside --train_file", lambda run: run.data.train_file)
_NOT_SCORED = NoEffect("with --do_eval False", lambda run: not run.actions.do_eval)


@dataclass(frozen=True)
class BaseModelSettings:
    """The model that is fine-tuned."""

    hf_model: Optional[str] = option(
        None,
        "a Transformers decoder or encoder-decoder, by hub name or folder; None is the demo's",
        path=True,
    )
    hf_revision: Optional[str] = option(
        None, "the hub model's branch, tag or commit; by default main", belongs_to="hf_model"
    )
    tokenizer: Optional[str] = option(
        None, "a hub name or folder, with its chat template; by default the model's", path=True
    )
    sequence_length: int = option(1024, "tokens in a row, and at most in an example", minimum=8)
    dropout_prob: Optional[float] = option(
        None, "dropout in the model's own layers; by default the model's", minimum=0, below=1
    )


@dataclass(frozen=True)
class LoraSettings:
    """The adapter, which trains while the model's own weights stay frozen."""

    lora_rank: int = option(8, "the adapter's rank; 0 trains the whole model instead", minimum=0)
    lora_alpha: Optional[float] = option(
        None,
        "the adapter is scaled by alpha / rank; by default twice the rank",
        above=0,
        idle=[_NO_LORA],
    )
    lora_dropout: float = option(
        0.0, "dropout of the adapter's input", minimum=0, below=1, idle=[_NO_LORA]
    )
    lora_target_modules: Optional[Tuple[str, ...]] = option(
        None,
        "the layers to adapt, such as q_proj v_proj; by default all linear ones but the head",
        idle=[_NO_LORA],
    )


@dataclass(frozen=True)
class FinetuneData:
    """The chats, pairs or texts to train on."""

    train_file: Optional[str] = option(
        None,
        "JSON, JSON lines, CSV, TSV or Parquet to train on, instead of the data set",
        path=True,
    )
    dataset: Optional[str] = option(
        None,
        "a hub data set, or `synthetic` for the demo's generated chats",
        path=True,
        idle=[_HAS_FILE],
    )
    dataset_config: Optional[str] = option(
        None, "which of the data set's configurations", idle=[_HAS_FILE], belongs_to="dataset"
    )
    prompt_column: Optional[str] = option(None, "the column of prompts")
    completion_column: Optional[str] = option(None, "the column of replies to learn")
    held_out: float = option(
        0.05,
        "share of the training data, up to 500 examples, to score if there is no validation data",
        minimum=0,
        below=1,
        idle=[NoEffect("beside --validation_file", lambda run: run.validation.validation_file)],
    )


@dataclass(frozen=True)
class FinetuneValidation:
    """The examples to score, and when."""

    validation_file: Optional[str] = option(
        None, "examples to score, in any form that --train_file takes", path=True
    )
    eval_steps: Optional[int] = option(
        None,
        "updates between validations, whose best weights are exported; by default none",
        minimum=1,
        idle=[NO_TRAINING, _NOT_SCORED],
    )
    sample_replies: int = option(
        3, "how many validation prompts to print a reply to", minimum=0, idle=[_NOT_SCORED]
    )


@dataclass(frozen=True)
class FinetuneSettings(RunSettings):
    """All the settings of `ipu-lm finetune`."""

    model: BaseModelSettings
    lora: LoraSettings
    data: FinetuneData
    validation: FinetuneValidation


@dataclass(frozen=True)
class Request:
    """The settings of `ipu-lm generate`."""

    model: Optional[str] = option(
        None, "a hub name, or the folder of a model, a run, a checkpoint or an adapter"
    )
    hf_revision: Optional[str] = option(None, "the hub model's branch, tag or commit")
    prompt: Optional[str] = option(None, "one message to reply to, or a text to continue")
    input_file: Optional[str] = option(
        None, "chats or prompts, in any form that finetune reads, or else a prompt on each line"
    )
    prompt_column: Optional[str] = option(None, "the file's column of prompts")
    max_new_tokens: int = option(256, "the most tokens in a reply", minimum=1)
    temperature: float = option(0.0, "above 0, tokens are sampled; 0 is greedy", minimum=0)
    top_p: float = option(
        1.0, "sample from the likeliest tokens that have this probability", above=0, maximum=1
    )
    seed: Optional[int] = option(None, "makes sampling repeatable", minimum=0, below=2**32)
    sequence_length: Optional[int] = option(
        None, "the most tokens in a prompt and its reply; on an IPU 512 by default", minimum=8
    )
