import errno

import pytest
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

from ipu_lm.core import storage
from ipu_lm.core.errors import UserError
from ipu_lm.core.state import LazyTensors
from ipu_lm.interop import export
from ipu_lm.interop.export import export_model
from ipu_lm.interop.initial import random_weights
from ipu_lm.interop.pretrained import open_pretrained
from tests.pretrained.models import meta_graph, read_weights, small_tokenizer
from tests.support import assert_same_tensors, small_config

BERT = small_config(2, 0.2, activation="gelu_tanh", norm_epsilon=1e-5, attention_dropout=0.3)
DISTILBERT = small_config(2, token_types=0)


def export_random(folder, family="bert", encoder=BERT, seed=0):
    weights = random_weights(meta_graph(encoder), seed)
    export_model(folder, family, encoder, weights, small_tokenizer())
    return weights


def assert_holds(folder, expected):
    weights, new_names = read_weights(open_pretrained(folder))
    assert_same_tensors(weights, expected, atol=0, rtol=0)
    assert new_names == []


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(("family", "encoder"), [("bert", BERT), ("distilbert", DISTILBERT)])
def test_round_trip(tmp_path, monkeypatch, family, encoder, sharded):
    if sharded:
        monkeypatch.setattr(export, "SHARD_BYTES", 3000)
    folder = tmp_path / "my run" / "model"
    weights = export_random(folder, family, encoder)
    assert (folder / "model.safetensors").exists() != sharded
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1

    model, loading = AutoModelForQuestionAnswering.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    assert model.qa_outputs.weight.equal(weights["head.span.weight"])
    pretrained = open_pretrained(folder)
    assert (pretrained.family, pretrained.encoder) == (family, encoder)
    assert_holds(folder, weights)
    for tokenizer in (AutoTokenizer.from_pretrained(folder), pretrained.tokenizer()):
        assert tokenizer("Who wrote its?")["input_ids"] == [2, 5, 6, 7, 8, 9, 3]


def test_replacing_drops_stale_shards_and_keeps_the_users_files(tmp_path, monkeypatch):
    folder = tmp_path / "model"
    with monkeypatch.context() as patch:
        patch.setattr(export, "SHARD_BYTES", 3000)
        export_random(folder)
    (folder / "README.md").write_text("mine")
    assert_holds(folder, export_random(folder, seed=1))
    assert [path.name for path in folder.glob("model*")] == ["model.safetensors"]
    assert (folder / "README.md").read_text() == "mine"
    assert list(tmp_path.iterdir()) == [folder]


def test_a_full_disk_leaves_the_earlier_export(tmp_path, monkeypatch):
    def fail(*arguments, **keywords):
        raise OSError(errno.ENOSPC, "No space left on device")

    weights = export_random(tmp_path / "model")
    monkeypatch.setattr(storage, "save_file", fail)
    with pytest.raises(UserError, match=r"Cannot write .*model: No space left"):
        export_random(tmp_path / "model", seed=1)
    assert_holds(tmp_path / "model", weights)


def test_each_tensor_is_read_once_and_in_order(tmp_path):
    source, read = random_weights(meta_graph(BERT), 0), []
    weights = LazyTensors(source, lambda name: read.append(name) or source[name])
    export_model(tmp_path / "model", "bert", BERT, weights, small_tokenizer())
    assert read == list(source)


def test_settings_that_a_family_lacks_are_not_dropped(tmp_path):
    with pytest.raises(ValueError, match="token_types"):
        export_random(tmp_path / "model", "distilbert", BERT)
