"""A Transformers decoder or encoder-decoder as a graph, checked without loading its weights."""

from __future__ import annotations

import copy
import re
from contextlib import contextmanager, suppress
from typing import Any, Callable, Iterator

import torch
from torch import Tensor

from graphs.capture.checking import short_rows, verify
from graphs.capture.graph import CapturedGraph
from graphs.capture.recording import CaptureError
from graphs.capture.rehearsal import rehearse
from graphs.copying import copy_module
from graphs.language_model import Packing, example_rows, token_logits, token_loss_graph
from ipu_lm.backends.custom import SUBSTITUTES
from ipu_lm.core.errors import UserError, describe
from ipu_lm.interop.hub import ModelFiles
from ipu_lm.interop.tokenizer import load_tokenizer, read_tokenizer
from ipu_lm.interop.transformers_model import TransformersModel, longest_input
from ipu_lm.tasks.encoder_model import check_length

_LAYERS_CHECKED, _TOKENS_CHECKED, _LENGTH_CHECKED = 3, 256, 32
_DEPTH = re.compile(r"num_(hidden_|decoder_)?layers|n_layers?|(en|de)coder_layers")
_REACH = re.compile(r"window|attention_chunk")


def open_language_model(files: ModelFiles) -> TransformersModel:
    """A model with the head that predicts tokens, whichever of the two kinds it is."""
    from transformers.models.auto import modeling_auto as auto

    config, family = files.config, str(files.config.get("model_type"))
    is_usual = family in auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    has_encoder = config.get("is_encoder_decoder", is_usual)
    # Transformers has a causal head for BERT and its like, though their tokens see ahead.
    if family in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not (
        is_usual or config.get("is_decoder")
    ):
        raise _not_a_decoder(files)
    return TransformersModel(files, "Seq2SeqLM" if has_encoder else "CausalLM")


def tokenizer_for(source: TransformersModel, named: str | None) -> Any:
    """The tokenizer that the user named, or else the model's own."""
    if not named:
        return read_tokenizer(source.files)
    tokenizer = load_tokenizer(named)
    size = len(source.without_weights().get_input_embeddings().weight)
    if len(tokenizer) > size:
        raise UserError(
            f"The tokenizer {named} has {len(tokenizer)} tokens, but the model's vocab_size is "
            f"{size}; see --tokenizer"
        )
    try:
        own = read_tokenizer(source.files)
    except UserError:  # It has none that works, which is a reason to name another.
        return tokenizer
    # An Instruct version may have given its template some of the tokens that its base reserves.
    added = {*own.get_added_vocab().values(), *tokenizer.get_added_vocab().values()}
    ours, theirs = ({key: t for t, key in each.get_vocab().items()} for each in (own, tokenizer))
    for key in sorted(ours.keys() & theirs.keys() - added):
        if ours[key] != theirs[key]:
            raise UserError(
                f"The tokenizer {named} has another vocabulary than {source.files.name}: token "
                f"{key} is {theirs[key]!r}, and not {ours[key]!r}; see --tokenizer"
            )
    return tokenizer


