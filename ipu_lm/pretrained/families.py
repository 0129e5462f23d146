"""How Transformers spells each family's settings and tensors. Import and export share it."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass
from typing import Any, Mapping

from graphs.encoder import EncoderConfig
from ipu_lm.errors import UserError

# The first name of each activation is the one exported.
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu": "relu",
}
# Settings that change what a model computes, with the only value that the encoder has.
_REQUIRED = {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
    "quantization_config": None,
}
_HEAD_MODULES = {"head.span": "qa_outputs"}
_LAYER = re.compile(r"layer([0-9]+)\.(.+)")


@dataclass(frozen=True)
class Family:
    """One `model_type` of Transformers."""

    name: str
    architecture: str
    defaults: EncoderConfig  # what Transformers assumes where config.json is silent
    settings: Mapping[str, str]  # EncoderConfig's field -> config.json's key
    embedding_modules: Mapping[str, str]
    layers: str
    layer_modules: Mapping[str, tuple[str, ...]]

    def tensor_names(self, parameter: str) -> tuple[str, ...]:
        """The tensors that, joined along their first dimension, make a graph's parameter."""
        module, _, leaf = parameter.rpartition(".")
        if module in _HEAD_MODULES:
            return (f"{_HEAD_MODULES[module]}.{leaf}",)
        layer = _LAYER.fullmatch(module)
        if layer is None:
            return (f"{self.name}.{self.embedding_modules[module]}.{leaf}",)
        prefix = f"{self.name}.{self.layers}.{layer[1]}"
        return tuple(f"{prefix}.{part}.{leaf}" for part in self.layer_modules[layer[2]])

    def read_config(self, config: Mapping[str, Any], source: str) -> EncoderConfig:
        for key, supported in _REQUIRED.items():
            if config.get(key) not in (supported, None):
                raise UserError(f"{source}: {key} {config[key]!r} is not supported")
        values = {}
        for field, key in self.settings.items():
            default = getattr(self.defaults, field)
            values[field] = _checked(config.get(key, default), type(default), f"{source}: {key}")
        encoder = dataclasses.replace(self.defaults, **values)
        if encoder.hidden_size % encoder.heads:
            raise UserError(
                f"{source}: {self.settings['hidden_size']} {encoder.hidden_size} is not a "
                f"multiple of {self.settings['heads']} {encoder.heads}"
            )
        return encoder

    def write_config(self, encoder: EncoderConfig) -> dict[str, Any]:
        values = dataclasses.asdict(encoder)
        for field, value in values.items():
            if field not in self.settings and value != getattr(self.defaults, field):
                raise ValueError(f"a {self.name} model cannot have {field} = {value}")
        values["activation"] = next(
            theirs for theirs, ours in _ACTIVATIONS.items() if ours == encoder.activation
        )
        return {
            "model_type": self.name,
            "architectures": [self.architecture],
            **{key: values[field] for field, key in self.settings.items()},
        }


def _checked(value: Any, kind: type, setting: str) -> Any:
    """Among the settings, the string is the activation, ints are sizes and floats are fractions."""
    if kind is str:
        if isinstance(value, str) and value in _ACTIVATIONS:
            return _ACTIVATIONS[value]
        expected = f"one of {', '.join(_ACTIVATIONS)}"
    elif kind is int:
        if type(value) is int and value > 0:
            return value
        expected = "a positive whole number"
    else:
        if type(value) in (int, float) and 0 <= value < 1:
            return float(value)
        expected = "a number from 0 to below 1"
    raise UserError(f"{setting} must be {expected}, not {value!r}")


_EMBEDDING_MODULES = {
    "embeddings.word": "embeddings.word_embeddings",
    "embeddings.position": "embeddings.position_embeddings",
    "embeddings.token_type": "embeddings.token_type_embeddings",
    "embeddings.norm": "embeddings.LayerNorm",
}

_BERT = Family(
    name="bert",
    architecture="BertForQuestionAnswering",
    defaults=EncoderConfig(30522, 768, layers=12, heads=12, feed_forward_size=3072),
    settings={
        "vocab_size": "vocab_size",
        "hidden_size": "hidden_size",
        "layers": "num_hidden_layers",
        "heads": "num_attention_heads",
        "feed_forward_size": "intermediate_size",
        "positions": "max_position_embeddings",
        "token_types": "type_vocab_size",
        "activation": "hidden_act",
        "norm_epsilon": "layer_norm_eps",
        "dropout": "hidden_dropout_prob",
        "attention_dropout": "attention_probs_dropout_prob",
    },
    embedding_modules=_EMBEDDING_MODULES,
    layers="encoder.layer",
    layer_modules={
        "qkv": ("attention.self.query", "attention.self.key", "attention.self.value"),
        "attention_output": ("attention.output.dense",),
        "attention_norm": ("attention.output.LayerNorm",),
        "intermediate": ("intermediate.dense",),
        "output": ("output.dense",),
        "output_norm": ("output.LayerNorm",),
    },
)

_DISTILBERT = Family(
    name="distilbert",
    architecture="DistilBertForQuestionAnswering",
    defaults=dataclasses.replace(_BERT.defaults, layers=6, token_types=0),
    settings={
        "vocab_size": "vocab_size",
        "hidden_size": "dim",
        "layers": "n_layers",
        "heads": "n_heads",
        "feed_forward_size": "hidden_dim",
        "positions": "max_position_embeddings",
        "activation": "activation",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
    },
    embedding_modules=_EMBEDDING_MODULES,
    layers="transformer.layer",
    layer_modules={
        "qkv": ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        "attention_output": ("attention.out_lin",),
        "attention_norm": ("sa_layer_norm",),
        "intermediate": ("ffn.lin1",),
        "output": ("ffn.lin2",),
        "output_norm": ("output_layer_norm",),
    },
)

FAMILIES = {family.name: family for family in (_BERT, _DISTILBERT)}
