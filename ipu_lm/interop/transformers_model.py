"""Builds, loads and saves a model of any family with Transformers' own classes.

Only the classes in the installed Transformers are used, so no code of a model's own is ever run.
"""

from __future__ import annotations

import copy
import json
import re
import shutil
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from ipu_lm.core.base import Base, Weights
from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError, describe
from ipu_lm.core.meta_init import meta_parameters
from ipu_lm.core.state import LazyTensors
from ipu_lm.core.storage import OpenedFile, TensorFiles
from ipu_lm.core.threads import borrowed_generator
from ipu_lm.interop.export import CONFIG_FILES, SHARD_BYTES, model_folder, write_weight_files
from ipu_lm.interop.hub import ModelFiles
from ipu_lm.interop.pretrained import open_weight_files

# How the weights were stored, or how the model was last run. We choose both anew.
_IGNORED_KEYS = (
    *("dtype", "torch_dtype", "auto_map", "problem_type", "gradient_checkpointing"),
    *("return_dict", "torchscript", "output_attentions", "output_hidden_states"),
)
_OLDER_NAMES = {"lm_head.weight": "embed_out.weight"}  # GPT-NeoX's, which Transformers 5 renames
_DROPOUT = re.compile(r"dropout|pdrop")


class TransformersModel:
    """A model's files, with the class that Transformers has for its family and `head`.

    `head` is as in the name of an auto class, such as "QuestionAnswering". Changes to `config`
    hold for the models that are made afterwards.
    """

    def __init__(self, files: ModelFiles, head: str) -> None:
        import transformers

        self.files, self._head, config = files, head, files.config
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
        with transformers_call(source):
            kept = {key: value for key, value in config.items() if key not in _IGNORED_KEYS}
            self.config = transformers.CONFIG_MAPPING[family].from_dict(kept)
            self.config._attn_implementation = "eager"  # the one that every family has
            classes = getattr(transformers, f"AutoModelFor{head}")._model_mapping
            self._class = classes.get(type(self.config), None)
        if self._class is None:
            raise UserError(f"{source}: Transformers has no {head} head for {family} models")

    def with_files(self, files: ModelFiles) -> TransformersModel:
        """Return this model, with the weights that are in other files."""
        other = TransformersModel(files, self._head)
        other.config = self.config
        return other

    def set_dropout(self, probability: float) -> None:
        settings = vars(self.config).items()
        keys = [
            key for key, value in settings if _DROPOUT.search(key) and type(value) in (int, float)
        ]
        self.config.update(dict.fromkeys(keys, probability))
        if not keys:
            logger.warning("No effect on a model that has no setting for dropout: dropout_prob")

    def use_fused_attention(self) -> None:
        """Call `scaled_dot_product_attention`, if the family can. It has no cap on scores."""
        is_capped = getattr(self.config, "attn_logit_softcapping", None)
        if self._class._supports_sdpa and torch.__version__ >= "2.1.1" and not is_capped:
            self.config._attn_implementation = "sdpa"

    def without_weights(self, stored_buffers: bool = False) -> Any:
        """Build the model with parameters on the meta device, and with its real buffers.

        With `stored_buffers`, those that such a model saves are read from its files.
        """
        config = copy.deepcopy(self.config)
        config.use_cache = False  # A cache would carry state from block to block.
        with transformers_call(f"Cannot build the model {self.files.name}"), meta_parameters():
            model = self._class(config)
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                if buffer.is_meta:  # It was made in the shape of a parameter.
                    setattr(module, name, torch.zeros(buffer.shape, dtype=buffer.dtype))
        # Transformers 5 ties T5's output whatever the config says, until it reads another.
        output = model.get_output_embeddings()
        if isinstance(output, nn.Linear) and self.files.config.get("tie_word_embeddings") is False:
            output.weight = nn.Parameter(torch.empty_like(output.weight))
        saved = model.state_dict().keys() if stored_buffers else ()
        for name, buffer in model.named_buffers():
            if name in saved and (spelling := self._spelling(model, [name], buffer)):
                buffer.copy_(self._stored[spelling])
        return model

    def weights_for(
        self,
        graph: nn.Module,
        new: Mapping[str, Tensor] | None = None,
        model_name: Callable[[str], str] = lambda name: name,
    ) -> Weights:
        """Return a graph's starting weights, of which the frozen ones stay in the model's files.

        `new` has those that are not the model's. `model_name` turns the graph's name for any other
        into the model's.
        """
        added, parameters = new or {}, dict(graph.named_parameters())
        names = {name: model_name(name) for name in parameters if name not in added}
        found, base = self._spellings, None
        if all(name in found for name in names.values()):
            spellings = {name: found[theirs] for name, theirs in names.items()}
            files, config = self.files, OpenedFile.at(self.files.config_path)
            stored = Base(files.location, files.commit, config, self._stored, spellings)
            base = stored.only({name for name in names if not parameters[name].requires_grad})
            read = stored.__getitem__
        else:
            loaded = self._converted(names.values())

            def read(name: str) -> Tensor:
                return loaded.get_parameter(names[name]).detach()

        return Weights(LazyTensors(parameters, lambda n: read(n) if n in names else added[n]), base)

    def save(
        self,
        folder: Path,
        changed: Mapping[str, Tensor],
        tokenizer: Any,
        dtype: str | None = None,
        generation: Mapping[str, Any] | None = None,
    ) -> None:
        """Write the model as it is stored, but for `changed`, holding one shard at a time.

        `dtype` is the type in which Transformers should load it, if not the stored one.
        `generation` takes the place of its generation_config.json.
        """
        if not all(name in self._spellings for name in changed):
            widened = LazyTensors(changed, lambda name: changed[name].float())
            self.export(folder, widened, tokenizer, {}, generation)
            return
        names = {self._spellings[name]: name for name in changed}
        stored, twins = self._stored, self._twins
        with model_folder(folder, tokenizer) as staging:
            write_weight_files(
                staging,
                (
                    (spelling, changed[names[spelling]] if spelling in names else stored[spelling])
                    for spelling in stored
                    if spelling not in twins
                ),
            )
            for filename in CONFIG_FILES:
                if path := self.files.find(filename):
                    shutil.copyfile(path, staging / filename)
            _write_generation(staging, generation)
            if dtype:
                types = dict.fromkeys(self.files.config.keys() & {"dtype", "torch_dtype"}, dtype)
                config = json.dumps({**self.files.config, **types}, indent=2)
                (staging / "config.json").write_text(config + "\n")

    @cached_property
    def _stored(self) -> TensorFiles:
        return open_weight_files(self.files)

    @cached_property
    def _spellings(self) -> dict[str, str]:
        """The name in the files of each parameter that is stored just as the model uses it."""
        model, found = self.without_weights(), {}
        for names, parameter in _parameter_names(model):
            if spelling := self._spelling(model, names, parameter):
                found.update(dict.fromkeys(names, spelling))
        return found

    @property
    def _twins(self) -> set[str]:
        """The names under which tied parameters are stored a second time."""
        return {name for name in self._stored if self._spellings.get(name, name) != name}

    def _spelling(self, model: Any, names: Sequence[str], tensor: Tensor) -> str | None:
        """Find in the files the tensor that has these names in the model."""
        prefix, stored = f"{model.base_model_prefix}.", self._stored
        bare = [name[len(prefix) :] for name in names if name.startswith(prefix)]
        older = [_OLDER_NAMES[name] for name in names if name in _OLDER_NAMES]
        first, *others = [name for name in (*names, *bare, *older) if name in stored] or [""]
        if stored.shapes.get(first) != tuple(tensor.shape):
            return None
        for other in others:
            if not torch.equal(stored[first], stored[other]):
                raise UserError(
                    f"The model {self.files.name} ties {first} and {other}, but stores different "
                    "values for them; set tie_word_embeddings to false in its config.json"
                )
        return first

    def _converted(self, needed: Iterable[str]) -> Any:
        """Load a model whose tensors Transformers renames or joins, as it does a set of experts."""
        model, missing = self.load(strict=True)
        for name in sorted({*needed} & {*missing}):
            raise UserError(f"The model {self.files.name} lacks the tensor {name}")
        logger.warning(
            f"Transformers converts the tensors of {self.files.name} as it loads them, so the "
            "whole model is held in memory and in each checkpoint"
        )
        return model

    def load(self, strict: bool = False) -> tuple[Any, list[str]]:
        """Return the model in float32, and the names of the tensors that its files lack.

        Unless `strict`, a stored tensor of another shape, as in another head, is passed over.
        """
        stored = {
            name: tensor.float() if tensor.is_floating_point() else tensor
            for name, tensor in open_weight_files(self.files).items()
        }
        with transformers_call(f"Cannot load the model {self.files.name}"):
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
            """Return the model's name for a tensor, in whatever form Transformers reports it."""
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
        generation: Mapping[str, Any] | None = None,
    ) -> None:
        """Write the model atomically. What `weights` lack, as it is never used, stays as it was."""
        model, _ = self.load()
        model.config.update(dict(extra_config))
        for name, tensor in weights.items():
            model.get_parameter(name).data = tensor
        failure = f"Cannot write {folder}"
        with model_folder(folder, tokenizer) as staging, transformers_call(failure):
            model.save_pretrained(str(staging), max_shard_size=SHARD_BYTES)
            _write_generation(staging, generation)


def _write_generation(folder: Path, settings: Mapping[str, Any] | None) -> None:
    if settings:
        (folder / "generation_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def _parameter_names(model: nn.Module) -> list[tuple[list[str], Tensor]]:
    """Each parameter with its names, of which a tied one has several."""
    found: dict[int, tuple[list[str], Tensor]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        found.setdefault(id(parameter), ([], parameter))[0].append(name)
    return list(found.values())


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
def transformers_call(failure: str, seed: int = 0) -> Iterator[None]:
    """Keep Transformers quiet and off the run's random numbers, and turn its errors into ours."""
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with borrowed_generator():
            torch.default_generator.manual_seed(seed)
            yield
    except (UserError, MemoryError, BrokenPipeError):
        raise
    except Exception as error:  # Each family checks its settings in its own way.
        raise UserError(f"{failure}: {describe(error.__cause__ or error)}") from error
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
