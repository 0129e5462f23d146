import json
import re
from fractions import Fraction

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from graphs.encoder import EncoderConfig
from ipu_lm.core.errors import UserError
from ipu_lm.interop.initial import random_weights
from ipu_lm.interop.pretrained import open_pretrained
from tests.pretrained.models import TINY, meta_graph, read_weights, save_small_model
from tests.support import assert_same_tensors, small_config, tied_graph

KEY = "bert.encoder.layer.1.attention.self.key.weight"


@pytest.fixture
def tensors(tmp_path):
    """A small model's tensors. `tmp_path` holds its config.json alone."""
    save_small_model(tmp_path)
    path = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    path.unlink()
    return tensors


def read_back(folder, tensors):
    save_file(tensors, folder / "model.safetensors")
    return read_weights(open_pretrained(folder))


def test_dimensions_come_from_the_checkpoint():
    pretrained = open_pretrained(TINY)
    assert (pretrained.family, pretrained.encoder) == ("bert", EncoderConfig(30522, 128, 2, 2, 512))


def test_short_names_work():
    assert open_pretrained("bert-base-uncased").encoder == EncoderConfig(30522, 768, 12, 12, 3072)


def test_config_alone_opens_but_has_no_weights(tmp_path):
    config = {"model_type": "distilbert", "dim": 24, "dropout": 0, "attention_dropout": 0.3}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    pretrained = open_pretrained(tmp_path)
    assert pretrained.encoder == EncoderConfig(
        30522, 24, 6, 12, 3072, token_types=0, dropout=0.0, attention_dropout=0.3
    )
    with pytest.raises(UserError, match="has no weights"):
        read_weights(pretrained)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2'; the supported types are bert, distilbert"),
        ({"model_type": None}, "no model_type"),
        ({"position_embedding_type": "relative_key"}, "'relative_key' is not supported"),
        ({"is_decoder": True}, "is_decoder"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_act": "silu"}, "hidden_act must be one of gelu"),
        ({"hidden_size": "768"}, "hidden_size must be a positive whole number"),
        ({"num_attention_heads": 0}, "num_attention_heads must be"),
        ({"num_attention_heads": 7}, "768 is not a multiple of num_attention_heads 7"),
        ({"hidden_dropout_prob": 10}, "hidden_dropout_prob must be"),
    ],
)
def test_unsupported_settings(tmp_path, changes, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert", **changes}))
    with pytest.raises(UserError, match=message):
        open_pretrained(tmp_path)


@pytest.mark.parametrize("text", ["", "{", "[]"])
def test_broken_config(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(UserError, match=r"config\.json: .*JSON"):
        open_pretrained(tmp_path)


def test_paths_that_are_no_model(tmp_path):
    with pytest.raises(UserError, match="no such folder"):
        open_pretrained(tmp_path / "absent")
    with pytest.raises(UserError, match=r"has no config\.json"):
        open_pretrained(tmp_path)
    (tmp_path / "config.json").touch()
    with pytest.raises(UserError, match="is a file"):
        open_pretrained(tmp_path / "config.json")


@pytest.mark.parametrize(
    ("old", "new"), [("bert.", ""), ("Norm.weight", "Norm.gamma"), ("Norm.bias", "Norm.beta")]
)
def test_other_spellings(tmp_path, tensors, old, new):
    expected, _ = read_back(tmp_path, tensors)
    renamed = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    assert renamed.keys() != tensors.keys()
    weights, new_names = read_back(tmp_path, {**renamed, "pooler.dense.bias": torch.ones(3)})
    assert_same_tensors(weights, expected, atol=0, rtol=0)
    assert new_names == []


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_files_give_float32(tmp_path, tensors, dtype):
    expected, _ = read_back(tmp_path, tensors)
    weights, _ = read_back(tmp_path, {name: t.to(dtype) for name, t in tensors.items()})
    assert_same_tensors(weights, {n: t.to(dtype).float() for n, t in expected.items()}, 0, 0)


@pytest.mark.parametrize(
    ("filename", "save"), [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)]
)
def test_whole_and_sharded_files(tmp_path, tensors, filename, save):
    expected, _ = read_back(tmp_path, tensors)
    (tmp_path / "model.safetensors").unlink()
    pretrained = open_pretrained(tmp_path)
    save(tensors, tmp_path / filename)
    assert_same_tensors(read_weights(pretrained)[0], expected, atol=0, rtol=0)

    (tmp_path / filename).unlink()
    weight_map = {name: f"{index % 3}-{filename}" for index, name in enumerate(tensors)}
    for shard in set(weight_map.values()):
        save({n: t for n, t in tensors.items() if weight_map[n] == shard}, tmp_path / shard)
    (tmp_path / f"{filename}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_same_tensors(read_weights(pretrained)[0], expected, atol=0, rtol=0)

    shard = tmp_path / f"1-{filename}"
    shard.write_bytes(shard.read_bytes()[:-40])
    with pytest.raises(UserError, match=re.escape(str(shard))):
        read_weights(pretrained)
    shard.unlink()
    with pytest.raises(UserError, match=f"has no {shard.name}"):
        read_weights(pretrained)


def test_pickled_objects_are_refused(tmp_path, tensors):
    torch.save({**tensors, "ratio": Fraction(1, 2)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="never unpickled"):
        read_weights(open_pretrained(tmp_path))


@pytest.mark.parametrize("name", [KEY, "bert.embeddings.LayerNorm.bias", "qa_outputs.bias"])
def test_missing_and_misshapen_tensors_are_named_up_front(tmp_path, tensors, name):
    pretrained = open_pretrained(tmp_path)
    graph = meta_graph(pretrained.encoder)
    save_file({**tensors, name: torch.zeros(5)}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=rf"{name} .* has the shape \[5\]"):
        pretrained.weights(graph, 0)
    del tensors[name]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=f"lacks the tensor {name}"):
        pretrained.weights(graph, 0)


def test_an_absent_head_starts_from_the_seed(tmp_path, tensors):
    del tensors["qa_outputs.weight"], tensors["qa_outputs.bias"]
    first, new_names = read_back(tmp_path, tensors)
    assert new_names == ["head.span.weight", "head.span.bias"]
    other, _ = read_weights(open_pretrained(tmp_path), seed=1)
    assert [name for name in first if not first[name].equal(other[name])] == ["head.span.weight"]


def test_random_weights_follow_bert():
    graph = meta_graph(small_config(2, hidden_size=64, feed_forward_size=64))
    weights = random_weights(graph, 3)
    for name, parameter in graph.named_parameters():
        tensor = weights[name]
        assert (tensor.shape, tensor.dtype) == (parameter.shape, torch.float32)
        if tensor.ndim == 1:
            assert (tensor == name.endswith("norm.weight")).all(), name
        else:
            assert float(tensor.std()) == pytest.approx(0.02, rel=0.25), name
    assert not weights["layer0.qkv.weight"].equal(weights["layer1.qkv.weight"])


def _norms():
    from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
    from transformers.models.llama.modeling_llama import LlamaRMSNorm
    from transformers.models.t5.modeling_t5 import T5LayerNorm

    kinds = [nn.LayerNorm, nn.BatchNorm1d, nn.BatchNorm2d, LlamaRMSNorm, T5LayerNorm, GemmaRMSNorm]
    kinds += [nn.RMSNorm] if hasattr(nn, "RMSNorm") else []
    return nn.ModuleList([nn.GroupNorm(2, 8), *(kind(8) for kind in kinds)])


def test_random_weights_start_every_norm_as_its_own_class_does():
    with torch.device("meta"):
        empty = _norms()
    expected = dict(_norms().named_parameters())
    assert_same_tensors(random_weights(empty, 0), expected, atol=0, rtol=0)


def test_random_weights_depend_on_seed_and_name_alone():
    before = torch.get_rng_state()
    shallow = dict(random_weights(meta_graph(small_config(1)), 3))
    assert torch.get_rng_state().equal(before)
    deep = random_weights(meta_graph(small_config(3)), 3)
    assert_same_tensors({name: deep[name] for name in shallow}, shallow, atol=0, rtol=0)
    assert "head.decoder.weight" not in random_weights(tied_graph(), 3)
