"""How Transformers spells each family's settings and tensors. Import and export share it."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any, Mapping

from graphs.encoder import EncoderConfig

_LAYER = re.compile(r"layer([0-9]+)\.(?:inner\.([0-9]+)\.)?(.+)")
OUTPUT_BIAS = "head.masked_lm.decoder.bias"


@dataclass(frozen=True)
class Family:
    """One `model_type` of Transformers."""

    name: str
    class_prefix: str
    defaults: EncoderConfig  # what Transformers assumes where config.json is silent
    base: EncoderConfig  # what a new model starts from
    tokenizer: str  # of the published base model
    settings: Mapping[str, str]  # EncoderConfig's field -> config.json's key
    modules: Mapping[str, str]  # outside the layers
    layers: str
    layer_modules: Mapping[str, tuple[str, ...]]
    output_bias: str  # where a tied masked-LM head keeps its bias
    head_activation: str | None = None  # of the masked-LM head, if not the encoder's

    def tensor_names(self, parameter: str, encoder: EncoderConfig) -> tuple[str, ...]:
        """The tensors that, joined along their first dimension, make a graph's parameter."""
        if parameter == OUTPUT_BIAS and encoder.tied_output:
            return (self.output_bias,)
        module, _, leaf = parameter.rpartition(".")
        if module in self.modules:
            return (f"{self.modules[module]}.{leaf}",)
        layer = _LAYER.fullmatch(module)
        if layer is None:  # a head that Transformers doesn't have
            return (f"ipu_lm.{parameter}",)
        prefix = self.layers.format(group=encoder.group_of(int(layer[1])), inner=layer[2] or 0)
        return tuple(f"{prefix}.{part}.{leaf}" for part in self.layer_modules[layer[3]])

    def output_bias_names(self) -> tuple[str, str]:
        """Return both names of the masked-LM bias. Transformers' releases save one or the other."""
        return self.output_bias, f"{self.modules['head.masked_lm.decoder']}.bias"

    def architecture(self, parameters: Mapping[str, Any]) -> str:
        """The Transformers class for a graph with these parameters."""
        if "head.span.weight" in parameters:
            return f"{self.class_prefix}ForQuestionAnswering"
        if "head.classifier.weight" in parameters:
            return f"{self.class_prefix}ForSequenceClassification"
        if "head.sentence.weight" in parameters and "head.sentence" in self.modules:
            return f"{self.class_prefix}ForPreTraining"
        return f"{self.class_prefix}ForMaskedLM"


def _modules(
    family: str,
    *,
    transform: str,
    norm: str,
    decoder: str,
    summary: str = "",
    classifier: str = "classifier",
) -> dict[str, str]:
    return {
        "embeddings.word": f"{family}.embeddings.word_embeddings",
        "embeddings.position": f"{family}.embeddings.position_embeddings",
        "embeddings.token_type": f"{family}.embeddings.token_type_embeddings",
        "embeddings.task": f"{family}.embeddings.task_type_embeddings",
        "embeddings.norm": f"{family}.embeddings.LayerNorm",
        "embeddings.projection": f"{family}.encoder.embedding_hidden_mapping_in",
        "head.span": "qa_outputs",
        "head.summary": summary or f"{family}.pooler.dense",
        "head.classifier": classifier,
        "head.pooler": f"{family}.pooler.dense",
        "head.masked_lm.transform": transform,
        "head.masked_lm.norm": norm,
        "head.masked_lm.decoder": decoder,
    }


_BASE = EncoderConfig(30522, 768, layers=12, heads=12, feed_forward_size=3072)
_BERT_HEAD = {
    "transform": "cls.predictions.transform.dense",
    "norm": "cls.predictions.transform.LayerNorm",
    "decoder": "cls.predictions.decoder",
}
_COMMON_SETTINGS = {
    "vocab_size": "vocab_size",
    "positions": "max_position_embeddings",
    "tied_output": "tie_word_embeddings",
    "initializer_range": "initializer_range",
}

