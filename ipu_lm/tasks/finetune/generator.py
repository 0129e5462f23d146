"""Generating text with a hub model, a run or an adapter."""

from __future__ import annotations

import secrets
import warnings
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

import torch

from ipu_lm.backends.session import open_target
from ipu_lm.config.resolve import execution_settings, parse_keywords
from ipu_lm.config.schema import section_options
from ipu_lm.core.console import headlines, logger
from ipu_lm.core.errors import UserError
from ipu_lm.data.tables import as_text
from ipu_lm.interop.export import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from ipu_lm.interop.hub import ModelFiles, read_json
from ipu_lm.interop.tokenizer import find_vocabulary, read_tokenizer
from ipu_lm.interop.transformers_model import TransformersModel, longest_input, transformers_call
from ipu_lm.tasks.encoder_model import check_length
from ipu_lm.tasks.finetune.records import Chat, parse_messages
from ipu_lm.tasks.finetune.replies import CompiledReplier, Replier, with_weights
from ipu_lm.tasks.finetune.settings import FinetuneSettings, Request
from ipu_lm.tasks.finetune.task import FinetuneTask
from ipu_lm.tasks.finetune.templates import ChatEncoder
from ipu_lm.tasks.language_model import open_language_model, tokenizer_for
from ipu_lm.tasks.trained import find_model, settings_of
from ipu_lm.training.checkpoints import Checkpoint

_COMPILED_LENGTH = 512
_OPTIONS = section_options("request", Request)


class TextGenerator:
    """Generates text with a model: a hub name, a folder, a run, a checkpoint or an adapter.

    On IPUs it compiles once, for rows of `sequence_length` tokens, which hold a prompt and its
    reply. `execution` takes the command line's execution settings, such as `backend="popxl"`.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        hf_revision: str | None = None,
        sequence_length: int | None = None,
        **execution: Any,
    ) -> None:
        length = parse_keywords(_OPTIONS, {"sequence_length": sequence_length})["sequence_length"]
        with open_target(execution_settings(execution)) as target:
            is_compiled = target.spec.compiled
            dtype = torch.float32 if is_compiled else getattr(torch, target.precision)
        source, self._encoder, loaded = _open(find_model(model), hf_revision, dtype)
        self._has_encoder, longest = source.config.is_encoder_decoder, longest_input(loaded)
        check_length(length or 0, longest)
        self._replier: Replier
        if is_compiled:
            length = length or min(_COMPILED_LENGTH, longest or _COMPILED_LENGTH)
            self._replier = CompiledReplier(loaded, self._encoder, source, length, execution)
        else:
            headlines.info(f"Back end: {target}")
            if idle := sorted(execution.keys() - {"backend", "precision"}):
                logger.warning(f"No effect on generating with Transformers: {', '.join(idle)}")
            self._replier = Replier(loaded.to(target.backend), self._encoder, source.files)
        self._length = length or longest

    def generate(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        *,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        on_text: Callable[[str], object] | None = None,
    ) -> str:
        """Return the reply to a text, or to a list of messages with a `role` and a `content`.

        It is greedy unless `temperature` is above 0. `on_text` gets each piece as it is written.
        """
        given = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_p": top_p}
        request = Request(**parse_keywords(_OPTIONS, {**given, "seed": seed}))
        return self._reply(self._tokens(as_chat(prompt, "the prompt")), request, on_text)

    def _tokens(self, chat: Chat) -> list[int]:
        ids = self._encoder.prompt(chat)
        if not ids:
            raise UserError(f"{chat.place}: it is empty")
        if self._length and len(ids) + (not self._has_encoder) > self._length:
            raise UserError(
                f"{chat.place}: its {len(ids)} tokens leave no room for a reply in a row of "
                f"{self._length}; shorten it, or raise --sequence_length if the model allows"
            )
        return ids

    def _reply(
        self, ids: list[int], request: Request, on_text: Callable[[str], object] | None = None
    ) -> str:
        most, sampling = request.max_new_tokens, None
        if self._length and (room := self._length - (0 if self._has_encoder else len(ids))) < most:
            logger.warning(f"A row of {self._length} tokens has room for a reply of {room}")
            most = room
        if request.temperature:
            seed = secrets.randbits(32) if request.seed is None else request.seed
            sampling = {"temperature": request.temperature, "top_p": request.top_p, "seed": seed}
        return self._replier.reply(ids, most, sampling, on_text)


def as_chat(prompt: Any, place: str) -> Chat:
    if isinstance(prompt, str):
        if not as_text(prompt, place).strip():
            raise UserError(f"{place}: it is empty")
        return Chat([{"role": "user", "content": prompt}], place, "pair")
    messages = parse_messages(prompt, place)
    if not messages or messages[-1]["role"] == "assistant":
        raise UserError(f"{place}: the chat must end with a message to reply to")
    return Chat(messages, place)


def _open(
    found: str | Checkpoint, revision: str | None, dtype: torch.dtype
) -> tuple[TransformersModel, ChatEncoder, Any]:
    """A model's files, its way of laying out a chat, and the model itself in memory."""
    if isinstance(found, Checkpoint):
        if revision:
            raise UserError(f"{found.path} is a checkpoint, which has no revision {revision}")
        task = FinetuneTask(settings_of(found, FinetuneSettings, "finetune"))
        return task.source, task.encoder, task.plain_model(found.state.weights, dtype)
    files = ModelFiles(found, revision)
    adapter = None if files.find("config.json") else files.find(ADAPTER_CONFIG)
    source = open_language_model(_base_of(adapter) if adapter else files)
    has_own = adapter and find_vocabulary(files)
    tokenizer = read_tokenizer(files) if has_own else tokenizer_for(source, None)
    encoder = ChatEncoder(tokenizer, source.files.name, source.config.is_encoder_decoder)
    model = with_weights(source, source.weights_for(source.without_weights()), dtype)
    if adapter:
        import peft

        if not files.find(ADAPTER_WEIGHTS):
            raise files.missing(ADAPTER_WEIGHTS)
        with transformers_call(f"Cannot load the adapter {files.name}"), warnings.catch_warnings():
            warnings.filterwarnings("error", ".*missing adapter keys")
            model = peft.PeftModel.from_pretrained(model, str(adapter.parent)).merge_and_unload()
    return source, encoder, model


def _base_of(adapter: Path) -> ModelFiles:
    config = read_json(adapter)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not name or not isinstance(name, str):
        raise UserError(f"{adapter}: base_model_name_or_path must name the model that it adapts")
    return ModelFiles(name, None if Path(name).is_dir() else revision)
