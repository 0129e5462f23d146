"""SQuAD graphs of well-known sizes, for measurements that need no trained weights."""

from __future__ import annotations

import torch

from graphs import Graph
from graphs.encoder import EncoderConfig
from graphs.span import span_graph

LENGTH, VOCABULARY = 384, 30522
MODELS = {
    "BERT-tiny": EncoderConfig(VOCABULARY, 128, 2, 2, 512),
    "MiniLM-L6": EncoderConfig(VOCABULARY, 384, 6, 12, 1536),
    "DistilBERT": EncoderConfig(VOCABULARY, 768, 6, 12, 3072, token_types=0),
    "BERT-base": EncoderConfig(VOCABULARY, 768, 12, 12, 3072),
    "BERT-large": EncoderConfig(VOCABULARY, 1024, 24, 16, 4096),
}


def weightless_graph(model: str, slots: int) -> Graph:
    with torch.device("meta"):
        return span_graph(MODELS[model], LENGTH, slots)
