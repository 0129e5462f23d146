"""Packed rows through our graph, against Transformers on each example alone."""

import pytest
import torch
from transformers import AutoModelForQuestionAnswering

from ipu_lm.interop.export import export_model
from ipu_lm.interop.pretrained import open_pretrained
from tests.pretrained.models import (
    TINY,
    meta_graph,
    read_weights,
    save_small_model,
    small_tokenizer,
)
from tests.support import assert_same_tensors, random_rows, unsplit_outputs


def assert_agreement(name, reference, scratch):
    pretrained = open_pretrained(name)
    weights, new_names = read_weights(pretrained)
    if new_names:
        head = {key: weights[f"head.span.{key}"] for key in ("weight", "bias")}
        reference.qa_outputs.load_state_dict(head)
    graph = meta_graph(pretrained.encoder).copy_with(weights.get).eval()
    rows = {key: torch.as_tensor(value) for key, value in random_rows(graph, 4).items()}
    outputs = unsplit_outputs(graph, rows)
    outputs["loss"].sum().backward()

    losses = []
    for row, slot in rows["label_weights"].nonzero().tolist():
        own = (rows["segment_ids"][row] == slot + 1).nonzero()[:, 0]
        tokens = ["input_ids", *(["token_type_ids"] if pretrained.family == "bert" else [])]
        expected = reference(
            **{key: rows[key][row, own].long()[None] for key in tokens},
            **{key: rows[key][row, slot] - own[:1] for key in ("start_positions", "end_positions")},
        )
        for key in ("start_logits", "end_logits"):
            torch.testing.assert_close(outputs[key][row, own], expected[key][0])
        losses.append(expected.loss)
    assert len(losses) > 4
    loss = torch.stack(losses).mean()
    torch.testing.assert_close(outputs["loss"].sum(), loss)
    loss.backward()

    # Saved as a model, Transformers' gradients come back under our names.
    for parameter in reference.parameters():
        parameter.data = parameter.grad
    reference.save_pretrained(scratch / "gradients")
    gradients, _ = read_weights(open_pretrained(scratch / "gradients"))
    assert sum(map(torch.numel, gradients.values())) == reference.num_parameters()
    assert_same_tensors({key: p.grad for key, p in graph.named_parameters()}, gradients)


def test_real_bert(tmp_path):
    assert_agreement(TINY, AutoModelForQuestionAnswering.from_pretrained(TINY).eval(), tmp_path)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("distilbert", {}),
        ("distilbert", {"activation": "relu"}),
        ("bert", {"hidden_act": "gelu_new", "layer_norm_eps": 0.01}),
        ("bert", {"hidden_act": "relu", "type_vocab_size": 3}),
    ],
)
def test_small_random_model_before_and_after_export(tmp_path, family, settings):
    reference = save_small_model(tmp_path / "model", family, **settings)
    assert_agreement(tmp_path / "model", reference, tmp_path)

    pretrained = open_pretrained(tmp_path / "model")
    weights, _ = read_weights(pretrained)
    export_model(tmp_path / "export", family, pretrained.encoder, weights, small_tokenizer())
    exported = AutoModelForQuestionAnswering.from_pretrained(tmp_path / "export").eval()
    assert_agreement(tmp_path / "model", exported, tmp_path)
