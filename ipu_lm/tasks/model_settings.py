"""The settings of a task that runs on the encoder."""

# Annotations here are read at run time, also on Python 3.8, and `--help` must not import torch.
from dataclasses import dataclass
from typing import Optional

from ipu_lm.options import option

_MUST_MATCH = "must match the checkpoint, or go with --hf_model None"


@dataclass(frozen=True)
class ModelSettings:
    hf_model: Optional[str] = option(
        None, "a Transformers checkpoint, by hub name or folder; None is random weights", path=True
    )
    tokenizer: Optional[str] = option(
        None, "by hub name or folder; by default the checkpoint's, or uncased BERT's", path=True
    )
    sequence_length: int = option(384, "tokens in a row, and at most in an example", minimum=8)
    dropout_prob: Optional[float] = option(
        None, "dropout everywhere; by default the checkpoint's", minimum=0, below=1
    )
    layers: Optional[int] = option(None, f"encoder layers; {_MUST_MATCH}", minimum=1)
    hidden_size: Optional[int] = option(None, f"width; {_MUST_MATCH}", minimum=1)
    heads: Optional[int] = option(None, f"attention heads; {_MUST_MATCH}", minimum=1)
    vocab_size: Optional[int] = option(None, f"word embeddings; {_MUST_MATCH}", minimum=1)
    max_positional_length: Optional[int] = option(
        None, f"position embeddings; {_MUST_MATCH}", minimum=1
    )
