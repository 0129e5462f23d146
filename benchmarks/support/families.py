"""A tiny model and a padded batch for each family of Transformers, with no code for any one."""

from __future__ import annotations

import inspect
import re
from contextlib import suppress
from typing import Any, Callable, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

VOCABULARY, CLASSES, WIDTH = 96, 3, 32
LENGTHS = (12, 7, 9, 5, 10)  # of the rows, in tokens
_MOST_PARAMETERS = 4_000_000
_IGNORED = -100

# A setting whose whole name matches gets that value. The first match counts.
_SIZES = {
    r".*vocab(_size)?(_per_layer_input)?": VOCABULARY,
    r"rotary_dim": 4,
    r"(mamba_)?expand": 1,
    r"(.*_)?(head_dim|head_size)|d_kv|d_head|kv_channels|dim_head": 8,
    r"(.*_)?(key_value_heads|kv_heads?|query_groups)": 2,
    r"(.*_)?n?heads?": 4,
    r"(.*_)?(layers|layer|blocks)|depth": 2,
    r".*experts_per_tok(en)?|(moe_)?top_?k|num_selected_experts|moe_k": 2,
    r"(n|num|moe)_.*experts": 4,
    r"(mamba_)?n_groups?|num_groups|topk_group": 1,
    r".*(intermediate|ffn?|ffn_hidden|inner|mlp|feed_?forward)_(size|dim)(_mlp)?|d_ff|dff": 48,
    r"d_inner|n_inner|dim_ff": 48,
    r".*(hidden|embed|embedding|model|proj|projection|output)_(size|dim)|.*d_model": WIDTH,
    r"dim|n_embd|d_embed|emb_dim|hidden_size_.*|.*bottleneck_size": WIDTH,
    r".*_rank|.*state_size|.*d_state|chunk_size|mamba_chunk_size": 8,
    r"sliding_window(_size)?|attention_window|local_attention": 4,
    r"max_.*position.*|n_positions|n_ctx|max_length|max_seq_len|context_length": 64,
    r"image_size": 64,
    r"window_size": 2,
    r"num_frames|frames_per_clip": 2,
    r"num_conv_pos_embeddings|num_conv_pos_embedding_groups": 4,
}
_RANDOM = r".*(drop|jitter|noise).*|mask_(time|feature)_prob|apply_spec_augment"
_NEEDED = r"head_dim|num_key_value_heads|vocab_size|n_(routed|shared)_experts|num_experts_per_tok"
_KEPT = r"type_vocab_size|.*_layer_(id|idx|index)|.*shared_experts|.*(every|per)_.*layers?"


class Family(NamedTuple):
    """A model type with the head that it is tried with."""

    name: str
    head: str  # as in MODEL_FOR_{head}_MAPPING

    @property
    def model_class(self) -> Any:
        names = getattr(modeling_auto, f"MODEL_FOR_{self.head}_MAPPING_NAMES")[self.name]
        return getattr(transformers, names if isinstance(names, str) else names[0])


def families() -> dict[str, Family]:
    """Every model type that has one of the heads in `_BATCHES`, with the first that it has."""
    found: dict[str, Family] = {}
    for head in _BATCHES:
        for name in getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES"):
            found.setdefault(name, Family(name, head))
    return dict(sorted(found.items()))


def build(family: Family) -> tuple[nn.Module, dict[str, Tensor]]:
    """The smallest version that plain torch can train, and its batch. Otherwise it raises."""
    errors = []
    for shrink in _shrink_everything, _shrink_and_simplify, _shrink_only_depth:
        try:
            model = _model(family.model_class, shrink)
            batch = _BATCHES[family.head](model)
            loss_and_gradients(model, batch)
        except Exception as error:
            errors.append(error)
        else:
            return model, batch
    raise errors[0]


