"""The command `ipu-lm pretrain`."""

from typing import Any, Mapping

from ipu_lm.config.files import CONFIGS, Presets
from ipu_lm.tasks.commands import TaskSpec
from ipu_lm.tasks.pretrain.settings import PretrainSettings, their_pretraining_defaults


def _make_task(settings: PretrainSettings) -> Any:
    from ipu_lm.tasks.pretrain.causal import CausalTask
    from ipu_lm.tasks.pretrain.task import PretrainTask

    return CausalTask(settings) if settings.is_causal else PretrainTask(settings)


def _open_model(source: str, settings: PretrainSettings, execution: Mapping[str, Any]) -> Any:
    from transformers import pipeline

    return pipeline("text-generation" if settings.is_causal else "fill-mask", model=source)


PRETRAIN = TaskSpec(
    "pretrain",
    "Pre-train BERT, ALBERT, RoBERTa, ERNIE, SKEP, GPT-2 or Llama.",
    PretrainSettings,
    Presets(CONFIGS / "pretrain", "base_128", their_pretraining_defaults),
    _make_task,
    _open_model,
)
