"""The settings of a task that runs on the encoder."""

from dataclasses import dataclass
from typing import Literal, Optional

from ipu_lm.core.options import NoEffect, option

MUST_MATCH = "must match any --hf_model or --model_config"


@dataclass(frozen=True)
class ModelSettings:
    """The encoder: a pre-trained model, or the dimensions of a new one."""

    hf_model: Optional[str] = option(
        None, "a Transformers checkpoint, by hub name or folder; None is random weights", path=True
    )
    hf_revision: Optional[str] = option(
        None,
        "a branch, tag or commit of --hf_model on the hub; by default main",
        belongs_to="hf_model",
        idle=[NoEffect("without --hf_model", lambda run: not run.model.hf_model)],
    )
    model_config: Optional[str] = option(
        None,
        "a new model's dimensions, as Google's, Baidu's or Transformers' JSON",
        path=True,
    )
    tokenizer: Optional[str] = option(
        None,
        "a hub name, folder, vocab.txt or SentencePiece .model; by default the model's",
        path=True,
    )
    sequence_length: int = option(384, "tokens in a row, and at most in an example", minimum=8)
    dropout_prob: Optional[float] = option(
        None, "dropout everywhere; by default the model's", minimum=0, below=1
    )
    initializer: Literal["normal", "truncated_normal", "xavier"] = option(
        "normal", "how random weights are drawn"
    )
    initializer_range: Optional[float] = option(
        None, "standard deviation of random weights; by default the model's, or 0.02", above=0
    )
    model_type: Optional[Literal["bert", "albert", "roberta", "ernie"]] = option(
        None, f"the family, whose base model gives the default dimensions; {MUST_MATCH}"
    )
    layers: Optional[int] = option(None, f"number of layers; {MUST_MATCH}", minimum=1)
    hidden_size: Optional[int] = option(None, f"width; {MUST_MATCH}", minimum=1)
    heads: Optional[int] = option(None, f"attention heads; {MUST_MATCH}", minimum=1)
    intermediate_size: Optional[int] = option(None, f"feed-forward width; {MUST_MATCH}", minimum=1)
    activation: Optional[Literal["gelu", "gelu_tanh", "relu"]] = option(
        None, f"feed-forward activation; {MUST_MATCH}"
    )
    vocab_size: Optional[int] = option(None, f"word embeddings; {MUST_MATCH}", minimum=1)
    max_positional_length: Optional[int] = option(
        None, f"position embeddings; {MUST_MATCH}", minimum=1
    )
    type_vocab_size: Optional[int] = option(None, f"token type embeddings; {MUST_MATCH}", minimum=1)
    embedding_size: Optional[int] = option(
        None, f"ALBERT's embedding width; {MUST_MATCH}", minimum=1
    )
    num_hidden_groups: Optional[int] = option(
        None, f"ALBERT's sets of layer weights; {MUST_MATCH}", minimum=1
    )
    inner_group_num: Optional[int] = option(
        None, f"blocks in each of ALBERT's layers; {MUST_MATCH}", minimum=1
    )
    task_type_vocab_size: Optional[int] = option(
        None, f"ERNIE's task embeddings; {MUST_MATCH}", minimum=0
    )
