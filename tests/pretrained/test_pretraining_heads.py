"""Each family's pre-training loss and gradients against Transformers, before and after export."""

import dataclasses

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn import functional

from ipu_lm.interop.export import export_model
from ipu_lm.interop.families import FAMILIES
from ipu_lm.interop.pretrained import open_pretrained
from tests.pretrained.models import SMALL, small_tokenizer
from tests.pretraining import PAIRS, objectives_for, random_examples, small_objectives
from tests.support import (
    LENGTH,
    VOCABULARY,
    assert_same_tensors,
    gradients,
    small_config,
    unsplit_gradients,
    unsplit_outputs,
)

ALBERT = {"embedding_size": 7, "num_hidden_layers": 3, "num_hidden_groups": 2}
MODELS = [
    ("BertForPreTraining", {}),
    ("BertForPreTraining", {"hidden_act": "relu", "tie_word_embeddings": False}),
    ("AlbertForPreTraining", ALBERT),
    ("AlbertForPreTraining", {**ALBERT, "num_hidden_layers": 4, "inner_group_num": 2}),
    ("AlbertForPreTraining", {**ALBERT, "tie_word_embeddings": False}),
    ("RobertaForMaskedLM", {"type_vocab_size": 1}),
    ("RobertaForMaskedLM", {"hidden_act": "relu", "tie_word_embeddings": False}),
    ("ErnieForPreTraining", {"use_task_id": True, "type_vocab_size": 4}),
    ("DistilBertForMaskedLM", {}),
]


def save_reference(folder, name, **settings):
    model_class = getattr(transformers, name)
    small = SMALL.get(model_class.config_class.model_type, SMALL["bert"])
    config = model_class.config_class(
        vocab_size=VOCABULARY, max_position_embeddings=LENGTH + 2, **{**small, **settings}
    )
    torch.manual_seed(0)
    model = model_class(config).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    model.save_pretrained(folder)
    return model


def opened(folder, tasks):
    """The objectives of a saved model, whose graph has its weights, and the new tensors' names."""
    source = open_pretrained(folder)
    config = dataclasses.replace(source.encoder, dropout=0.0, attention_dropout=0.0)
    objectives = objectives_for(config, tasks, activation=FAMILIES[source.family].head_activation)
    weights, new_names = source.weights(objectives.graph, seed=0)
    return dataclasses.replace(objectives, graph=objectives.graph.copy_with(weights.get)), new_names


