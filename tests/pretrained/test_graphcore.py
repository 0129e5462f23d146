"""Graphcore's layout, against Transformers' tensors rearranged as their example does it."""

import dataclasses
import io
import os
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from graphs.classifier import encoder_classifier
from graphs.encoder import EncoderConfig
from graphs.pretraining import Heads, pretraining_graph
from graphs.span import span_graph
from ipu_lm.core.errors import UserError
from ipu_lm.interop import graphcore
from ipu_lm.interop.graphcore import NpzTensors, write_arrays
from ipu_lm.interop.pretrained import open_pretrained
from ipu_lm.training.graphcore import is_checkpoint, load_weights

CONFIG = EncoderConfig(20, hidden_size=8, layers=2, heads=2, feed_forward_size=32, positions=12)
GRAPHS = {
    "squad": lambda config=CONFIG: span_graph(config, 12, 1),
    "pretrain": lambda config=CONFIG: pretraining_graph(config, 12, Heads(2, {"sentence": 2})),
}


def rearranged(model):
    bert, arrays = model.bert, {}
    modules = {
        "embeddings.word": [bert.embeddings.word_embeddings],
        "embeddings.positional": [bert.embeddings.position_embeddings],
        "embeddings.token_type": [bert.embeddings.token_type_embeddings],
        "embeddings.norm": [bert.embeddings.LayerNorm],
    }
    for index, layer in enumerate(bert.encoder.layer):
        heads = layer.attention.self
        parts = {
            "attention.heads.qkv": [heads.query, heads.key, heads.value],
            "attention.output": [layer.attention.output.dense],
            "attention.norm": [layer.attention.output.LayerNorm],
            "feed_forward.intermediate": [layer.intermediate.dense],
            "feed_forward.output": [layer.output.dense],
            "feed_forward.norm": [layer.output.LayerNorm],
        }
        modules.update({f"layer.{index}.{name}": part for name, part in parts.items()})
    if hasattr(model, "qa_outputs"):
        modules["squad.qa_outputs"] = [model.qa_outputs]
    else:
        modules["head.mlm.transform"] = [model.cls.predictions.transform.dense]
        modules["head.mlm.norm"] = [model.cls.predictions.transform.LayerNorm]
        modules["head.nsp.pooler.dense"] = [bert.pooler.dense]
        modules["head.nsp.seq_relationship"] = [model.cls.seq_relationship]
        arrays["head.mlm.bias"] = model.cls.predictions.bias.detach().numpy()
    for name, parts in modules.items():
        for leaf, _ in parts[0].named_parameters():
            pieces = [getattr(part, leaf).detach().numpy() for part in parts]
            pieces = [piece.T for piece in pieces] if isinstance(parts[0], nn.Linear) else pieces
            arrays[f"{name}.{leaf}"] = np.concatenate(pieces, axis=-1)
    return arrays


def padded(arrays):
    """Their Embedding layer rounds its rows up to a multiple of 16."""
    extra = {"word": 32 - 20, "positional": 16 - 12, "token_type": 16 - 2}
    arrays = dict(arrays)
    for table, rows in extra.items():
        name = f"embeddings.{table}.weight"
        arrays[name] = np.pad(arrays[name], ((0, rows), (0, 0)))
    if "head.mlm.bias" in arrays:
        arrays["head.mlm.bias"] = np.pad(arrays["head.mlm.bias"], (0, 12), constant_values=-1e4)
    return arrays


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """For each task, the same random weights under their names and under ours."""
    from transformers import BertConfig, BertForPreTraining, BertForQuestionAnswering

    config = BertConfig(
        vocab_size=20,
        hidden_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=12,
    )
    found = {}
    for task, model_class in (
        ("squad", BertForQuestionAnswering),
        ("pretrain", BertForPreTraining),
    ):
        model, folder = model_class(config), tmp_path_factory.mktemp(task)
        generator = torch.Generator().manual_seed(0)
        for parameter in model.parameters():
            parameter.data.copy_(torch.randn(parameter.shape, generator=generator).half())
        model.save_pretrained(folder)
        weights, new_names = open_pretrained(folder).weights(GRAPHS[task](), 0)
        assert not new_names
        found[task] = rearranged(model), dict(weights)
    return found


def write_theirs(folder, arrays, separator=".", dtype=np.float16):
    (folder / "model").mkdir(parents=True, exist_ok=True)
    for name, array in arrays.items():
        path = folder / "model" / f"{name.replace('.', separator)}.npz"
        np.savez(path, **{name: array.astype(dtype)})
    return str(folder)


def load(source, graph=None):
    assert is_checkpoint(str(source))
    return dict(load_weights(str(source), graph or GRAPHS["squad"](), 0))


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("task", GRAPHS)
@pytest.mark.parametrize(("separator", "dtype"), [(".", "<f2"), ("_", "<f2"), (".", "<f4")])
def test_loading(tmp_path, models, task, separator, dtype):
    theirs, ours = models[task]
    folder = write_theirs(tmp_path / "my weights [1].npz", padded(theirs), separator, dtype)
    with open(f"{folder}/model/._embeddings.word.weight.npz", "wb") as file:
        file.write(b"from macOS")
    assert_same(load(folder, GRAPHS[task]()), ours)
    assert_same(load(f"{folder}/model", GRAPHS[task]()), ours)