_BERT = Family(
    name="bert",
    class_prefix="Bert",
    defaults=_BASE,
    base=_BASE,
    tokenizer="google-bert/bert-base-uncased",
    settings={
        **_COMMON_SETTINGS,
        "hidden_size": "hidden_size",
        "layers": "num_hidden_layers",
        "heads": "num_attention_heads",
        "feed_forward_size": "intermediate_size",
        "token_types": "type_vocab_size",
        "activation": "hidden_act",
        "norm_epsilon": "layer_norm_eps",
        "dropout": "hidden_dropout_prob",
        "attention_dropout": "attention_probs_dropout_prob",
    },
    modules={**_modules("bert", **_BERT_HEAD), "head.sentence": "cls.seq_relationship"},
    layers="bert.encoder.layer.{group}",
    layer_modules={
        "qkv": ("attention.self.query", "attention.self.key", "attention.self.value"),
        "attention_output": ("attention.output.dense",),
        "attention_norm": ("attention.output.LayerNorm",),
        "intermediate": ("intermediate.dense",),
        "output": ("output.dense",),
        "output_norm": ("output.LayerNorm",),
    },
    output_bias="cls.predictions.bias",
)

_DISTILBERT = replace(
    _BERT,
    name="distilbert",
    class_prefix="DistilBert",
    defaults=replace(_BASE, layers=6, token_types=0),
    base=replace(_BASE, layers=6, token_types=0),
    settings={
        **_COMMON_SETTINGS,
        "hidden_size": "dim",
        "layers": "n_layers",
        "heads": "n_heads",
        "feed_forward_size": "hidden_dim",
        "activation": "activation",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
    },
    modules=_modules(
        "distilbert",
        transform="vocab_transform",
        norm="vocab_layer_norm",
        decoder="vocab_projector",
        summary="pre_classifier",
    ),
    layers="distilbert.transformer.layer.{group}",
    layer_modules={
        "qkv": ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        "attention_output": ("attention.out_lin",),
        "attention_norm": ("sa_layer_norm",),
        "intermediate": ("ffn.lin1",),
        "output": ("ffn.lin2",),
        "output_norm": ("output_layer_norm",),
    },
    output_bias="vocab_projector.bias",
)

_ALBERT_BASE = replace(
    _BASE,
    vocab_size=30000,
    embedding_size=128,
    layer_groups=1,
    activation="gelu_tanh",
    dropout=0.0,
    attention_dropout=0.0,
)
_ALBERT = Family(
    name="albert",
    class_prefix="Albert",
    defaults=replace(_ALBERT_BASE, hidden_size=4096, heads=64, feed_forward_size=16384),
    base=_ALBERT_BASE,
    tokenizer="albert/albert-base-v2",
    settings={
        **_BERT.settings,
        "embedding_size": "embedding_size",
        "layer_groups": "num_hidden_groups",
        "inner_layers": "inner_group_num",
    },
    modules={
        **_modules(
            "albert",
            transform="predictions.dense",
            norm="predictions.LayerNorm",
            decoder="predictions.decoder",
            summary="albert.pooler",
        ),
        "head.pooler": "albert.pooler",
        "head.sentence": "sop_classifier.classifier",
    },
    layers="albert.encoder.albert_layer_groups.{group}.albert_layers.{inner}",
    layer_modules={
        "qkv": ("attention.query", "attention.key", "attention.value"),
        "attention_output": ("attention.dense",),
        "attention_norm": ("attention.LayerNorm",),
        "intermediate": ("ffn",),
        "output": ("ffn_output",),
        "output_norm": ("full_layer_layer_norm",),
    },
    output_bias="predictions.bias",
)

_ROBERTA = replace(
    _BERT,
    name="roberta",
    class_prefix="Roberta",
    defaults=replace(_BASE, vocab_size=50265, position_offset=2),
    base=replace(
        _BASE, vocab_size=50265, positions=514, position_offset=2, token_types=1, norm_epsilon=1e-5
    ),
    tokenizer="FacebookAI/roberta-base",
    settings={**_BERT.settings, "position_offset": "pad_token_id"},
    modules=_modules(
        "roberta",
        transform="lm_head.dense",
        norm="lm_head.layer_norm",
        decoder="lm_head.decoder",
        summary="classifier.dense",
        classifier="classifier.out_proj",
    ),
    layers="roberta.encoder.layer.{group}",
    output_bias="lm_head.bias",
    head_activation="gelu",
)

_ERNIE = replace(
    _BERT,
    name="ernie",
    class_prefix="Ernie",
    base=replace(_BASE, token_types=4, task_types=16, norm_epsilon=1e-5),
    settings={**_BERT.settings, "task_types": "task_type_vocab_size"},
    modules={**_modules("ernie", **_BERT_HEAD), "head.sentence": "cls.seq_relationship"},
    layers="ernie.encoder.layer.{group}",
)

FAMILIES = {family.name: family for family in (_BERT, _DISTILBERT, _ALBERT, _ROBERTA, _ERNIE)}