def reference_loss(model, examples):
    def padded(values, filler=0):
        rows = [np.pad(row, (0, LENGTH - len(row)), constant_values=filler) for row in values]
        return torch.tensor(np.array(rows)).long()

    labels = torch.full((len(examples), LENGTH), -100)
    for row, example in zip(labels, examples):
        row[example.masked_positions] = torch.tensor(example.masked_ids)
    inputs = {
        "input_ids": padded((each.input_ids for each in examples), model.config.pad_token_id),
        "attention_mask": padded(each.visible for each in examples),
        "labels": labels,
    }
    if getattr(model.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = padded(each.token_type_ids for each in examples)
    if type(model).__name__.endswith("PreTraining"):
        kind = "sentence_order" if model.config.model_type == "albert" else "next_sentence"
        inputs[f"{kind}_label"] = torch.tensor([each.sentence_label for each in examples])
    if model.config.model_type == "ernie":
        inputs["task_type_ids"] = padded(np.full(len(each), each.task) for each in examples)
    return model(**inputs).loss


@pytest.mark.parametrize(("name", "settings"), MODELS)
def test_loss_gradients_and_export(tmp_path, name, settings):
    reference = save_reference(tmp_path / "model", name, **settings)
    tasks = PAIRS if name.endswith("PreTraining") else []
    objectives, new_names = opened(tmp_path / "model", tasks)
    assert new_names == []
    graph, examples = objectives.graph, random_examples(5)
    streams = objectives.streams(examples)
    if "task_ids" in streams:
        streams["task_ids"][1] = 2
        examples[1] = dataclasses.replace(examples[1], task=2)
    loss = reference_loss(reference, examples)
    torch.testing.assert_close(unsplit_outputs(graph, streams)["loss"].sum(), loss)

    # Saved as a model, Transformers' gradients come back under our names.
    loss.backward()
    used = [parameter for parameter in reference.parameters() if parameter.grad is not None]
    for parameter in used:
        parameter.data = parameter.grad
    reference.save_pretrained(tmp_path / "gradients")
    expected = dict(opened(tmp_path / "gradients", tasks)[0].graph.named_parameters())
    assert sum(map(torch.numel, expected.values())) == sum(map(torch.numel, used))
    assert_same_tensors(unsplit_gradients(graph, streams), expected)
    assert_same_tensors(gradients(graph, streams), expected)

    source, weights = open_pretrained(tmp_path / "model"), dict(graph.named_parameters())
    export_model(tmp_path / "export", source.family, source.encoder, weights, small_tokenizer())
    exported, loading = type(reference).from_pretrained(
        tmp_path / "export", output_loading_info=True
    )
    assert not any(loading.values())
    assert exported.config.architectures == [name]
    torch.testing.assert_close(reference_loss(exported.eval(), examples), loss)
    assert open_pretrained(tmp_path / "export").encoder == source.encoder
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert tokenizer("Who wrote its?")["input_ids"] == [2, 5, 6, 7, 8, 9, 3]


@pytest.mark.parametrize("family", ["ernie", "skep"])
def test_heads_that_transformers_lacks_survive_an_export(tmp_path, family):
    graph = small_objectives(family).graph
    config = small_config(2, task_types=3 * (family == "ernie"))
    export_model(tmp_path, "ernie", config, dict(graph.named_parameters()), None)
    weights, new_names = open_pretrained(tmp_path).weights(graph, seed=0)
    assert new_names == []
    assert_same_tensors(weights, dict(graph.named_parameters()), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("roberta", {"token_types": 0, "position_offset": 2, "positions": LENGTH + 2}),
        ("albert", {"layer_groups": 1}),
        ("ernie", {"embedding_size": 6, "task_types": 3}),
    ],
)
def test_forms_that_transformers_lacks_export_as_an_equal_model(tmp_path, family, changes):
    config = small_config(2, **changes)
    objectives, examples = objectives_for(config, []), random_examples(4)
    export_model(tmp_path, family, config, dict(objectives.graph.named_parameters()), None)
    exported = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path).eval()
    loss = unsplit_outputs(objectives.graph, objectives.streams(examples))["loss"].sum()
    torch.testing.assert_close(reference_loss(exported, examples), loss)


def test_only_the_absent_parts_of_a_head_are_new(tmp_path):
    save_reference(tmp_path, "BertForMaskedLM")
    parts = [
        f"head.{part}.{leaf}" for part in ("pooler", "sentence") for leaf in ("weight", "bias")
    ]
    assert opened(tmp_path, PAIRS)[1] == parts

    tensors = load_file(tmp_path / "model.safetensors")
    bias = tensors["cls.predictions.decoder.bias"] = tensors.pop("cls.predictions.bias").clone()
    save_file(tensors, tmp_path / "model.safetensors")
    assert opened(tmp_path, [])[0].graph.head.masked_lm.decoder.bias.equal(bias)


def test_skep_losses_follow_their_formulas():
    objectives, examples = small_objectives("skep"), random_examples(6)
    for example in examples[::2]:
        example.masked_weights[0] = 0  # a word of a pair
    graph, streams = objectives.graph, objectives.streams(examples)
    head, tensors = graph.head, {name: torch.as_tensor(each) for name, each in streams.items()}
    torch.nn.init.normal_(head.aspect_pair.bias)
    hidden = None
    for index in range(len(graph.stages) - 1):
        hidden = graph.run_stage(index, hidden, tensors)

    terms = {"masked_lm": [], "polarity": [], "aspect_pair": []}
    for states, example in zip(hidden, examples):
        for slot, state in enumerate(states[example.masked_positions]):
            if example.masked_weights[slot]:
                words = head.masked_lm.logits(state).softmax(-1)
                terms["masked_lm"].append(-words[example.masked_ids[slot]].log())
            if (polarity := example.polarities[slot]) >= 0:
                terms["polarity"].append(-head.polarity(state).softmax(-1)[polarity].log())
        linear = functional.linear(states[0], head.aspect_pair.word.weight, head.aspect_pair.bias)
        terms["aspect_pair"] += [-functional.logsigmoid(linear[word]) for word in example.pair_ids]
    means = {name: torch.stack(own).mean() for name, own in terms.items()}
    outputs = unsplit_outputs(graph, streams)
    torch.testing.assert_close({name: outputs[f"{name}_loss"].sum() for name in means}, means)
    ours = unsplit_gradients(graph, streams)
    sum(means.values()).backward()
    assert_same_tensors(ours, {name: each.grad for name, each in graph.named_parameters()})
