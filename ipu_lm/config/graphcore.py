"""What the settings of Graphcore's PopXL BERT example mean here."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Dict, Mapping, Tuple

from ipu_lm.config.schema import Option, section_options
from ipu_lm.core.options import option

# Their files group keys under these too.
SECTIONS = ("attention", "embedding", "mlm", "checkpoint", "data")
EVAL_WARNING = (
    "eval only turns dropout off, as in Graphcore's scripts; to score without training, use "
    "--do_train False"
)

# Theirs, where ours differ. Precision stays `auto`, which is their float16 on an IPU.
_DEFAULTS: Dict[str, Any] = {
    "sequence_length": 128,
    "dropout_prob": 0.15,
    "maximum": 0.01,
    "micro_batch_size": 1,
    "data_parallel": 1,
    "io_tiles": 1,
}
DEFAULT_SIZE = {"layers": 24, "hidden_size": 1024, "heads": 16}


@dataclass(frozen=True)
class _Extras:
    """Flags of Graphcore's scripts that a task may lack."""

    eval: bool = option(False, "turn dropout off, as in Graphcore's scripts")
    mask_tokens: int = option(20, "accepted for Graphcore's commands; no effect here", minimum=0)
    input_files: Tuple[str, ...] = option((), "accepted for Graphcore's commands; see --train_file")


def with_their_options(options: Mapping[str, Option]) -> dict[str, Option]:
    """Add Graphcore's other flags to a task's options, since its scripts all share one set."""
    extras = section_options("graphcore", _Extras)
    return {**options, **{name: extra for name, extra in extras.items() if name not in options}}


def their_defaults(chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Return Graphcore's defaults for the settings that its preset and the flags leave out."""
    precision = "float32" if chosen.get("precision") == "float32" else "float16"
    size = {} if chosen.get("hf_model") or chosen.get("model_config") else DEFAULT_SIZE
    return {**_DEFAULTS, **size, "save_precision": precision}