def loss_and_gradients(
    model: nn.Module, batch: dict[str, Tensor]
) -> tuple[float, dict[str, Tensor]]:
    """Of the model's own loss on the whole batch, in plain torch."""
    losses = [model(**{name: each.clone() for name, each in batch.items()}).loss for _ in "12"]
    if not torch.equal(*losses):
        raise ValueError("its loss is random, or not finite")
    weights = {name: each for name, each in model.named_parameters() if each.requires_grad}
    gradients = torch.autograd.grad(losses[0], list(weights.values()), allow_unused=True)
    if not all(each is None or each.isfinite().all() for each in gradients):
        raise ValueError("its gradients are not finite")
    return losses[0].item(), {
        name: torch.zeros_like(weight) if gradient is None else gradient
        for (name, weight), gradient in zip(weights.items(), gradients)
    }


def _model(model_class: Any, shrink: Callable[[str, Any], Any]) -> nn.Module:
    def make() -> nn.Module:
        config = _small_config(model_class.config_class(), shrink)
        config.num_labels = CLASSES
        return model_class(config)

    count = 0
    with torch.device("meta"), suppress(NotImplementedError):  # as for weight_norm in torch 2.0
        count = sum(weight.numel() for weight in make().parameters())
    if count > _MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = make().float().train()
    for weight in model.parameters():  # A gate that starts at zero would hide all behind it.
        if weight.is_floating_point():
            weight.data.add_(torch.randn_like(weight), alpha=0.05)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        if isinstance(module, nn.modules.batchnorm._BatchNorm):  # In training, it mixes rows.
            module.eval().requires_grad_(False)
    return model


def _small_config(config: Any, shrink: Callable[[str, Any], Any]) -> Any:
    """Made anew from the changed settings alone, so that it derives the others from them."""
    accepted = inspect.signature(type(config).__init__).parameters
    depth = getattr(config, "num_hidden_layers", None)
    changes = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            small = _small_config(value, shrink)
            changes[name] = small if name.startswith("backbone") else small.to_dict()
        elif re.fullmatch(_RANDOM, name) and isinstance(value, (list, tuple)):
            changes[name] = [0.0 for _ in value]
        elif re.fullmatch(_RANDOM, name) and isinstance(value, (bool, int, float)):
            changes[name] = type(value)(0)
        elif re.fullmatch(r".*_token_(id|index)|.*_index", name) and isinstance(value, int):
            changes[name] = value if value < VOCABULARY else 2 + value % 7
        elif _is_one_for_each_layer(name, value, depth):
            others = [each for each in value if each != value[0]]
            changes[name] = [shrink(name, each) for each in (value[0], (others or value)[0])]
        elif name in accepted and shrink(name, value) != value:
            changes[name] = shrink(name, value)
    for name in "pad_token_id", "decoder_start_token_id":
        if getattr(config, name, None) is None:
            changes[name] = 0
    return type(config)(**changes)


def _is_one_for_each_layer(name: str, value: Any, depth: Any) -> bool:
    is_list = isinstance(value, (list, tuple)) and len(value) == depth
    return is_list and len(value) > 4 and not name.startswith("conv")


