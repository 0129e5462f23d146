"""Models in float16 on both emulated IPU back ends, against plain torch in float32."""

import functools

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import ipu_lm
from graphs import Graph, Stream
from ipu_lm.api.adapter import for_training
from ipu_lm.program.target import Target
from tests import support

BACKENDS = ["popxl", "poptorch"]
TEXT = "translate English to German: The Eiffel Tower, finished in 1889, stands in Paris."
GERMAN = "Der Eiffelturm, 1889 fertiggestellt, steht in Paris."
HEADS = {
    "distilbert/distilgpt2": "CausalLM",
    "google-t5/t5-small": "Seq2SeqLM",
    "google/vit-base-patch16-224": "ImageClassification",
}


def in_float16(backend):
    return Target(backend, devices=4, precision="float16", emulated=True)


class Amplifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(3) * 1000)

    def forward(self, x):
        return x @ self.weight.T


class Normaliser(nn.Module):
    def forward(self, hidden):
        return {"y": hidden * hidden.square().mean(-1, keepdim=True).rsqrt()}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kept", [True, False])
def test_the_product_of_a_float32_parameter_crosses_a_boundary_without_overflow(kept, backend):
    stream, row = Stream((3,), torch.float32), {"x": np.float32([[100, 200, -200]])}
    graph = Graph({"up": Amplifier(), "down": Normaliser()}, {"x": stream}, {"y": stream})
    graph.float32_parameters = frozenset({"up.weight"} if kept else ())
    with support.make_session(graph, in_float16(backend), rows=1, optimizer=None) as session:
        assert np.allclose(session.run(row)["y"], np.array([1, 2, -2]) / 3**0.5) == kept


@functools.lru_cache(maxsize=1)
def pretrained(name):
    """The model's graph without dropout, one row of data, and the model's own gradients."""
    config = transformers.AutoConfig.from_pretrained(name)
    config.update({k: 0.0 for k, v in vars(config).items() if "drop" in k and isinstance(v, float)})
    model = getattr(transformers, f"AutoModelFor{HEADS[name]}").from_pretrained(name, config=config)
    if HEADS[name] == "ImageClassification":
        waves = torch.linspace(0, 900, 3 * 224 * 224).sin().reshape(1, 3, 224, 224)
        row = {"pixel_values": waves, "labels": torch.tensor([7])}
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        labels = tokenizer(GERMAN if config.is_encoder_decoder else TEXT, return_tensors="pt")
        row = {**tokenizer(TEXT, return_tensors="pt"), "labels": labels.input_ids}
    weights = dict(model.named_parameters())
    gradients = dict(zip(weights, torch.autograd.grad(model(**row).loss, [*weights.values()])))
    return for_training(ipu_lm.to_graph(model, row)), row, gradients


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, backend",
    [
        ("google-t5/t5-small", "poptorch"),
        pytest.param("google-t5/t5-small", "popxl", marks=pytest.mark.full_size),
        pytest.param("distilbert/distilgpt2", "popxl", marks=pytest.mark.full_size),
        pytest.param("google/vit-base-patch16-224", "poptorch", marks=pytest.mark.full_size),
        pytest.param("google/vit-base-patch16-224", "popxl", marks=pytest.mark.full_size),
    ],
)
def test_a_pretrained_model_has_nearly_its_float32_gradients(name, backend):
    graph, row, expected = pretrained(name)
    step = {key: tensor.numpy() for key, tensor in row.items()}
    weights = graph.weigh_labels(step)
    step["label_weights"] = weights / weights.sum()
    actual = support.gradients(graph, step, in_float16(backend), rows=1, micro_batch_size=1)
    error = sum((actual[key] - tensor).square().sum() for key, tensor in expected.items())
    assert error**0.5 < 0.1 * sum(tensor.square().sum() for tensor in expected.values()) ** 0.5