@pytest.mark.parametrize("task", GRAPHS)
@pytest.mark.parametrize("precision", ["float16", "float32"])
def test_saving(tmp_path, models, task, precision):
    theirs, ours = models[task]
    graphcore.check_expressible(GRAPHS[task](), "--save")
    write_arrays(tmp_path, graphcore.their_arrays(ours, precision), 7)
    assert set(os.listdir(tmp_path / "model")) == {f"{name}.npz" for name in theirs}
    for name, expected in padded(theirs).items():
        with np.load(tmp_path / "model" / f"{name}.npz") as file:
            assert file.files == [name] and file[name].dtype == precision
            np.testing.assert_array_equal(file[name], expected)
    assert (tmp_path / "session_info.json").read_text() == '{"steps": 7}'
    assert_same(load(tmp_path, GRAPHS[task]()), ours)


def test_of_two_namings_in_one_folder_the_newer_wins(tmp_path, models):
    write_theirs(tmp_path, {name: 0 * array for name, array in models["squad"][0].items()}, "_")
    assert_same(load(write_theirs(tmp_path, models["squad"][0])), models["squad"][1])


def test_an_absent_head_starts_at_random_and_says_so(tmp_path, models, caplog):
    caplog.set_level("INFO", "ipu_lm")
    theirs, ours = models["pretrain"]
    weights = load(write_theirs(tmp_path, theirs))
    assert "starts at random in head.span" in caplog.text
    assert 0 < weights["head.span.weight"].std() < 0.1
    assert_same(weights["layer1.qkv.weight"], ours["layer1.qkv.weight"])
    weights = load(tmp_path, encoder_classifier(CONFIG, 12, 1, 3, nn.Tanh()))
    assert_same(weights["head.summary.weight"], ours["head.pooler.weight"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer.1.attention.norm.bias": None}, "lacks layer.1.attention.norm.bias$"),
        ({"squad.qa_outputs.bias": None}, "lacks squad.qa_outputs.bias$"),
        ({"squad.qa_outputs.weight": np.zeros((2, 8))}, r"\[2, 8\], but the model needs \[8, 2\]"),
        ({"embeddings.word.weight": np.zeros((48, 8))}, r"\[48, 8\], but .* \[20, 8\]"),
        ({"layer.2.attention.norm.bias": np.zeros(8)}, "more layers than the model: layer.2"),
        ({"embeddings.norm.bias": np.full(8, np.inf)}, "embeddings.norm.bias .* not finite"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, models, changes, message):
    arrays = {**models["squad"][0], **changes}
    write_theirs(tmp_path, {name: array for name, array in arrays.items() if array is not None})
    with pytest.raises(UserError, match=message):
        load(tmp_path)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_the_pickled_form_is_refused_unopened_and_can_be_converted(tmp_path, models):
    np.savez(tmp_path / "old.npz", ckpt={"name": MakesFolder(str(tmp_path / "opened"))})
    with pytest.raises(UserError, match=r"old\.npz holds a pickle .* before November 2022"):
        load(tmp_path / "old.npz")
    assert not (tmp_path / "opened").exists()
    np.savez(tmp_path / "new.npz", **models["squad"][0])
    assert_same(load(tmp_path / "new.npz"), models["squad"][1])
    with pytest.raises(UserError, match="no such folder"):
        load(tmp_path / "absent.npz")


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.booleans(), st.integers(0, 400), st.binary(max_size=3), st.integers(0, 400))
def test_a_damaged_file_is_named(tmp_path_factory, in_header, start, patch, removed):
    def damaged(content):
        return (
            content[:start] + patch + content[start + (removed if removed > 300 else len(patch)) :]
        )

    array, archive = io.BytesIO(), io.BytesIO()
    np.save(array, np.arange(4, dtype=np.float16))
    with zipfile.ZipFile(archive, "w") as file:
        content = damaged(array.getvalue()) if in_header else array.getvalue()
        file.writestr(zipfile.ZipInfo("a.npy"), content)
    path = tmp_path_factory.getbasetemp() / "damaged.npz"
    path.write_bytes(archive.getvalue() if in_header else damaged(archive.getvalue()))
    try:
        tensors = list(NpzTensors([path]).values())
    except UserError as error:
        assert str(error).startswith(str(path))
    else:
        assert in_header or all(tensor.tolist() == [0, 1, 2, 3] for tensor in tensors)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"token_types": 0}, "0 token types"),
        ({"position_offset": 2}, "counts positions from 2"),
        ({"layer_groups": 1}, "shares weights"),
        ({"activation": "relu"}, "has ReLU"),
        ({"feed_forward_size": 20}, "width of 20, not 32"),
        ({"task_types": 2}, "no place for embeddings.task.weight"),
        ({"tied_output": False}, "no place for head.masked_lm.decoder.weight"),
    ],
)
def test_models_that_their_format_cannot_hold(tmp_path, models, changes, message):
    graph = GRAPHS["pretrain"](dataclasses.replace(CONFIG, **changes))
    with pytest.raises(UserError, match=message):
        graphcore.check_expressible(graph, "--save")
    with pytest.raises(UserError, match=message):
        load(write_theirs(tmp_path, models["pretrain"][0]), graph)


def test_a_save_replaces_all_tensors_or_none_and_keeps_other_files(tmp_path, models):
    write_theirs(tmp_path, models["pretrain"][0], "_")
    mine = [tmp_path / "notes.txt", tmp_path / "model" / "notes.txt"]
    for path in mine:
        path.write_text("mine")
    theirs, ours = models["squad"]
    too_large = {**ours, "head.span.bias": torch.full((2,), 1e6)}
    with pytest.raises(UserError, match="does not fit in float16"):
        write_arrays(tmp_path, graphcore.their_arrays(too_large, "float16"), 1)
    assert_same(load(tmp_path, GRAPHS["pretrain"]()), models["pretrain"][1])
    write_arrays(tmp_path, graphcore.their_arrays(ours, "float16"), 1)
    assert len(list((tmp_path / "model").glob("*.npz"))) == len(theirs)
    assert [path.read_text() for path in mine] == ["mine", "mine"]
