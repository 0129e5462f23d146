"""The demo's chats and its small model of random weights, which need no network."""

from __future__ import annotations

import json
import re
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import safetensors.numpy
from filelock import FileLock

from ipu_lm.core import storage
from ipu_lm.core.caches import cache_folder
from ipu_lm.core.meta_init import meta_parameters
from ipu_lm.tasks.finetune.records import Chat

CLOSING_WORDS = """
The model and the chats are synthetic, so the loss says nothing about real ones. To use your own:

  python run_finetune.py --train_file chats.jsonl    (or: ipu-lm finetune ...)"""

_COLOURS = {"sky": "blue", "grass": "green", "snow": "white", "coal": "black", "rose": "red"}
_GREETINGS = ("", "Hi. ", "Hello! ", "Tell me. ", "One more. ", "Quick! ")
_QUESTIONS = ("What colour is the {}?", "Which colour is the {}?", "Describe the {}.")
_END = "<|end|>"
_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_CHATS = {"train": 480, "validation": 32}


def generate_chats(split: str) -> list[Chat]:
    """Questions on the colours of things, one or two in a chat."""
    random, chats = Random(split), []
    for number in range(1, _CHATS[split] + 1):
        messages = []
        for thing in random.sample(list(_COLOURS), random.choice((1, 1, 1, 2))):
            question = random.choice(_GREETINGS) + random.choice(_QUESTIONS).format(thing)
            messages.append({"role": "user", "content": question})
            messages.append({"role": "assistant", "content": f"The {thing} is {_COLOURS[thing]}."})
        chats.append(Chat(messages, f"synthetic chat {number}"))
    return chats


def model_folder() -> Path:
    """The model, which is saved on first use, since an adapter must name a base that PEFT opens."""
    folder = cache_folder("demo-chat-model")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / "config.json").is_file():
            storage.write_folder(folder, _model_files())
    return folder


def _model_files() -> dict[str, bytes]:
    """Make the demo model's files, which are the same under every release of Transformers."""
    from transformers import LlamaConfig, LlamaForCausalLM

    tokenizer = _tokenizer()
    config: dict[str, Any] = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": tokenizer.get_vocab_size(),
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "bos_token_id": None,
        "eos_token_id": tokenizer.token_to_id(_END),
    }
    with meta_parameters():
        parameters = dict(LlamaForCausalLM(LlamaConfig(**config)).named_parameters())
    random, weights = np.random.RandomState(0), {}
    for name, parameter in sorted(parameters.items()):
        # The head stays frozen, so its weights must be large enough for a sure guess.
        drawn = random.normal(0, 0.05 if ".layers." in name else 0.3, parameter.shape)
        weights[name] = (drawn if drawn.ndim == 2 else np.ones_like(drawn)).astype(np.float32)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": _END,
        "chat_template": _TEMPLATE,
    }
    return {
        "config.json": json.dumps(config).encode(),
        "model.safetensors": safetensors.numpy.save(weights, {"format": "pt"}),
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps(settings).encode(),
    }


def _tokenizer() -> Any:
    """Make a tokenizer with a token for each of the chats' words, and bytes for any other."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    text = " ".join([*_GREETINGS, *_QUESTIONS, "The is", *_COLOURS, *_COLOURS.values()])
    words = [blank + word for word in re.findall("[A-Za-z]+", text) for blank in ("", "Ġ")]
    tokens = dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), *words])
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END, "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"])
    return tokenizer
