"""Which operator calls PopTorch compiles, and what they compute on an IPU."""

from __future__ import annotations

from typing import Any, Callable, Dict

import torch

from .aten_names import SUPPORTED
from .errors import not_emulated, refusal

aten = torch.ops.aten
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
MATRIX_PRODUCTS = frozenset(
    {"addmm", "baddbmm", "bmm", "conv2d", "convolution", "einsum", "linear", "matmul", "mm"}
)
# Their result has the type of their input, whatever the type of their weights.
TYPED_BY_INPUT = frozenset(
    {"batch_norm", "conv2d", "convolution", "group_norm", "instance_norm", "layer_norm", "linear"}
)
_CLASS_LOSSES = ("cross_entropy_loss", "nll_loss_nd")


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
    if problem:
        raise refusal(f"Unsupported op: PopTorch cannot compile aten::{name} with {problem}.")
    if any(formal.is_out for formal in op._schema.arguments):
        raise not_emulated(f"The out= argument of aten::{name}")
    if name == "instance_norm" and given["use_input_stats"] and given["running_mean"] is not None:
        raise not_emulated("Training an instance norm that tracks running statistics")


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags or "dropout" in base_name(op)


def stays_on_host(op: Any) -> bool:
    """Say whether `op`, given only host tensors, just runs once while the model is traced."""
    return base_name(op) != "lift_fresh" and not is_random(op)


def kernel_for(op: Any) -> Callable[..., Any]:
    """Return a function that computes what the IPU does, and changes none of its arguments."""
    name = base_name(op)
    if writes_in_place(op):
        return lambda target, *args, **kwargs: op(target.clone(), *args, **kwargs)
    if name in _CLASS_LOSSES:
        return lambda *args, **kwargs: _class_loss(op, named_arguments(op, args, kwargs))
    if "empty" in name:
        return lambda *args, **kwargs: op(*args, **kwargs).zero_()
    return _KERNELS.get(name, op)


def writes_in_place(op: Any) -> bool:
    alias = op._schema.arguments[0].alias_info if op._schema.arguments else None
    return alias is not None and alias.is_write


def returns_views(op: Any) -> bool:
    return any(result.alias_info is not None for result in op._schema.returns)


def _class_loss(op: Any, given: Arguments) -> torch.Tensor:
    """A mean over no labels is 0 on an IPU, where torch gives NaN."""
    mean, total = 1, 2
    if given["reduction"] != mean:
        return op(*given.values())
    labels = (given["target"] != given["ignore_index"]).sum()
    return op(*{**given, "reduction": total}.values()) / labels.clamp(min=1)


def _view(tensor: torch.Tensor, shape: Any) -> torch.Tensor:
    """An IPU tensor has no strides, so any view of the right size works."""
    if isinstance(shape, torch.dtype):
        raise refusal("Unsupported op: PopTorch cannot view a tensor as another dtype.")
    return tensor.reshape(shape)


def _batch_norm(x: Any, weight: Any, bias: Any, *rest: Any) -> tuple[torch.Tensor, ...]:
    """Return the output, then the new running statistics if there are any."""
    statistics = [None if old is None else old.clone() for old in rest[:2]]
    output = aten.batch_norm(x, weight, bias, *statistics, *rest[2:])
    return (output, *(new for new in statistics if new is not None))


_KERNELS: dict[str, Callable[..., Any]] = {
    "gelu": lambda x, approximate="none": aten.gelu(x, approximate="tanh"),
    "view": _view,
    "_unsafe_view": _view,
    "batch_norm": _batch_norm,
    "lift_fresh": torch.clone,
}