class LanguageModel:
    """The graph that trains a model on rows of `length` tokens. Its parameters hold no values.

    `adapt` changes a new model in place, as by adding LoRA's layers. Whether rows can be packed,
    and whether the stages compute what the model does, is tried on a miniature of it.
    """

    def __init__(
        self,
        source: TransformersModel,
        length: int,
        adapt: Callable[[Any], None] | None = None,
        stored_buffers: bool = True,
    ) -> None:
        self._source, self._adapt, self.length = source, adapt, length
        self.has_encoder = bool(source.config.is_encoder_decoder)
        if not self.has_encoder:
            source.use_fused_attention()
        self.model = source.without_weights(stored_buffers)
        check_length(length, longest_input(self.model))
        if adapt:
            adapt(self.model)
        with refusing(source):
            self.packing = None if self.has_encoder else self._find_packing()
            self.graph = token_loss_graph(self.model, length, self.packing)

    def check(self, backend: str) -> None:
        """Refuse a model whose stages would not give its own loss and gradients."""
        model, length = self._miniature(), min(self.length, _LENGTH_CHECKED)
        with refusing(self._source):
            graph: CapturedGraph = token_loss_graph(model, length, self.packing)
            examples = example_rows(model, length, bool(self.packing))
            verify(graph, examples)
            if backend in SUBSTITUTES:  # It runs a recording, which must have the same gradients.
                short, same = short_rows(graph, examples), graph.copy_with(lambda _, own: own)
                rehearse(graph, same, short, [slice(None)], lambda module: False)
        self.graph.blueprint.skips_padding = graph.blueprint.skips_padding

    @torch.no_grad()
    def _find_packing(self) -> Packing:
        """Find a way to mask packed examples that leaves their logits unchanged.

        There is none in a model that is recurrent, or that numbers the positions itself.
        """
        model = self._miniature().eval()
        row = {name: rows[2:] for name, rows in example_rows(model, 8, packed=True).items()}
        ids = row["input_ids"][:, row["attention_mask"][0] == 2]
        alone = token_logits(model, {"input_ids": ids})
        if not _agree(token_logits(model, {"input_ids": ids[:, :2]}), alone[:, :2]):
            raise _not_a_decoder(self._source.files)
        ways: tuple[Packing, ...] = ("model", "blocks")
        for packing in ways:
            with suppress(Exception):  # Each family refuses such a mask in its own way.
                if _agree(token_logits(model, row, packing)[:, -ids.shape[1] :], alone):
                    return packing
        return None

    def _miniature(self) -> Any:
        """The model with few layers and tokens, and random matrices that share their memory."""
        source = copy.copy(self._source)
        source.config = _shrunk(source.config, self.length)
        try:
            model = source.without_weights()
            if self._adapt:
                self._adapt(model)
        except UserError:  # Its settings or the adapter's need all the layers.
            model = self.model
        generator = torch.Generator().manual_seed(0)
        largest = max(model.parameters(), key=torch.numel)
        parameters = {name: number for number, (name, _) in enumerate(model.named_parameters())}
        values = torch.randn(largest.numel() + len(parameters), generator=generator)
        values *= min(largest.shape) ** -0.5

        def fill(name: str, tensor: Tensor) -> Tensor:
            if name not in parameters:
                return tensor
            own = values[parameters[name] :][: tensor.numel()].view(tensor.shape)
            return own + 1 if own.ndim == 1 and "bias" not in name else own

        return copy_module(model, fill)


@contextmanager
def refusing(source: TransformersModel) -> Iterator[None]:
    """Turn a model's failure to be cut into stages into a message."""
    try:
        yield
    except (CaptureError, RuntimeError) as error:
        raise UserError(f"Cannot run the model {source.files.name}: {describe(error)}") from error


def _shrunk(config: Any, length: int) -> Any:
    """Return a configuration with few layers and tokens, for a model that is quick to check.

    A sliding window shorter than `length` is narrowed too, so that a few tokens exceed it.
    """
    config = copy.deepcopy(config)
    text = config.get_text_config() if not config.is_encoder_decoder else config
    settings, depth = vars(text), getattr(text, "num_hidden_layers", None)
    for key, value in settings.items():
        if isinstance(value, list) and len(value) == depth and "layer" in key:
            kinds = [each for place, each in enumerate(value) if each not in value[:place]]
            settings[key] = [*kinds, *value][: min(len(value), _LAYERS_CHECKED)]
        elif type(value) is not int:
            continue
        elif _DEPTH.fullmatch(key):
            settings[key] = min(value, _LAYERS_CHECKED)
        elif _REACH.search(key) and value < length:
            settings[key] = min(value, 2)
        elif key == "vocab_size":
            settings[key] = min(value, _TOKENS_CHECKED)
        elif key == "pad_token_id" and value >= _TOKENS_CHECKED:
            settings[key] = 0
    return config


def _not_a_decoder(files: ModelFiles) -> UserError:
    return UserError(
        f"{files.name} is neither a decoder nor an encoder-decoder: each of its tokens sees those "
        "that follow"
    )


def _agree(logits: Tensor, expected: Tensor) -> bool:
    return bool((logits - expected).norm() <= 1e-4 * expected.norm())
