"""PopTorch's own operations, for use inside `forward`. All of them also work on the host."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch

from .blocks import BeginBlock, Block, BlockFunction, removeBlocks
from .enums import MatMulSerializationMode
from .errors import located, module_getattr, not_emulated, refusal, require
from .tracer import active_tracer

__all__ = [
    "BeginBlock",
    "Block",
    "BlockFunction",
    "NameScope",
    "cond",
    "custom_op",
    "dynamic_slice",
    "dynamic_update",
    "identity_loss",
    "nop",
    "recomputationCheckpoint",
    "removeBlocks",
    "serializedMatMul",
    "set_available_memory",
]
__getattr__ = module_getattr("poptorch.ops")


def isRunningOnIpu() -> bool:
    return active_tracer() is not None


def _labelled(result: torch.Tensor, label: str) -> torch.Tensor:
    tracer = active_tracer()
    if tracer:
        tracer.rename(result, label)
    return result


def _check_tensor(value: object, function: str) -> None:
    if not isinstance(value, torch.Tensor):
        raise refusal(f"{function} takes a tensor, not {type(value).__name__}.")


def identity_loss(x: torch.Tensor, reduction: str) -> torch.Tensor:
    """Mark `x`, reduced by "sum", "mean" or "none", as the loss to differentiate."""
    reductions = {"sum": x.sum, "mean": x.mean, "none": x.clone}
    require(reduction in reductions, f"reduction is one of {list(reductions)}, not {reduction!r}.")
    return _labelled(reductions[reduction](), "identity_loss")  # type: ignore[operator]


def recomputationCheckpoint(*tensors: Any) -> Any:
    """Mark values that the backward pass keeps instead of recomputing.

    The emulator keeps every value, which gives what recomputing with the same masks gives.
    """
    if len(tensors) == 1 and isinstance(tensors[0], (list, tuple)):
        return type(tensors[0])(recomputationCheckpoint(*tensors[0]))
    if not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
        raise ValueError(located("recomputationCheckpoint takes only tensors."))
    kept = tuple(_labelled(tensor.clone(), "recomputation_checkpoint") for tensor in tensors)
    return kept[0] if len(kept) == 1 else kept


def nop(tensor: torch.Tensor) -> torch.Tensor:
    _check_tensor(tensor, "nop")
    return _labelled(tensor.clone(), "nop")


def set_available_memory(tensor: torch.Tensor, available_memory_proportion: float) -> torch.Tensor:
    _check_tensor(tensor, "set_available_memory")
    return _labelled(tensor.clone(), f"set_available_memory({available_memory_proportion})")


def serializedMatMul(
    lhs: torch.Tensor,
    rhs: torch.Tensor,
    mode: MatMulSerializationMode,
    factor: int = 0,
    keep_precision: bool = False,
) -> torch.Tensor:
    """A matrix product that the IPU computes in `factor` slices, to save memory."""
    require(isinstance(mode, MatMulSerializationMode), "Pass a MatMulSerializationMode.")
    require(isinstance(factor, int), "factor must be an integer.")
    require(isinstance(keep_precision, bool), "keep_precision must be True or False.")
    sliced = {
        MatMulSerializationMode.InputChannels: lhs.shape[-2:][0],
        MatMulSerializationMode.ReducingDim: lhs.shape[-1],
        MatMulSerializationMode.OutputChannels: rhs.shape[-1],
    }.get(mode, 0)
    if isRunningOnIpu() and factor and sliced % factor:
        raise refusal(f"A dimension of {sliced} cannot be serialised in {factor} equal slices.")
    return _labelled((lhs @ rhs).clone(), f"serialized({mode.value}, {factor}, {keep_precision})")


def dynamic_slice(
    tensor: torch.Tensor, dim: int, start: torch.Tensor, size: int, step: int
) -> torch.Tensor:
    """Take every `step`-th of `size` positions along `dim`, from one that a tensor holds."""
    _check_tensor(tensor, "dynamic_slice")
    positions = _positions(start, size, "dynamic_slice")
    if not isinstance(step, int) or step < 1:
        raise refusal(f"A slice's step is an integer of at least 1, not {step!r}.")
    if isRunningOnIpu() and tensor.shape[dim] % size:
        raise refusal(f"A dynamic slice's size ({size}) must be a factor of {tensor.shape[dim]}.")
    return tensor.index_select(dim, positions[::step])


def dynamic_update(
    input: torch.Tensor, src: torch.Tensor, dim: int, start: torch.Tensor, size: int
) -> torch.Tensor:
    """Return a copy of `input` that holds `src` along `dim`, from a position in a tensor."""
    _check_tensor(input, "dynamic_update")
    _check_tensor(src, "dynamic_update")
    positions = _positions(start, size, "dynamic_update")
    shape = list(input.shape)
    shape[dim] = size
    if (list(src.shape), src.dtype) != (shape, input.dtype):
        raise refusal(
            f"dynamic_update needs a source of {input.dtype} and shape {shape}, not "
            f"{src.dtype} and {list(src.shape)}."
        )
    along_dim = [1] * input.dim()
    along_dim[dim] = size
    return input.scatter(dim, positions.reshape(along_dim).expand(shape), src)


def _positions(start: torch.Tensor, size: int, function: str) -> torch.Tensor:
    _check_tensor(start, function)
    if (tracer := active_tracer()) and tracer.training:
        raise not_emulated(f"{function} in a training model")  # Graphcore's tests say it fails.
    if start.is_floating_point() or start.numel() != 1:
        raise refusal(f"{function} starts at one integer, not {start.dtype} {list(start.shape)}.")
    if not isinstance(size, int) or size < 1:
        raise refusal(f"A slice's size is an integer of at least 1, not {size!r}.")
    return start.reshape(1) + torch.arange(size)


def custom_op(
    inputs: Sequence[torch.Tensor],
    name: str,
    domain: str,
    domain_version: int,
    example_outputs: Sequence[torch.Tensor],
    attributes: dict[str, Any] | None = None,
) -> list[torch.Tensor]:
    """Run a C++ operation. Only FastGatherLastDim, which comes with PopTorch, is emulated."""
    if (domain, name, domain_version) != ("poptorch.custom_ops", "FastGatherLastDim", 1):
        raise not_emulated(f"The custom operation {domain}.{name}, version {domain_version},")
    if not isRunningOnIpu():  # On the host the SDK runs nothing.
        return [torch.zeros_like(example) for example in example_outputs]
    data, indices = inputs
    if (attributes or {}).get("axis", -1) not in (-1, data.dim() - 1):
        raise refusal("FastGatherLastDim gathers only along the last axis.")
    if data.shape[:-1] != indices.shape[:-1]:
        raise refusal("FastGatherLastDim's data and indices may differ only in their last axis.")
    return [data.gather(-1, indices)]


def cond(
    condition: torch.Tensor,
    then_body: Callable[..., Any],
    then_inps: list[torch.Tensor],
    else_body: Callable[..., Any],
    else_inps: list[torch.Tensor],
) -> list[torch.Tensor]:
    """Choose between two branches on the device. Inference only."""
    if not (isinstance(then_inps, list) and isinstance(else_inps, list)):
        raise ValueError(located("cond takes each branch's inputs as a list."))

    def branch(body: Callable[..., Any], inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        result = body(*inputs)
        return [result] if isinstance(result, torch.Tensor) else list(result)

    tracer = active_tracer()
    if not tracer:
        return branch(then_body, then_inps) if condition else branch(else_body, else_inps)
    if tracer.training:
        raise refusal("poptorch.cond works only in an inference model.")
    chosen, other = branch(then_body, then_inps), branch(else_body, else_inps)
    if [tensor.shape for tensor in chosen] != [tensor.shape for tensor in other]:
        raise refusal("The two branches of poptorch.cond must return the same shapes.")
    flag = condition.reshape(()).bool()
    return [torch.where(flag, first, second) for first, second in zip(chosen, other)]


class NameScope:
    """Names operations in the SDK's profiles, and so in the hash of its executable cache."""

    def __init__(self, name: str) -> None:
        require(isinstance(name, str), "A NameScope's name must be a string.")
        self.name = name

    def __enter__(self) -> None:
        tracer = active_tracer()
        self._first_node = len(tracer.graph.nodes) if tracer else 0

    def __exit__(self, type: Any, value: Any, traceback: Any) -> None:
        tracer = active_tracer()
        if tracer and len(tracer.graph.nodes) > self._first_node:
            tracer.graph.name_scopes.append(self.name)


class Attribute:
    """Labels operations for PopART. `__outline` keeps those that differ in it from sharing code."""

    def __init__(self, **kwargs: dict[str, str]) -> None:
        if others := sorted(kwargs.keys() - {"__outline"}):
            raise not_emulated(f"The attribute {others[0]}")
        self._label = repr(kwargs)

    def __enter__(self) -> None:
        if tracer := active_tracer():
            tracer.graph.name_scopes.append(self._label)

    def __exit__(self, type: Any, value: Any, traceback: Any) -> None:
        pass
