"""A model that is read and saved one tensor at a time is the one that Transformers loads."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from ipu_lm.core.errors import UserError
from ipu_lm.interop.hub import ModelFiles
from ipu_lm.interop.transformers_model import TransformersModel
from tests.pretrained.decoders import VOCABULARY, save_llama

TOKENS = torch.arange(3, 13).reshape(2, 5)


def save_gpt2(folder):
    """The published GPT-2 has no prefix on its tensors' names."""
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=8, n_layer=1, n_head=2)
    transformers.GPT2Model(config).save_pretrained(folder)


def save_neox(folder):
    """Transformers 5 renames its output layer as it loads it."""
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.GPTNeoXConfig(vocab_size=VOCABULARY, num_attention_heads=2, **sizes)
    transformers.GPTNeoXForCausalLM(config).save_pretrained(folder)
    assert "embed_out.weight" in load_file(folder / "model.safetensors")


def save_untied_t5(folder):
    """As Flan-T5 is stored, with copies of the embeddings and an output of its own."""
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    settings = {"vocab_size": VOCABULARY, "decoder_start_token_id": 0, **sizes}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**settings))
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    tensors["lm_head.weight"].normal_()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = {"model_type": "t5", "tie_word_embeddings": False, **settings}
    (folder / "config.json").write_text(json.dumps(config))


def save_bart(folder):
    """Its output bias is a buffer."""
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    config = transformers.BartConfig(vocab_size=VOCABULARY, d_model=8, **sizes)
    model = transformers.BartForConditionalGeneration(config)
    model.final_logits_bias.normal_()
    model.save_pretrained(folder)


def save_mixtral(folder):
    """Transformers 5 joins the experts' tensors as it loads them."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(
        vocab_size=VOCABULARY, **sizes, **heads, num_local_experts=2
    )
    transformers.MixtralForCausalLM(config).save_pretrained(folder)


MODELS = {
    "sharded": ("CausalLM", save_llama),
    "tied": ("CausalLM", lambda folder: save_llama(folder, tie_word_embeddings=True)),
    "bin": ("CausalLM", lambda f: save_llama(f, safetensors=False, tie_word_embeddings=True)),
    "gpt2": ("CausalLM", save_gpt2),
    "neox": ("CausalLM", save_neox),
    "mixtral": ("CausalLM", save_mixtral),
    "t5": ("Seq2SeqLM", save_untied_t5),
    "bart": ("Seq2SeqLM", save_bart),
}


def logits_of(model):
    return model.eval()(input_ids=TOKENS, labels=TOKENS).logits


def loaded(folder, head):
    auto_class = getattr(transformers, f"AutoModelFor{head}")
    return auto_class.from_pretrained(folder, torch_dtype=torch.float32)


@pytest.mark.parametrize("kind", MODELS)
def test_it_is_read_and_saved_as_transformers_would(tmp_path, kind):
    head, save = MODELS[kind]
    save(tmp_path)
    source = TransformersModel(ModelFiles(tmp_path), head)
    model = source.without_weights(stored_buffers=True).requires_grad_(False)
    weights = source.weights_for(model)
    assert kind == "mixtral" or not weights.own
    tensors = {id(p): torch.nn.Parameter(weights[n].float()) for n, p in model.named_parameters()}
    for module in model.modules():
        module._parameters.update(
            {n: tensors[id(p)] for n, p in module.named_parameters("", False)}
        )
    torch.testing.assert_close(logits_of(model), logits_of(loaded(tmp_path, head)))

    name, embeddings = next(model.named_parameters())
    embeddings.data *= 2
    source.save(tmp_path / "saved", {name: embeddings}, None)
    torch.testing.assert_close(logits_of(loaded(tmp_path / "saved", head)), logits_of(model))


def test_only_frozen_weights_are_left_in_the_files(tmp_path):
    source = TransformersModel(ModelFiles(save_llama(tmp_path)), "CausalLM")
    inner = source.without_weights().requires_grad_(False)
    inner.lm_head.requires_grad_()
    graph = torch.nn.ModuleDict({"inner": inner, "new": torch.nn.Linear(1, 1, bias=False)})
    weights = source.weights_for(graph, {"new.weight": torch.ones(1, 1)}, lambda name: name[6:])
    assert list(weights) == [name for name, _ in graph.named_parameters()]
    assert list(weights.own) == ["inner.lm_head.weight", "new.weight"]
    assert {tensor.dtype for tensor in weights.base.values()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("model.norm.weight"), "lacks the tensor model.norm.weight"),
        (lambda t: t.update({"model.norm.weight": torch.ones(3)}), "does not have the shape"),
        (lambda t: t.update({"lm_head.weight": torch.ones(VOCABULARY, 16)}), "tie_word_embeddings"),
    ],
)
def test_files_that_are_not_the_models_are_refused(tmp_path, change, message):
    save_llama(tmp_path, torch.float32, shard="1GB", tie_word_embeddings=True)
    tensors = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    source = TransformersModel(ModelFiles(tmp_path), "CausalLM")
    with pytest.raises(UserError, match=message):
        source.weights_for(source.without_weights())
