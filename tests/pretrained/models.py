"""Transformers models to compare with."""

import torch

from graphs.span import span_graph
from ipu_lm.interop.tokenizer import tokenizer_from_vocabulary
from tests.support import LENGTH, SLOTS, VOCABULARY

TINY = "google/bert_uncased_L-2_H-128_A-2"
SMALL = {
    "bert": {
        "hidden_size": 12,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 20,
    },
    "distilbert": {"dim": 12, "n_layers": 2, "n_heads": 2, "hidden_dim": 20},
}


def small_tokenizer():
    return tokenizer_from_vocabulary(["who", "wrote", "it", "##s", "?"])


def save_small_model(folder, family="bert", **settings):
    """Every tensor is random, norms and biases too, so that no two can be swapped unnoticed."""
    from transformers import AutoConfig, AutoModelForQuestionAnswering

    config = AutoConfig.for_model(
        family, vocab_size=VOCABULARY, max_position_embeddings=LENGTH, **SMALL[family], **settings
    )
    torch.manual_seed(0)
    model = AutoModelForQuestionAnswering.from_config(config).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    model.save_pretrained(folder)
    return model


def meta_graph(encoder):
    with torch.device("meta"):
        return span_graph(encoder, LENGTH, SLOTS)


def read_weights(pretrained, seed=0):
    weights, new_names = pretrained.weights(meta_graph(pretrained.encoder), seed)
    return dict(weights), new_names
