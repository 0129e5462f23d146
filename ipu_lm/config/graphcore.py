"""What the settings of Graphcore's PopXL BERT example mean here."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping, Tuple

from ipu_lm.config.schema import Option, options_of
from ipu_lm.core.options import option

# Their files group keys under these too.
SECTIONS = ("attention", "embedding", "mlm", "checkpoint", "data")
DEFAULT_PRESETS = {"squad": "base", "pretrain": "base_128"}

# Theirs, where ours differ. Precision stays `auto`, which is their float16 on an IPU.
_DEFAULTS = {
    "sequence_length": 128,
    "dropout_prob": 0.15,
    "maximum": 0.01,
    "micro_batch_size": 1,
    "data_parallel": 1,
    "io_tiles": 1,
}
_TASK_DEFAULTS = {"pretrain": {"mask_tokens": 20}}
_DEFAULT_SIZE = {"layers": 24, "hidden_size": 1024, "heads": 16}
_SIZES = {"base": {"layers": 12, "hidden_size": 768, "heads": 12}, "large": _DEFAULT_SIZE}


@dataclass(frozen=True)
class _Extras:
    eval: bool = option(False, "turn dropout off, as in Graphcore's scripts")
    mask_tokens: int = option(20, "accepted for Graphcore's commands; no effect here", minimum=0)
    input_files: Tuple[str, ...] = option((), "accepted for Graphcore's commands; see --train_file")


@dataclass(frozen=True)
class _Section:
    graphcore: _Extras


def with_their_options(task: str, options: Mapping[str, Option]) -> dict[str, Option]:
    """Their two scripts share one set of flags, so each of those tasks takes them all."""
    extras = options_of(_Section) if task in DEFAULT_PRESETS else {}
    return {**options, **{name: extra for name, extra in extras.items() if name not in options}}


def their_defaults(task: str, preset: str, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """For what one of their presets and the flags leave out."""
    defaults: dict[str, Any] = {**_DEFAULTS, **_TASK_DEFAULTS.get(task, {})}
    defaults["save_precision"] = "float32" if chosen.get("precision") == "float32" else "float16"
    if task == "pretrain" and "epochs" not in chosen:
        defaults["steps"] = 1
    if chosen.get("hf_model") or chosen.get("model_config"):
        return defaults
    if task == "squad" and "hf_model" not in chosen:
        size = {name: chosen.get(name, value) for name, value in _DEFAULT_SIZE.items()}
        alike = [name for name in _SIZES if _SIZES[name] == size]
        for name in (preset.lower(), *alike):
            if name in _SIZES:
                return {**defaults, "hf_model": f"google-bert/bert-{name}-uncased"}
    return {**defaults, **_DEFAULT_SIZE}
