"""A model's reply to a prompt, by Transformers' own `generate`, on the host or on IPUs."""

from __future__ import annotations

import copy
from typing import Any, Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from graphs.copying import copy_module
from graphs.language_model import next_token_graph
from ipu_lm.data.packing import select_streams, token_streams
from ipu_lm.interop.hub import ModelFiles, read_json
from ipu_lm.interop.transformers_model import TransformersModel, transformers_call
from ipu_lm.tasks.finetune.templates import ChatEncoder
from ipu_lm.tasks.language_model import refusing
from ipu_lm.training.predictor import Predictor

# The caller alone decides these, whatever the model's generation_config.json says.
_OWN_SETTINGS = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "max_length", "max_new_tokens"),
    *("num_beams", "num_return_sequences", "early_stopping", "length_penalty", "use_cache"),
    *("cache_implementation", "_from_model_config"),
)


def with_weights(
    source: TransformersModel, weights: Mapping[str, Tensor], dtype: torch.dtype
) -> Any:
    """A model for inference, filled one tensor at a time. What overflows float16 stays float32."""
    model = source.without_weights(stored_buffers=True)
    wide = (
        {*(getattr(model, "_keep_in_fp32_modules", None) or ())} if dtype == torch.float16 else ()
    )

    def fill(name: str, own: Tensor) -> Tensor:
        if not own.is_meta:
            return own
        tensor = weights[name] if name in weights else torch.zeros(own.shape)  # It is never used.
        return tensor.to(torch.float32 if any(p in wide for p in name.split(".")) else dtype)

    return copy_module(model, fill).requires_grad_(False).eval()


def generation_settings(model: Any, encoder: ChatEncoder, files: ModelFiles) -> dict[str, Any]:
    """A model's generation_config.json, with any end token that it lacks and training uses."""
    path = files.find("generation_config.json")
    settings = read_json(path) if path else model.generation_config.to_diff_dict()
    ends = _end_tokens(settings)
    if {*encoder.stop_ids} <= {*ends}:
        return settings
    settings.pop("_from_model_config", None)  # which lets config.json overrule it
    return {**settings, "eos_token_id": list(dict.fromkeys([*ends, *encoder.stop_ids]))}


def _end_tokens(settings: Mapping[str, Any]) -> list[int]:
    ends = settings.get("eos_token_id")
    return [] if ends is None else np.ravel(ends).tolist()


class Replier:
    """Writes replies with a model on the CPU or a GPU."""

    def __init__(self, model: Any, encoder: ChatEncoder, files: ModelFiles) -> None:
        from transformers import GenerationConfig

        self._model, self._tokenizer = model, encoder.tokenizer
        stored = generation_settings(model, encoder, files)
        settings = {key: value for key, value in stored.items() if key not in _OWN_SETTINGS}
        self._stop_ids = _end_tokens(settings)
        with transformers_call(f"generation_config.json of {files.name}"):
            model.generation_config = GenerationConfig(**settings)

    def reply(
        self,
        prompt: Sequence[int],
        max_new_tokens: int,
        sampling: Mapping[str, Any] | None = None,
        on_text: Callable[[str], object] | None = None,
    ) -> str:
        """Generate a reply to a tokenised prompt.

        `sampling` has a `temperature`, a `top_p` and a `seed`. Without it, decoding is greedy.
        """
        options = {"do_sample": True, "top_k": 0, **sampling} if sampling else {"do_sample": False}
        seed, text = options.pop("seed", 0), _Text(self._decode, on_text)
        ids = torch.tensor([prompt], device=self._model.device)
        gpus = [ids.device] if ids.is_cuda else []
        with transformers_call("Cannot generate a reply", seed), torch.random.fork_rng(gpus):
            if gpus:
                torch.cuda.manual_seed(seed)
            self._generate(
                ids, max_new_tokens=max_new_tokens, streamer=text, num_beams=1, **options
            )
        return self._decode(text.ids)

    def _generate(self, ids: Tensor, **options: Any) -> None:
        self._model.generate(ids, attention_mask=torch.ones_like(ids), use_cache=True, **options)

    def _decode(self, ids: Sequence[int]) -> str:
        kept = ids[:-1] if ids and ids[-1] in self._stop_ids else ids
        return self._tokenizer.decode(
            kept, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )


class CompiledReplier(Replier):
    """Writes replies with one program, which computes a whole row of `length` for each token."""

    def __init__(
        self,
        model: Any,
        encoder: ChatEncoder,
        source: TransformersModel,
        length: int,
        execution: Mapping[str, Any],
    ) -> None:
        super().__init__(model, encoder, source.files)
        with refusing(source):
            self._graph = next_token_graph(model, length)
        self._weights = {name: tensor.detach() for name, tensor in self._graph.named_parameters()}
        one_row = {"micro_batch_size": 1, "rows_per_step": 1, "data_parallel": 1}
        self._predictor = Predictor.of(self._graph, ["logits"], {**one_row, **execution})
        self._length = length

    def _generate(self, ids: Tensor, **options: Any) -> None:
        """Run Transformers' `generate` on a copy of the model whose forward pass is the program."""
        from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput

        def forward(
            input_ids: Any = None,
            attention_mask: Any = None,
            decoder_input_ids: Any = None,
            encoder_outputs: Any = None,
            **unused: Any,
        ) -> Any:
            written = input_ids if decoder_input_ids is None else decoder_input_ids
            return Seq2SeqLMOutput(logits=self._logits(ids[0], written[0]))

        stand_in = copy.copy(self._model)
        stand_in.forward = forward
        if stand_in.config.is_encoder_decoder:  # The program runs the encoder too.
            options["encoder_outputs"] = BaseModelOutput(torch.zeros(*ids.shape, 1))
        with self._predictor.using(self._weights):
            stand_in.generate(ids, attention_mask=torch.ones_like(ids), use_cache=False, **options)

    def _logits(self, prompt: Tensor, written: Tensor) -> Tensor:
        streams = token_streams([[(written.numpy(), 0)]], self._length)
        if "decoder_input_ids" in self._graph.inputs:
            source = token_streams([[(prompt.numpy(), 0)]], self._length)
            streams = {**source, "decoder_input_ids": streams["input_ids"]}
        streams["position"] = np.array([len(written) - 1], np.int32)
        outputs = self._predictor.run_step(select_streams(streams, self._graph.inputs))
        return torch.tensor(outputs["logits"])[:, None]


class _Text:
    """A streamer for `generate`, which collects the reply and hands on each piece of its text."""

    def __init__(
        self, decode: Callable[[Sequence[int]], str], on_text: Callable[[str], object] | None
    ) -> None:
        self._decode, self._on_text = decode, on_text
        self.ids: list[int] = []
        self._has_prompt, self._shown = False, 0

    def put(self, tokens: Tensor) -> None:
        if self._has_prompt:
            self.ids += tokens.flatten().tolist()
            self._show(unfinished="\ufffd")  # A token may hold part of a character.
        self._has_prompt = True

    def end(self) -> None:
        self._show(unfinished="")

    def _show(self, unfinished: str) -> None:
        if self._on_text and (piece := self._decode(self.ids).rstrip(unfinished)[self._shown :]):
            self._on_text(piece)
            self._shown += len(piece)
