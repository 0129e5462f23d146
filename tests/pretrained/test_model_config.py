import json
from dataclasses import replace

import pytest

from graphs.encoder import EncoderConfig
from ipu_lm.core.errors import UserError
from ipu_lm.interop.configs import read_model_config
from ipu_lm.interop.initial import random_weights
from tests.pretrained.models import meta_graph
from tests.support import small_config

SIZES = {"vocab_size": 99, "hidden_size": 24, "num_hidden_layers": 4, "num_attention_heads": 2}
GOOGLE = {**SIZES, "intermediate_size": 96, "hidden_act": "gelu"}
ALBERT = {"num_hidden_groups": 2, "down_scale_factor": 1, "net_structure_type": 0}
NO_TYPES = {"sent_type_vocab_size": 0, "task_type_vocab_size": 0, "use_sentence_id": False}
TANH = EncoderConfig(99, 24, 4, 2, 96, activation="gelu_tanh")
SHARED = replace(TANH, layer_groups=2, dropout=0.0, attention_dropout=0.0)
BAIDU = EncoderConfig(99, 24, 4, 2, 96, norm_epsilon=1e-5)


def read(folder, config, expected=None):
    (folder / "model.json").write_text(json.dumps(config), encoding="utf-8-sig")
    return read_model_config(folder / "model.json", expected)


@pytest.mark.parametrize(
    ("config", "family", "encoder"),
    [
        (GOOGLE, "bert", TANH),
        ({**GOOGLE, "model_type": "bert"}, "bert", replace(TANH, activation="gelu")),
        ({**GOOGLE, **ALBERT, "embedding_size": 8}, "albert", replace(SHARED, embedding_size=8)),
        ({**GOOGLE, **ALBERT, "embedding_size": 24}, "albert", SHARED),
        (
            {**SIZES, "type_vocab_size": 2, "sent_type_vocab_size": 4, "task_type_vocab_size": 16},
            "ernie",
            replace(BAIDU, token_types=4),
        ),
        (
            {**SIZES, "hidden_act": "relu", "use_task_id": True, "task_type_vocab_size": 16},
            "ernie",
            replace(BAIDU, activation="relu", task_types=16),
        ),
        (
            {**SIZES, "emb_size": 8, "emb_mapping_in": True},
            "ernie",
            replace(BAIDU, embedding_size=8),
        ),
        (
            {**SIZES, **NO_TYPES, "max_position_embeddings": 514},
            "roberta",
            replace(BAIDU, token_types=0, positions=514, position_offset=2),
        ),
    ],
)
def test_a_files_keys_show_whose_it_is(tmp_path, config, family, encoder):
    assert read(tmp_path, config) == (family, encoder)


def test_model_type_decides_where_the_keys_do_not(tmp_path):
    assert read(tmp_path, SIZES, "ernie") == ("ernie", BAIDU)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"task_name": "order"}, "not a model's config"),
        ({**SIZES, "emb_size": 8}, "needs emb_mapping_in"),
        ({**SIZES, "use_task_id": "yes"}, "use_task_id must be true or false"),
        ({**SIZES, **NO_TYPES, "preprocess_cmd": "n"}, "preprocess_cmd 'n' is not supported"),
        ({**GOOGLE, "num_hidden_groups": 0}, "num_hidden_groups must be a positive"),
    ],
)
def test_bad_configs(tmp_path, config, message):
    with pytest.raises(UserError, match=rf"model\.json: .*{message}"):
        read(tmp_path, config)


def test_other_initialisers():
    graph = meta_graph(small_config(1, hidden_size=64, feed_forward_size=192))
    xavier = random_weights(graph, 0, "xavier")
    assert float(xavier["layer0.qkv.weight"].std()) == pytest.approx((2 / 128) ** 0.5, rel=0.03)
    assert float(xavier["layer0.output.weight"].std()) == pytest.approx((2 / 256) ** 0.5, rel=0.03)
    truncated = random_weights(graph, 0, "truncated_normal", 0.1)["layer0.qkv.weight"]
    assert float(truncated.abs().max()) == pytest.approx(0.2, rel=0.01)
    assert float(truncated.std()) == pytest.approx(0.088, rel=0.03)
