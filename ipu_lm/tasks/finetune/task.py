"""Fine-tuning a decoder or an encoder-decoder on chats, pairs or texts."""

from __future__ import annotations

import hashlib
import json
import math
from functools import cached_property
from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np
import psutil
import torch
from torch import Tensor

from ipu_lm.core.base import Weights
from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError
from ipu_lm.core.state import LazyTensors
from ipu_lm.data.feed import PackedFeed
from ipu_lm.data.tables import dataset_records
from ipu_lm.interop.export import ADAPTER_CONFIG
from ipu_lm.interop.hub import ModelFiles, load_split, read_json
from ipu_lm.program.target import Target
from ipu_lm.tasks import token_loss
from ipu_lm.tasks.commands import check_files
from ipu_lm.tasks.finetune import demo
from ipu_lm.tasks.finetune.examples import make_examples, marked, shortened
from ipu_lm.tasks.finetune.lora import Lora, base_name
from ipu_lm.tasks.finetune.records import Chat, ChatReader, is_trained
from ipu_lm.tasks.finetune.replies import Replier, generation_settings, with_weights
from ipu_lm.tasks.finetune.settings import FinetuneSettings
from ipu_lm.tasks.finetune.templates import ChatEncoder
from ipu_lm.tasks.language_model import LanguageModel, open_language_model, tokenizer_for
from ipu_lm.tasks.token_loss import Example, TokenLoss
from ipu_lm.tasks.trained import find_model
from ipu_lm.training.checkpoints import Checkpoint
from ipu_lm.training.task import InternalTask, Monitor, StepResult

_MOST_HELD_OUT, _SAMPLE_TOKENS = 500, 64
# A larger model is merged in the type that it was stored in, which can round small changes away.
_LARGEST_IN_FLOAT32 = 2 * 10**9


