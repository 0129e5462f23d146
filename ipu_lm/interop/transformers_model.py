"""Builds, loads and saves a model of any family with Transformers' own classes.

Only the classes in the installed Transformers are used, so no code of a model's own is ever run.
"""

from __future__ import annotations

import copy
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator, Mapping

import torch
from torch import Tensor, nn

from ipu_lm.core.errors import UserError, describe
from ipu_lm.core.meta_init import meta_parameters
from ipu_lm.interop.export import SHARD_BYTES, model_folder
from ipu_lm.interop.hub import ModelFiles
from ipu_lm.interop.pretrained import open_weight_files

# How the weights were stored, or how the model was last run. We choose both anew.
_IGNORED_KEYS = (
    *("dtype", "torch_dtype", "auto_map", "problem_type", "gradient_checkpointing"),
    *("return_dict", "torchscript", "output_attentions", "output_hidden_states"),
)


class TransformersModel:
    """A model's files, with the class that Transformers has for its family and `head`.

    `head` is as in the name of an auto class, such as "QuestionAnswering". Changes to `config`
    hold for the models that are made afterwards.
    """

    def __init__(self, files: ModelFiles, head: str) -> None:
        import transformers

        self.files, config = files, files.config
        family, source = config.get("model_type"), f"config.json of {files.name}"
        if not isinstance(family, str):
            raise UserError(f"{source}: there is no model_type")
        if family not in transformers.CONFIG_MAPPING:
            raise UserError(
                f"{source}: Transformers {transformers.__version__} has no model_type {family!r}; "
                "a later release may, but code that comes with a model is never run"
            )
        if config.get("quantization_config"):
            raise UserError(f"{source}: a quantized model (quantization_config) is not supported")
        with _transformers_call(source):
            kept = {key: value for key, value in config.items() if key not in _IGNORED_KEYS}
            self.config = transformers.CONFIG_MAPPING[family].from_dict(kept)
            self.config._attn_implementation = "eager"  # the one that every family has
            classes = getattr(transformers, f"AutoModelFor{head}")._model_mapping
            self._class = classes.get(type(self.config), None)
        if self._class is None:
            raise UserError(f"{source}: Transformers has no {head} head for {family} models")

    def without_weights(self) -> Any:
        """Build the model with parameters on the meta device, and with its real buffers."""
        config = copy.deepcopy(self.config)
        config.use_cache = False  # A cache would carry state from block to block.
        with _transformers_call(f"Cannot build the model {self.files.name}"), meta_parameters():
            model = self._class(config)
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                if buffer.is_meta:  # It was made in the shape of a parameter.
                    setattr(module, name, torch.zeros(buffer.shape, dtype=buffer.dtype))
        return model

    def load(self, strict: bool = False) -> tuple[Any, list[str]]:
        """Return the model in float32, and the names of the tensors that its files lack.

        Unless `strict`, a stored tensor of another shape, as in another head, is passed over.
        """
        stored = {
            name: tensor.float() if tensor.is_floating_point() else tensor
            for name, tensor in open_weight_files(self.files).items()
        }
        with _transformers_call(f"Cannot load the model {self.files.name}"):
            model, report = self._class.from_pretrained(
                None,
                config=copy.deepcopy(self.config),
                state_dict=stored,
                attn_implementation="eager",
                ignore_mismatched_sizes=True,  # so that they are reported, not just logged
                output_loading_info=True,
            )
        tensors = model.state_dict()

        def own_name(reported: Any) -> str:
            """Some releases add the shapes, and some spell a name as the files do."""
            name = reported if isinstance(reported, str) else reported[0]
            return name if name in tensors else f"{model.base_model_prefix}.{name}"

        if strict and (name := min(map(own_name, report["mismatched_keys"]), default=None)):
            raise UserError(
                f"The tensor {name} of {self.files.name} does not have the shape that the model "
                f"needs, {list(tensors[name].shape)}"
            )
        return model, [own_name(key) for key in report["missing_keys"]]

    def export(
        self,
        folder: Path,
        weights: Mapping[str, Tensor],
        tokenizer: Any,
        extra_config: Mapping[str, Any],
    ) -> None:
        """Write the model atomically. What `weights` lack, as it is never used, stays as it was."""
        model, _ = self.load()
        model.config.update(dict(extra_config))
        for name, tensor in weights.items():
            model.get_parameter(name).data = tensor
        failure = f"Cannot write {folder}"
        with model_folder(folder, tokenizer) as staging, _transformers_call(failure):
            model.save_pretrained(str(staging), max_shard_size=SHARD_BYTES)


def longest_input(model: Any) -> int | None:
    """Return the most tokens that a model has positions for, if it has such a limit."""
    positions = getattr(model.config, "max_position_embeddings", None)
    if not isinstance(positions, int) or positions < 1:
        return None
    # A table of positions that has a row for padding counts from the row after it.
    offsets = [
        module.padding_idx + 1
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding) and "position" in name
        if module.num_embeddings == positions and module.padding_idx is not None
    ]
    return positions - max(offsets, default=0)


@contextmanager
def _transformers_call(failure: str) -> Iterator[None]:
    """Keep Transformers quiet and off the run's random numbers, and turn its errors into ours."""
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield
    except Exception as error:  # Each family checks its settings in its own way.
        raise UserError(f"{failure}: {describe(error.__cause__ or error)}") from error
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