def _shrink_everything(name: str, value: Any) -> Any:
    if isinstance(value, (list, tuple)) and value and all(type(each) is int for each in value):
        if re.fullmatch("depths|block_sizes|num_block.*", name):
            return [min(each, 2) for each in value]
        if name.endswith("heads"):
            return [min(each, 2) for each in value]
        if re.fullmatch(r".*(hidden_sizes?|_dims?|channels)", name):
            return [max(each // 8, 1) for each in value]
        return value
    if type(value) is not int or re.fullmatch(_KEPT, name):
        return value
    return min(_size_of(name, value), value)


def _size_of(name: str, default: int) -> int:
    return next((size for names, size in _SIZES.items() if re.fullmatch(names, name)), default)


def _shrink_and_simplify(name: str, value: Any) -> Any:
    """With keys for every head, no cache, and sizes where the defaults leave them open."""
    if re.search("key_value_heads|kv_head", name) and not isinstance(value, (list, tuple)):
        return _size_of("heads", 1)
    if name == "use_cache":
        return False
    if value is None and re.fullmatch(_NEEDED, name):
        return _size_of(name, 1)
    return _shrink_everything(name, value)


def _shrink_only_depth(name: str, value: Any) -> Any:
    is_count = re.search("layer|depth|vocab|block|position|image_size", name)
    return _shrink_everything(name, value) if is_count else value


def _tokens(model: Any, lengths: tuple[int, ...] = LENGTHS) -> dict[str, Tensor]:
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    padding = getattr(model.config, "pad_token_id", None) or 0
    ids = torch.randint(10, 30, mask.shape).masked_fill(~mask, padding)
    batch = {"input_ids": ids, "labels": ids.masked_fill(~mask, _IGNORED)}
    if "attention_mask" in inspect.signature(model.forward).parameters:
        batch["attention_mask"] = mask.long()
    return batch


def _masked_tokens(model: Any) -> dict[str, Tensor]:
    batch = _tokens(model)
    batch["labels"][:, ::2] = _IGNORED
    return batch


def _targets(model: Any) -> dict[str, Tensor]:
    return {"labels": _tokens(model, (3, 6, 4, 2, 5))["labels"]}


def _classes() -> dict[str, Tensor]:
    return {"labels": torch.arange(len(LENGTHS)) % CLASSES}


def _images(model: Any, *frames: int) -> dict[str, Tensor]:
    config = getattr(model.config, "vision_config", model.config)
    size = getattr(config, "image_size", 64)
    sides = size if isinstance(size, (list, tuple)) else (size, size)
    channels = getattr(config, "num_channels", 3)
    name = next(iter(inspect.signature(model.forward).parameters))
    return {name: torch.randn(len(LENGTHS), *frames, channels, *sides)}


def _segmented_images(model: Any) -> dict[str, Tensor]:
    batch = _images(model)
    return {**batch, "labels": torch.randint(CLASSES, batch["pixel_values"][:, 0].shape)}


def _sound(model: Any) -> dict[str, Tensor]:
    """A waveform or a spectrogram, as the model's configuration suggests."""
    config, rows = getattr(model.config, "encoder_config", model.config), len(LENGTHS)
    names = ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel")
    bins = next((getattr(config, name) for name in names if hasattr(config, name)), None)
    if bins is None or hasattr(config, "conv_stride"):
        frames, shape = 320, (rows, 320 * max(LENGTHS))
    elif hasattr(config, "time_stride"):  # It is cut into patches, like an image.
        return {model.main_input_name: torch.randn(rows, config.max_length, bins)}
    elif hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        return {model.main_input_name: torch.randn(rows, bins, 2 * config.max_source_positions)}
    else:
        frames, shape = 8, (rows, 8 * max(LENGTHS), bins)
    mask = torch.arange(shape[1]) < frames * torch.tensor(LENGTHS)[:, None]
    sound = torch.randn(shape)
    sound[~mask] = 0
    return {model.main_input_name: sound, "attention_mask": mask.long()}


# A batch for each head that has a loss of its own, in order of preference.
_BATCHES: dict[str, Callable[[Any], dict[str, Tensor]]] = {
    "SPEECH_SEQ_2_SEQ": lambda model: {**_sound(model), **_targets(model)},
    "SEQ_TO_SEQ_CAUSAL_LM": lambda model: {**_tokens(model), **_targets(model)},
    "MASKED_LM": _masked_tokens,
    "CAUSAL_LM": _tokens,
    "IMAGE_CLASSIFICATION": lambda model: {**_images(model), **_classes()},
    "AUDIO_CLASSIFICATION": lambda model: {**_sound(model), **_classes()},
    "SEQUENCE_CLASSIFICATION": lambda model: {**_tokens(model), **_classes()},
    "CTC": lambda model: {**_sound(model), **_targets(model)},
    "SEMANTIC_SEGMENTATION": _segmented_images,
    "VIDEO_CLASSIFICATION": lambda model: {
        **_images(model, _size_of("num_frames", 1)),
        **_classes(),
    },
}
