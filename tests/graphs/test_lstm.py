"""The LSTM against nn.LSTM on packed sequences, unsplit and on each back end."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from graphs.classifier import lstm_classifier
from graphs.lstm import LstmConfig
from ipu_lm.backends.torch.kernels import PORTABLE_KERNELS, Kernels
from ipu_lm.core.errors import UserError
from ipu_lm.program.target import Target
from tests.backends.poptorch.targets import FLOAT16, FLOAT32
from tests.backends.popxl.common import ipus
from tests.support import (
    CPU,
    assert_same_tensors,
    gradients,
    make_session,
    train,
    unsplit_gradients,
    unsplit_outputs,
)

CONFIG = LstmConfig(9, 4, embed_size=5, hidden_size=6, layers=2, sequence_length=20)
LENGTHS = (20, 3, 1, 9, 8, 17, 2)
CLASSES = 3


def make_graph(**changes):
    torch.manual_seed(0)
    return lstm_classifier(dataclasses.replace(CONFIG, **changes), CLASSES)


def make_rows(lengths=LENGTHS):
    """The padding holds words too, so reading it would show."""
    random, rows = np.random.default_rng(0), len(lengths)
    return {
        "word_ids": random.integers(0, 13, (rows, 20), np.int32),
        "lengths": np.array(lengths, np.int32),
        "labels": random.integers(0, CLASSES, (rows, 1), np.int32),
        "label_weights": np.full((rows, 1), 1 / rows, np.float32),
    }


def packed_reference(graph, rows, bidirectional, pooling):
    """Logits and gradients from one stacked nn.LSTM with the graph's weights."""
    lstm = nn.LSTM(5, 6, 2, batch_first=True, bidirectional=bidirectional)
    tensors = {n: t.detach().clone().requires_grad_() for n, t in graph.named_parameters()}
    for name, parameter in lstm.named_parameters():
        kind, _, rest = name.rpartition("_l")
        ours = f"layer{rest[0]}.{'reverse' if 'reverse' in rest else 'onward'}.{kind}_l0"
        parameter.data, tensors[ours] = tensors[ours].data, parameter
    table = torch.cat(
        [tensors.pop("embeddings.frozen.weight"), tensors["embeddings.learned.weight"]]
    )
    vectors = table[torch.tensor(rows["word_ids"]).long()]
    packed = pack_padded_sequence(vectors, LENGTHS, batch_first=True, enforce_sorted=False)
    outputs = pad_packed_sequence(lstm(packed)[0], batch_first=True)[0]
    texts = [row[:length] for row, length in zip(outputs, LENGTHS)]
    pooled = [t.max(0).values if pooling == "max" else torch.cat([t[0], t[-1]]) for t in texts]
    head = tensors["head.classifier.weight"], tensors["head.classifier.bias"]
    logits = nn.functional.linear(torch.stack(pooled), *head)
    nn.functional.cross_entropy(logits, torch.tensor(rows["labels"][:, 0]).long()).backward()
    return outputs, logits, {name: tensor.grad for name, tensor in tensors.items()}


@pytest.mark.parametrize("kernels", [Kernels({}), PORTABLE_KERNELS], ids=["definition", "kernels"])
@pytest.mark.parametrize("pooling", ["max", "ends"])
@pytest.mark.parametrize("bidirectional", [True, False])
def test_outputs_and_gradients_are_those_of_packed_sequences(bidirectional, pooling, kernels):
    graph, rows = make_graph(bidirectional=bidirectional, pooling=pooling), make_rows()
    outputs, logits, expected = packed_reference(graph, rows, bidirectional, pooling)
    kernels.substitute(graph)
    hidden, streams = None, {name: torch.tensor(array) for name, array in rows.items()}
    for stage in range(3):
        hidden = graph.run_stage(stage, hidden, streams)
    torch.testing.assert_close(hidden, outputs)
    torch.testing.assert_close(unsplit_outputs(graph, rows)["logits"][:, 0], logits)
    assert_same_tensors(unsplit_gradients(graph, rows), expected, atol=1e-6)


@pytest.mark.parametrize("pooling", ["max", "ends"])
@pytest.mark.parametrize(
    ("target", "execution"),
    [
        (CPU, {"micro_batch_size": 1}),
        (CPU, {"layers_per_phase": 1, "data_parallel": 2}),
        (CPU, {"layers_per_ipu": (1, 1), "recompute": True}),
        (FLOAT32, {"backend": "poptorch", "layers_per_ipu": (1, 1)}),
        pytest.param(Target("cuda"), {"layers_per_phase": 1}, marks=pytest.mark.cuda),
        pytest.param(Target("cuda"), {"layers_per_ipu": (1, 1)}, marks=pytest.mark.cuda),
    ],
)
def test_no_split_changes_the_gradients(target, execution, pooling, monkeypatch):
    if target.backend == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    graph, rows = make_graph(pooling=pooling), make_rows()
    assert_same_tensors(gradients(graph, rows, target, **execution), unsplit_gradients(graph, rows))


def test_float16_on_poptorch_trains_all_but_the_frozen_vectors():
    graph, rows = make_graph(), make_rows()
    step = {**rows, "learning_rate": 0.01}
    state, (outputs,) = train(graph, [step], FLOAT16, backend="poptorch")
    expected = unsplit_outputs(graph, rows)["loss"].detach()
    np.testing.assert_allclose(outputs["loss"], expected, atol=2e-3)
    same = [n for n, t in graph.named_parameters() if t.half().equal(state.weights[n].half())]
    assert same == ["embeddings.frozen.weight"]
    assert graph.embeddings.frozen.weight.equal(state.weights[same[0]])


def test_the_kernel_stops_at_the_longest_text():
    graph, read = make_graph(), []
    PORTABLE_KERNELS.substitute(graph)
    graph.layer1.reverse.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].shape))
    unsplit_outputs(graph, make_rows((7, 2)))
    assert read == [(2, 8, 12)]


@pytest.mark.parametrize("pooling", ["max", "ends"])
def test_filler_is_finite_and_has_no_loss(pooling):
    filler = {name: np.zeros_like(array) for name, array in make_rows().items()}
    outputs = unsplit_outputs(make_graph(pooling=pooling), filler)
    assert outputs["logits"].isfinite().all() and not outputs["loss"].any()


def test_popxl_refuses_it_and_names_poptorch():
    with pytest.raises(UserError, match=r"PopXL has no LSTM.*poptorch"):
        make_session(make_graph(), ipus(), backend="popxl")