class FinetuneTask(InternalTask):
    """Training on the replies in a data set, of a LoRA adapter or else of the whole model."""

    reads_ahead = True
    export_folders = ("model", "adapter")
    changed_data_advice = (
        ", with --load to keep the weights. Adding or removing --validation_file changes the "
        "training data too, since without one a share of it is held out"
    )

    def __init__(self, settings: FinetuneSettings) -> None:
        self._settings, data, actions = settings, settings.data, settings.actions
        self._validation_file = settings.validation.validation_file
        check_files(
            settings,
            train_file=(actions.do_train or (actions.do_eval and not self._validation_file))
            and data.train_file,
            validation_file=actions.do_eval and self._validation_file,
        )
        self._reader = ChatReader(data.prompt_column, data.completion_column)
        self.model_settings = (*vars(settings.model), *vars(settings.lora))
        self.has_chosen_weights = "hf_model" in actions.given
        self.uses_best = bool(settings.validation.eval_steps and actions.do_eval)
        self._is_synthetic = data.dataset == "synthetic" and not data.train_file

        self.source = source = open_language_model(self._base_files())
        if settings.model.dropout_prob is not None:
            source.set_dropout(settings.model.dropout_prob)
        self._lora = None
        if settings.lora.lora_rank:
            self._lora = Lora.of(settings.lora, source.without_weights(), source.files.name)
        adapt = self._lora.add_to if self._lora else None
        self._model = LanguageModel(source, settings.model.sequence_length, adapt)
        self.graph = self._model.graph

    @cached_property
    def encoder(self) -> ChatEncoder:
        tokenizer = tokenizer_for(self.source, self._settings.model.tokenizer)
        return ChatEncoder(tokenizer, self.source.files.name, self._model.has_encoder)

    def check_on(self, target: Target) -> None:
        self._model.check(target.backend)
        self._generation  # noqa: B018 - so that a damaged file stops the run before it trains
        if not (self._model.packing or self._model.has_encoder):
            logger.info(f"{self.source.files.name} can't keep examples apart, so a row holds one")

    def feed(self) -> PackedFeed:
        training, chats = self._settings.training, self._split[0]
        examples = self._examples(chats, "Training")
        logger.info(
            "The first example, with its trained tokens inside [[ and ]]:\n"
            + marked(examples[0], self.encoder.tokenizer)
        )
        return PackedFeed(
            np.array([len(each) for each in examples]),
            lambda rows: token_loss.step_streams(self.graph, token_loss.select(examples, rows)),
            self._fingerprint(chats),
            *token_loss.row_shape(self.graph),
            training.global_batch_size,
            training.seed,
        )

    def describe_update(self, update: StepResult) -> dict[str, float]:
        return token_loss.describe_update(update)

    def evaluation(self) -> TokenLoss:
        return self._evaluation

    def monitor(self, feed: Any) -> Monitor | None:
        interval = self.uses_best and self._settings.validation.eval_steps
        return Monitor(self._evaluation, interval, "loss", False) if interval else None

    def initial_weights(self, source: str | None) -> Mapping[str, Tensor]:
        if not self._lora:
            other = self.source.with_files(ModelFiles(source)) if source else self.source
            return other.weights_for(self.graph)
        adapter = self._lora.starting_weights(self.graph, self._settings.training.seed)
        if source:
            folder = (
                Path(source).with_name("adapter") if Path(source).name == "model" else Path(source)
            )
            if not (folder / ADAPTER_CONFIG).is_file():
                raise UserError(
                    f"--load {source}: with LoRA it takes an adapter, a run or a checkpoint. To "
                    "train a new adapter for a model, give that as --hf_model"
                )
            adapter = self._lora.read(folder, self.graph)
            config, files = read_json(folder / ADAPTER_CONFIG), self.source.files
            name, revision = config.get("base_model_name_or_path"), config.get("revision")
            is_moved = files.commit and revision not in (None, "main", files.commit)
            if name and (name not in (files.name, files.location) or is_moved):
                self._warn_of_other_base(folder, name, revision)
        return self.source.weights_for(self.graph, adapter, base_name)

    def loaded_weights(self, checkpoint: Checkpoint) -> Mapping[str, Tensor]:
        """Return a checkpoint's weights. With LoRA, only its adapter is taken, not its base."""
        weights = super().loaded_weights(checkpoint)
        if not self._lora:
            return weights
        theirs = checkpoint.metadata.get("architecture", {}).get("lora_alpha")
        if theirs != self._lora.alpha:
            raise UserError(f"--load {checkpoint.path} was trained with --lora_alpha {theirs}")
        names = (name for name, each in self.graph.named_parameters() if each.requires_grad)
        ours = self.source.weights_for(
            self.graph, LazyTensors(names, weights.__getitem__), base_name
        )
        base = Weights.of(weights).base
        if base and ours.base and base.digests() != ours.base.digests():
            self._warn_of_other_base(checkpoint.path, base.name, base.commit)
        return ours

    def stored_architecture(self) -> Mapping[str, Any]:
        return {"lora_alpha": self._lora.alpha} if self._lora else {}

    def export(self, folder: Path, weights: Mapping[str, Tensor], write: bool) -> None:
        files, tokenizer = self.source.files, self.encoder.tokenizer
        if self._lora:
            adapter, has_own = folder.with_name("adapter"), self._settings.model.tokenizer
            self._lora.write(adapter, weights, files, tokenizer if has_own else None)
            logger.info(f"Adapter saved in {adapter}")
        widens = not self._lora or self._size <= _LARGEST_IN_FLOAT32
        plain = self._lora.merged(weights, keeps_type=not widens) if self._lora else weights
        if widens:
            self.source.save(folder, _in_float32(plain), tokenizer, "float32", self._generation)
        else:
            self.source.save(folder, plain, tokenizer, generation=self._generation)

    def show_results(self, weights: Mapping[str, Tensor]) -> None:
        """Print the model's replies to the first validation prompts, computed by the host."""
        chats = [chat for chat in self._scored if chat.layout != "text"] or self._scored
        if not (chats := chats[: self._settings.validation.sample_replies]):
            return
        is_large = 4 * self._size > psutil.virtual_memory().available / 2
        if is_large or self._settings.execution.offload == "disk":
            logger.info("No sample replies, since they need the whole model in memory")
            return
        replier = Replier(self.plain_model(weights), self.encoder, self.source.files)
        for chat in map(_awaiting_reply, chats):
            prompt = self.encoder.prompt(chat) if chat.messages else []
            if 0 < len(prompt) < self._model.length:
                reply = replier.reply(prompt, min(_SAMPLE_TOKENS, self._model.length - len(prompt)))
                asked = chat.messages[-1]["content"]
                logger.info(f"Sample reply\n> {shortened(asked)}\n{shortened(reply)}")

    def plain_model(self, weights: Mapping[str, Tensor], dtype: torch.dtype = torch.float32) -> Any:
        """The model with these weights of the graph's, and with any adapter merged into it."""
        return with_weights(
            self.source, self._lora.merged(weights) if self._lora else weights, dtype
        )

    @property
    def _size(self) -> int:
        return sum(parameter.numel() for parameter in self.graph.parameters())

    @cached_property
    def _generation(self) -> Mapping[str, Any]:
        return generation_settings(self._model.model, self.encoder, self.source.files)

    def _warn_of_other_base(self, adapter: Path, name: str, revision: str | None) -> None:
        """An adapter fits any model of the same shape, such as a base and its Instruct version."""
        theirs = f"--hf_model {name}" + (f" --hf_revision {revision}" if revision else "")
        logger.warning(
            f"--load {adapter} was trained on another base than {self.source.files.name}. "
            f"For its own, give {theirs}"
        )

    def _base_files(self) -> ModelFiles:
        model = self._settings.model
        found = find_model(model.hf_model) if model.hf_model else demo.model_folder()
        if not isinstance(found, (str, Path)) or Path(found, ADAPTER_CONFIG).is_file():
            raise UserError(
                f"--hf_model {model.hf_model} is an adapter or a checkpoint. To go on training "
                "it, give it as --load, and its base as --hf_model"
            )
        return ModelFiles(found, model.hf_revision)

    @cached_property
    def _evaluation(self) -> TokenLoss:
        closing_words = (
            demo.CLOSING_WORDS if self._is_synthetic and not self._validation_file else ""
        )
        return TokenLoss(self.graph, self._examples(self._scored, "Validation"), closing_words)

    @cached_property
    def _scored(self) -> list[Chat]:
        if self._validation_file:
            return self._reader.read_file(self._validation_file)
        if not self._split[1]:
            raise UserError("Nothing to score: give --validation_file, or --do_eval False")
        return self._split[1]

    @cached_property
    def _split(self) -> tuple[list[Chat], list[Chat]]:
        """The chats to train on, and those to score if there is no --validation_file."""
        data = self._settings.data
        if self._is_synthetic:
            return demo.generate_chats("train"), demo.generate_chats("validation")
        chats, scored = (
            (self._reader.read_file(data.train_file), []) if data.train_file else self._dataset()
        )
        count = min(math.ceil(data.held_out * len(chats)), _MOST_HELD_OUT, len(chats) - 1)
        if scored or self._validation_file or not count:
            return chats, scored
        logger.info(f"Held out of training, to be scored: {count} of {len(chats)} examples")
        held = {*np.random.RandomState(0).permutation(len(chats))[:count].tolist()}
        return [c for n, c in enumerate(chats) if n not in held], [chats[n] for n in sorted(held)]

    def _dataset(self) -> tuple[list[Chat], list[Chat]]:
        """A data set's training split, and its validation or else its test split, if it has one."""
        name, config = self._settings.data.dataset, self._settings.data.dataset_config
        if not name:
            raise UserError("There is no data; give --train_file or --dataset")
        splits = load_split(name, None, remedy="Give your own data as --train_file", config=config)

        def read(*kinds: str) -> list[Chat]:
            found = [each for kind in kinds for each in sorted(splits) if each.startswith(kind)]
            # A set for several methods names the splits for this one "train_sft" and "test_sft".
            for split in [each for each in found if each.endswith("sft")] or found:
                place = f"{name} ({split})"
                logger.info(f"Reading {place}")
                return self._reader.read(dataset_records(splits[split], place), place)
            return []

        if not (chats := read("train")):
            raise UserError(f"The data set {name} has no train split, only {', '.join(splits)}")
        return chats, [] if self._validation_file else read("val", "test")

    def _examples(self, chats: Sequence[Chat], kind: str) -> list[Example]:
        model = self._model.model
        tables = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
        size = max(len(table.weight) for table in tables)
        return make_examples(chats, self.encoder, model, self._model.length, kind, size)

    def _fingerprint(self, chats: Sequence[Chat]) -> str:
        """Hash the tokenizer and the chats, not their tokens: some templates write the date."""
        tokenizer = self.encoder.tokenizer
        definition = [sorted(tokenizer.get_vocab().items()), tokenizer.chat_template]
        digest = hashlib.sha256(json.dumps(definition).encode())
        for chat in chats:
            digest.update(json.dumps([chat.layout, chat.messages]).encode())
        return digest.hexdigest()


def _in_float32(weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    return LazyTensors(weights, lambda name: weights[name].float())


def _awaiting_reply(chat: Chat) -> Chat:
    """A chat up to its first trained turn, or the first words of a text."""
    if chat.layout == "text":
        start = " ".join(chat.messages[0]["content"].split()[:8])[:80]
        return Chat([{"role": "user", "content": start}], chat.place, "text")
    first = next(turn for turn, message in enumerate(chat.messages) if is_trained(message))
    return Chat(chat.messages[:first], chat.place, chat.layout)
