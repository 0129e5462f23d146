"""Shrunken Transformers models with rows of unequal length, and a check of their gradients."""

import numpy as np
import pytest
import torch
import transformers

import ipu_lm
from graphs.graph import backward_pass

VOCABULARY = 50
_RATE = 1024  # so large that the weights' own rounding hides no gradient
LENGTHS = (9, 4, 12, 6, 5, 7, 3)

_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
_DECODER = {**_TEXT, "num_key_value_heads": 1}
_TWO_STACKS = {
    "vocab_size": VOCABULARY,
    "d_model": 16,
    **{f"{stack}_layers": 2 for stack in ("encoder", "decoder")},
    **{f"{stack}_attention_heads": 2 for stack in ("encoder", "decoder")},
    **{f"{stack}_ffn_dim": 24 for stack in ("encoder", "decoder")},
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "decoder_start_token_id": 2,
}
_IMAGE = {"image_size": 16, "patch_size": 4, "num_labels": 3}

# The model type, its head, its settings, and what its rows hold.
FAMILIES = {
    "gpt2": ("CausalLM", _TEXT, "next tokens"),
    "llama": ("CausalLM", _DECODER, "next tokens"),
    "qwen2": ("CausalLM", _DECODER, "next tokens"),
    "gemma2": ("CausalLM", {**_DECODER, "head_dim": 8, "sliding_window": 4}, "next tokens"),
    "gpt_neox": ("CausalLM", _TEXT, "next tokens"),
    "bert": ("MaskedLM", _TEXT, "masked tokens"),
    "deberta-v2": (
        "TokenClassification",
        {**_TEXT, "relative_attention": True, "pos_att_type": ["p2c", "c2p"], "num_labels": 3},
        "tags",
    ),
    "mpnet": ("SequenceClassification", {**_TEXT, "num_labels": 3}, "text classes"),
    "modernbert": (
        "SequenceClassification",
        {**_TEXT, "local_attention": 4, "cls_token_id": 0, "sep_token_id": 2, "num_labels": 3},
        "text classes",
    ),
    "t5": (
        "Seq2SeqLM",
        {
            "vocab_size": VOCABULARY,
            "d_model": 16,
            "d_kv": 8,
            "d_ff": 24,
            "num_layers": 2,
            "num_heads": 2,
            "decoder_start_token_id": 0,
        },
        "text to text",
    ),
    "bart": ("Seq2SeqLM", {**_TWO_STACKS, "max_position_embeddings": 32}, "text to text"),
    "vit": (
        "ImageClassification",
        {
            **_IMAGE,
            "hidden_size": 16,
            "intermediate_size": 24,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
        },
        "images",
    ),
    "convnext": (
        "ImageClassification",
        {**_IMAGE, "num_stages": 2, "hidden_sizes": [4, 8], "depths": [1, 2]},
        "images",
    ),
    "whisper": (
        "SpeechSeq2Seq",
        {**_TWO_STACKS, "num_mel_bins": 4, "max_source_positions": 6, "max_target_positions": 16},
        "speech to text",
    ),
    "wav2vec2": (
        "AudioClassification",
        {
            **_TEXT,
            "conv_dim": [8, 8],
            "conv_stride": [2, 2],
            "conv_kernel": [4, 3],
            "num_conv_pos_embeddings": 4,
            "num_conv_pos_embedding_groups": 2,
            "classifier_proj_size": 8,
            "layerdrop": 0.0,
            "apply_spec_augment": False,
            "num_labels": 3,
        },
        "sounds",
    ),
}


def build(family, dropout=False, **settings):
    """A model with random weights, in evaluation mode as from `from_pretrained`."""
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this Transformers has no {family}")
    head, own, _ = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, **{**own, **settings})
    for name, value in vars(config).items():
        if not dropout and "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():  # so that no zero or tiny scale hides a fault
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def examples(family):
    """Seven examples, as a tokenizer or a feature extractor gives them without padding."""
    random = np.random.RandomState(0)
    return [_example(FAMILIES[family][2], length, random) for length in LENGTHS]


def _example(kind, length, random):
    tokens = random.randint(3, VOCABULARY, length)
    text = {"input_ids": tokens, "attention_mask": np.ones(length, np.int64)}
    hidden = np.arange(length) % 3 == 1
    target, label = random.randint(3, VOCABULARY, 2 + length // 2), random.randint(3)

    def noise(*shape):
        return random.randn(*shape).astype(np.float32)

    return {
        "next tokens": {**text, "labels": np.where(np.arange(length) < 2, -100, tokens)},
        "masked tokens": {**text, "labels": np.where(hidden, tokens, -100)},
        "tags": {**text, "labels": np.where(hidden, -100, tokens % 3)},
        "text classes": {**text, "labels": label},
        "text to text": {**text, "labels": target},
        "images": {"pixel_values": noise(3, 16, 16), "labels": label},
        "speech to text": {"input_features": noise(4, 12), "labels": target},
        "sounds": {
            "input_values": noise(16 + 3 * length),
            "attention_mask": np.ones(16 + 3 * length, np.int64),
            "labels": label,
        },
    }[kind]


def padded(model, rows):
    """The examples as one batch of tensors, padded as Transformers' collators do."""
    pad_token = getattr(getattr(model, "config", None), "pad_token_id", None)
    fills = {"labels": -100, "input_ids": pad_token or 0}
    batch = {}
    for name in rows[0]:
        tensors = [torch.as_tensor(row[name]) for row in rows]
        if tensors[0].ndim == 1:
            batch[name] = torch.nn.utils.rnn.pad_sequence(tensors, True, fills.get(name, 0))
        else:
            batch[name] = torch.stack(tensors)
    return batch


def assert_trains_like_the_model(family, model=None, **execution):
    """One step with these execution settings gives each gradient of the model's own loss."""
    model, rows = model or build(family), examples(family)
    graph = ipu_lm.to_graph(model, rows)
    own_loss = model.train()(**padded(model, rows)).loss
    defaults = {
        "micro_batch_size": 2,
        **({"executable_cache_dir": None} if "emulate" in execution else {}),
    }
    assert_step_matches(graph, model, rows, own_loss, **{**defaults, **execution})


def assert_step_matches(graph, model, data, own_loss, **settings):
    """One step of `train` on seven rows has this loss, and its gradient for every parameter."""
    backward_pass(own_loss)
    expected = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    rows = {} if isinstance(data, torch.utils.data.DataLoader) else {"global_batch_size": 7}

    loss, actual = trained_gradients(graph, model, data, **rows, **settings)

    assert loss == pytest.approx(own_loss.item(), rel=1e-4)
    noise = 1e-5 * max(gradient.abs().max() for gradient in expected.values())
    for name, gradient in actual.items():
        own = expected.get(name, torch.zeros(()))
        assert (gradient - own).abs().max() <= 1e-3 * own.abs().max() + noise, name


def trained_gradients(graph, model, data, precision="float32", **settings):
    """The loss and gradients of one step of `train`, read from the change in the weights."""
    before = {name: tensor.detach().clone() for name, tensor in model.named_parameters()}
    optimizer = {
        "optimizer": "sgd",
        "learning_rate": _RATE,
        "weight_decay": 0,
        "gradient_clipping": 0,
    }
    result = ipu_lm.train(graph, data, steps=1, precision=precision, **optimizer, **settings)
    return result.losses[0], {
        name: (before[name] - p.detach()) / _RATE for name, p in model.named_parameters()
    }
