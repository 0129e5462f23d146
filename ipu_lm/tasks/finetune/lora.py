"""LoRA through PEFT: adding its layers, their starting weights, and the files of an adapter."""

from __future__ import annotations

import hashlib
import json
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Mapping

import safetensors.torch
import torch
from torch import Tensor, nn

from ipu_lm.config.schema import suggestion
from ipu_lm.core import storage
from ipu_lm.core.errors import UserError
from ipu_lm.core.state import LazyTensors
from ipu_lm.interop.export import ADAPTER_CONFIG, ADAPTER_WEIGHTS, model_folder
from ipu_lm.interop.hub import ModelFiles, read_json
from ipu_lm.interop.transformers_model import transformers_call
from ipu_lm.tasks.finetune.settings import LoraSettings

_ROWS_MERGED = 64  # at a time, so that their float32 form stays in the cache
_FACTOR = re.compile(r"\.lora_[AB]\.default\.weight$")
# With these, an adapter has plain LoRA's tensors, but computes something else.
_VARIANTS = ("use_rslora", "alpha_pattern", "alora_invocation_tokens")
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


def base_name(parameter: str) -> str:
    """A frozen parameter's name in the model without an adapter."""
    return parameter.replace(".base_layer.", ".")


@dataclass(frozen=True)
class Lora:
    """An adapter's settings, with the names of the layers that it adapts."""

    settings: LoraSettings
    targets: tuple[str, ...]
    transposed: bool  # whether the layers keep their weights as [inputs, outputs], as GPT-2's do
    has_encoder: bool

    @classmethod
    def of(cls, settings: LoraSettings, model: Any, model_name: str) -> Lora:
        """Find the layers that the settings target, and refuse a target that matches none.

        PEFT itself ignores such a target, as long as another matches.
        """
        head = model.get_output_embeddings()
        layers = {n: m for n, m in model.named_modules() if _is_linear(m) and m is not head}
        kinds = list(dict.fromkeys(name.rpartition(".")[2] for name in layers))
        given = " ".join(settings.lora_target_modules or ()).replace(",", " ").split()
        targets = kinds if given in ([], ["all-linear"]) else given
        for target in targets:
            if not any(f".{name}".endswith(f".{target}") for name in layers):
                raise UserError(
                    f"--lora_target_modules: {model_name} has no linear layer {target} below its "
                    f"head, only {', '.join(kinds)}{suggestion(target, kinds)}"
                )
        # A short name would also match the head, or a module of another kind.
        others = [f".{name}" for name, _ in model.named_modules() if name not in layers]
        # PEFT also takes a short name for the stacked weights of a mixture's experts.
        has_experts = any(parameter.ndim == 3 for parameter in model.parameters())
        for target in [
            t for t in targets if has_experts or any(n.endswith(f".{t}") for n in others)
        ]:
            full = [name for name in layers if f".{name}".endswith(f".{target}")]
            targets = [*(each for each in targets if each != target), *full]
        transposed = not any(isinstance(layer, nn.Linear) for layer in layers.values())
        return cls(settings, tuple(sorted({*targets})), transposed, model.config.is_encoder_decoder)

    @property
    def alpha(self) -> float:
        alpha = self.settings.lora_alpha or 2 * self.settings.lora_rank
        return int(alpha) if alpha == int(alpha) else alpha

    def add_to(self, model: Any) -> None:
        """Wrap the layers in place, and freeze all but the adapter."""
        import peft

        with warnings.catch_warnings(), transformers_call("Choose other --lora_target_modules"):
            warnings.simplefilter("ignore")
            peft.inject_adapter_in_model(peft.LoraConfig(**self._config()), model)

    def starting_weights(self, model: nn.Module, seed: int) -> Mapping[str, Tensor]:
        """Draw the adapter's weights as PEFT does, each from the seed and its own name alone."""
        shapes = {name: each.shape for name, each in model.named_parameters() if _is_factor(name)}

        def draw(name: str) -> Tensor:
            tensor = torch.zeros(shapes[name], dtype=torch.float32, device="cpu")
            if ".lora_B." in name:
                return tensor
            digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
            generator = torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))
            bound = tensor.shape[1] ** -0.5
            return tensor.uniform_(-bound, bound, generator=generator)

        return LazyTensors(shapes, draw)

    def read(self, folder: Path, model: nn.Module) -> Mapping[str, Tensor]:
        """The weights of an adapter that PEFT or `write` saved, which must have these settings."""
        config = read_json(folder / ADAPTER_CONFIG)
        stored = storage.StoredTensors([folder / ADAPTER_WEIGHTS])
        shapes = {name: each.shape for name, each in model.named_parameters() if _is_factor(name)}
        is_alike = stored.shapes == {_stored_name(name): (*shapes[name],) for name in shapes}
        variants = [key for key in _VARIANTS if config.get(key)]
        if str(config.get("init_lora_weights")).lower().startswith(_CHANGING_THE_BASE):
            variants.append("init_lora_weights")
        for key in variants:
            raise UserError(
                f"{folder} is not a plain LoRA adapter, since its {key} is {config[key]}; "
                "give its PeftModel to to_graph instead"
            )
        if not is_alike or config.get("lora_alpha") != self.alpha:
            raise UserError(
                f"{folder} is not a plain LoRA adapter for this model with this run's settings: "
                f"it has rank {config.get('r')}, alpha {config.get('lora_alpha')} and the target "
                f"modules {config.get('target_modules')}"
            )
        return LazyTensors(shapes, lambda name: stored[_stored_name(name)].float())

    def write(
        self, folder: Path, weights: Mapping[str, Tensor], base: ModelFiles, tokenizer: Any
    ) -> None:
        """Save the adapter in PEFT's format, with only the settings that all its releases know."""
        config = {
            "peft_type": "LORA",
            "task_type": "SEQ_2_SEQ_LM" if self.has_encoder else "CAUSAL_LM",
            "base_model_name_or_path": base.location,
            "revision": base.commit,
            "inference_mode": True,
            **self._config(),
        }
        tensors = {_stored_name(n): weights[n].contiguous() for n in weights if _is_factor(n)}
        with model_folder(folder, tokenizer) as staging:
            (staging / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n")
            (staging / ADAPTER_WEIGHTS).write_bytes(
                safetensors.torch.save(tensors, {"format": "pt"})
            )

    def merged(
        self, weights: Mapping[str, Tensor], keeps_type: bool = False
    ) -> Mapping[str, Tensor]:
        """The plain model's weights. The adapted ones are computed when read, in float32."""
        names = {base_name(name): name for name in weights if not _is_factor(name)}

        def merge(name: str) -> Tensor:
            layer, is_adapted, _ = names[name].partition(".base_layer.weight")
            if not is_adapted:
                return weights[names[name]]
            down, up = (weights[f"{layer}.lora_{factor}.default.weight"] for factor in "AB")
            left, right = (down.T, up.T) if self.transposed else (up, down)
            scale = self.alpha / self.settings.lora_rank
            stored = weights[names[name]]
            total = storage.copied(stored if keeps_type else stored.float())
            for rows, factor in zip(total.split(_ROWS_MERGED), left.split(_ROWS_MERGED)):
                rows.copy_(torch.addmm(rows.float(), factor, right, alpha=scale))
            return total

        return LazyTensors(names, merge)

    def _config(self) -> dict[str, Any]:
        return {
            "r": self.settings.lora_rank,
            "lora_alpha": self.alpha,
            "lora_dropout": self.settings.lora_dropout,
            "target_modules": list(self.targets),
            "fan_in_fan_out": self.transposed,
        }


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def _is_factor(parameter: str) -> bool:
    return bool(_FACTOR.search(parameter))


def _stored_name(parameter: str) -> str:
    return "base_model.model." + parameter.replace(".default.weight", ".weight")
