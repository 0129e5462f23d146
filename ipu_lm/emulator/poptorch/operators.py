"""Which operator calls PopTorch compiles."""

from __future__ import annotations

from typing import Any, Dict

import torch

from .aten_names import SUPPORTED
from .errors import not_emulated, refusal

Arguments = Dict[str, Any]

# PopTorch's tracer deals with these itself, or torch 2.0.1 writes them with supported operators.
_REDUCIBLE = frozenset(
    {
        *("_to_copy", "alias", "lift_fresh", "fill", "zero", "scalar_tensor", "isinf"),
        *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"),
        *("rand_like", "randn_like", "randint_like", "unsafe_split"),
    }
)
# A current torch would write these with supported operators, but the SDK's torch may not.
_UNRELIABLE = {
    "scaled_dot_product_attention": "Write the attention out.",
    "repeat_interleave": "Use expand and reshape.",
    "rms_norm": "Write the normalisation out.",
}
# Supported, but they return their argument itself when there is nothing to do.
_CONVERSIONS = frozenset({"to", "type_as", "contiguous"})
_READS_A_VALUE = frozenset({"item", "_local_scalar_dense", "is_nonzero", "equal", "allclose"})

LOSSES = frozenset(
    {name for name in SUPPORTED if "loss" in name or "cross_entropy" in name}
    | {"kl_div", "identity_loss"}
)
# Their result has the type of their input, whatever the type of their weights.
TYPED_BY_INPUT = frozenset(
    {"batch_norm", "conv2d", "convolution", "group_norm", "instance_norm", "layer_norm", "linear"}
)


def base_name(op: Any) -> str:
    """Return the operator's name, without the mark of an in-place variant."""
    name = op._schema.name.partition("::")[2]
    if name in SUPPORTED:
        return name
    if name.startswith("__i"):
        return "__" + name[3:]
    return name if name.endswith("__") else name.rstrip("_")


def named_arguments(op: Any, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    formals = op._schema.arguments
    defaults = {formal.name: formal.default_value for formal in formals}
    return {**defaults, **{formal.name: arg for formal, arg in zip(formals, args)}, **kwargs}


def is_primitive(op: Any, constant: bool) -> bool:
    """Say whether PopTorch compiles `op` as it stands (True) or by its parts (False), or raise."""
    name = base_name(op)
    if name in _READS_A_VALUE:
        raise refusal(
            "A tensor's value cannot be read inside a model (.item(), or a tensor used as a "
            "number or in an `if`): the forward pass runs once, before there are any values."
        )
    known = name in SUPPORTED or name in _REDUCIBLE or (name == "triu" and constant)
    if known and name not in _CONVERSIONS and op._schema.name.startswith("aten::"):
        return True
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    if name in _UNRELIABLE or not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
        advice = _UNRELIABLE.get(name, "")
        raise refusal(
            f"Unsupported op: PopTorch cannot compile {op._schema.name}. {advice}".strip()
        )
    return False


def check_arguments(op: Any, given: Arguments) -> None:
    """Refuse the arguments that a supported operator does not take on an IPU."""
    name = base_name(op)
    problem = None
    if name in ("embedding", "embedding_bag") and (given["sparse"] or given["scale_grad_by_freq"]):
        problem = "sparse or scale_grad_by_freq"
    elif name == "lstm" and "batch_sizes" in given:
        problem = "a packed sequence"
    elif name == "lstm" and (given["num_layers"] != 1 or given["bidirectional"]):
        problem = "more than one layer or direction"
    elif name == "lstm" and (given["dropout"] or not given["has_biases"]):
        problem = "dropout, or without biases"
    elif name.startswith(("cross_entropy", "nll_loss")) and given["weight"] is not None:
        problem = "class weights"
    elif name == "cross_entropy_loss" and given["label_smoothing"]:
        problem = "label_smoothing"
    elif name == "cross_entropy_loss" and given["target"].is_floating_point():
        problem = "probabilities as targets"
    elif name == "one_hot" and given["num_classes"] == -1:
        problem = "no num_classes"
    elif name == "where" and "other" not in given:
        problem = "one argument, because the result's shape would depend on the data"
    elif name == "index" and any(map(_is_mask, given["indices"])):
        problem = "a boolean mask, because the result's shape would depend on the data"
    elif name == "div" and given.get("rounding_mode") and _divides_floats(given):
        problem = "a rounding_mode on floats, which it would ignore"
    elif name.endswith("_norm") and (given.get("weight") is None) != (given.get("bias") is None):
        problem = "only one of a weight and a bias"
    elif "pool" in name or "conv" in name or name.startswith("upsample"):
        problem = _field_problem(name, given)
    if problem:
        raise refusal(f"Unsupported op: PopTorch cannot compile aten::{name} with {problem}.")
    if any(formal.is_out for formal in op._schema.arguments):
        raise not_emulated(f"The out= argument of aten::{name}")
    if name == "instance_norm" and given["use_input_stats"] and given["running_mean"] is not None:
        raise not_emulated("Training an instance norm that tracks running statistics")


def _field_problem(name: str, given: Arguments) -> str | None:
    """Say what an operator that slides over an image or a signal cannot do, if anything."""
    dilated = any(step != 1 for step in given.get("dilation") or ())
    if dilated and (name.startswith("max_pool") or given.get("transposed")):
        return "dilation"
    if given.get("divisor_override"):
        return "divisor_override"
    if name == "upsample_bicubic2d" and given["align_corners"]:
        return "align_corners"
    if not name.startswith(("adaptive", "upsample_bilinear")):
        return None
    field = given["self" if "self" in given else "input"].shape[::-1]
    sizes = list(zip(field, (given["output_size"] or [])[::-1]))
    if name.startswith("adaptive"):
        return "an output size that does not divide" if any(a % b for a, b in sizes) else None
    factors = set(given.get("scale_factors") or [after / before for before, after in sizes])
    return "two different factors" if len(factors) > 1 else None


def _divides_floats(given: Arguments) -> bool:
    operands = (given["self"], given["other"])
    return any(
        x.is_floating_point() if torch.is_tensor(x) else isinstance(x, float) for x in operands
    )


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags or "dropout" in base_name(op)


def stays_on_host(op: Any) -> bool:
    """Say whether `op`, given only host tensors, just runs once while the model is traced."""
    return base_name(op) != "lift_fresh" and not is_random(op)


def writes_in_place(op: Any) -> bool:
    alias = op._schema.arguments[0].alias_info if op._schema.arguments else None
    return alias is not None and alias.is_write


def returns_views(op: Any) -> bool:
    return any(result.alias_info is not None for result in op._schema.returns)
