"""Runs a model's `forward` once, under the tracer, to get its Graph."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

import torch
from torch.overrides import TorchFunctionMode

from .arguments import Call, replace_tensors, tensors_in
from .errors import refusal
from .graph import Graph, leaves
from .strategies import PipelinedExecution, Placer
from .tracer import Tracer

_TO_HOST = {torch.Tensor.cpu, torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__array__}
_MOVES = {torch.Tensor.to, torch.Tensor.type_as}
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.Tensor.new_tensor}


class _HostAccess(TorchFunctionMode):
    """Catches the ways to a tensor's contents that go round the dispatcher."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func in _TO_HOST or (func is torch.Tensor.to and _names(args[1:], "cpu")):
            self._refuse_handles(args[0])
        if func in _MOVES and self._moves_to_device(args, kwargs):
            moved = args[0] if self._tracer.is_handle(args[0]) else self._tracer.constant(args[0])
            args = (moved, *("cpu" if _is_ipu(argument) else argument for argument in args[1:]))
        if func in _CONSTRUCTORS and args:
            data = args[-1]
            if isinstance(data, torch.Tensor):
                data = data if self._tracer.is_handle(data) else self._tracer.constant(data)
                return data.to(kwargs.get("dtype") or data.dtype, copy=True)
            self._refuse_handles(data)
        if func is torch.Tensor.__repr__ and self._tracer.is_handle(args[0]):
            return f"tensor(<unavailable>, size={tuple(args[0].shape)}, dtype={args[0].dtype})"
        if func == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()
        if _is_ipu(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return func(*args, **kwargs)

    def _moves_to_device(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """A handle's device reads as the CPU, so any `torch.device` stands for the IPU."""
        return any(
            self._tracer.is_handle(x) if isinstance(x, torch.Tensor) else _is_ipu(x)
            for x in (*args[1:], *kwargs.values())
        )

    def _refuse_handles(self, data: Any) -> None:
        if any(isinstance(x, torch.Tensor) and self._tracer.is_handle(x) for x in leaves(data)):
            raise refusal("A tensor cannot move to the host inside a model. Return it instead.")


def _is_ipu(device: Any) -> bool:
    return isinstance(device, torch.device) or (isinstance(device, str) and device[:3] == "ipu")


def _names(arguments: tuple[Any, ...], device: str) -> bool:
    return any(isinstance(argument, str) and argument == device for argument in arguments)


def host_variables(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the parameters and buffers. A shared one goes by the first of its names."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def _check_shared_buffers(model: torch.nn.Module) -> None:
    """The SDK restores only parameters' ties, and raises KeyError for those of buffers."""
    saved = model.state_dict(keep_vars=True)
    seen: dict[int, torch.nn.Module] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, buffer in module.named_buffers(path, recurse=False):
            if id(buffer) in seen and (name in saved or seen[id(buffer)] is not module):
                raise refusal(f"The buffer {name} is shared. Give each module its own copy.")
            seen[id(buffer)] = module


@contextlib.contextmanager
def _substituted(model: torch.nn.Module, handles: dict[int, torch.Tensor]) -> Iterator[None]:
    """Put handles in place of the model's parameters and buffers."""
    slots: list[tuple[Any, str, torch.Tensor]] = [
        (table, key, tensor)
        for module in model.modules()
        for table in (module._parameters, module._buffers)
        for key, tensor in table.items()
        if tensor is not None
    ]
    for table, key, tensor in slots:
        table[key] = handles[id(tensor)]
    try:
        yield
        for table, key, tensor in slots:
            if table.get(key) is not handles[id(tensor)]:
                raise refusal(f"forward reassigns or removes {key}. Use self.{key}.copy_(...).")
    finally:
        for table, key, tensor in slots:
            table[key] = tensor


@contextlib.contextmanager
def _unvalidated_distributions() -> Iterator[None]:
    """torch.distributions checks its arguments by reading them, so PopTorch turns that off."""
    distribution = torch.distributions.Distribution
    before = distribution._validate_args
    distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        distribution.set_default_validate_args(before)


def capture(
    model: torch.nn.Module, call: Call, strategy: PipelinedExecution, training: bool
) -> tuple[Graph, OutputLayout]:
    """Trace one micro-batch. Later calls replay the graph, and never run the Python again."""
    tracer = Tracer(Placer(strategy), training)
    graph = tracer.graph
    _check_shared_buffers(model)
    variables = host_variables(model)
    for tensor in (*tensors_in(call), *variables.values()):
        if not tensor.numel():
            raise refusal(f"Zero-sized tensors are unsupported (got shape {list(tensor.shape)}).")
    graph.trainable = [name for name, tensor in variables.items() if tensor.requires_grad]
    with torch.random.fork_rng(devices=[]), torch.inference_mode(), torch.enable_grad():
        inputs = [tracer.declare(tensor) for tensor in tensors_in(call)]
        graph.inputs = [tracer.number_of(handle) for handle in inputs]
        handles = {}
        for name, tensor in variables.items():
            # PopART's variables are floats, so any other parameter or buffer is compiled in.
            is_variable = tensor.is_floating_point()
            handle = tracer.declare(tensor) if is_variable else tracer.constant(tensor)
            if is_variable:
                graph.variables[name] = tracer.number_of(handle)
            if isinstance(tensor, torch.nn.Parameter):
                handle = torch.nn.Parameter(handle, tensor.requires_grad)
            handles[id(tensor)] = handle

        args, kwargs = replace_tensors(call, inputs)
        with _substituted(model, handles), _unvalidated_distributions():  # noqa: SIM117
            with _HostAccess(tracer), tracer.recording():
                result = model(*args, **kwargs)

        returned = tensors_in(result)
        graph.outputs = [tracer.number_of(t) for t in returned if tracer.is_handle(t)]
        starts = [*graph.inputs, *graph.variables.values()]
        uploaded = [handles[id(variables[name])] for name in graph.variables]
        ends = [tracer.number_of(handle) for handle in (*inputs, *uploaded)]
        graph.overwritten = {start: end for start, end in zip(starts, ends) if start != end}
        host_outputs = [None if tracer.is_handle(tensor) else tensor for tensor in returned]
    graph.forward_stages = tracer.placer.forward_stages
    graph.prune()
    # Autograd cannot save tensors that were made in inference mode.
    graph.constants = {number: tensor.clone() for number, tensor in graph.constants.items()}
    return graph, OutputLayout(result, host_outputs)


class OutputLayout:
    """The shape of what `forward` returned. Whatever was not on the device stays as it was."""

    def __init__(self, result: Any, host_outputs: list[torch.Tensor | None]) -> None:
        self._result, self._host_outputs = result, host_outputs

    def fill(self, outputs: list[torch.Tensor]) -> Any:
        remaining = iter(outputs)
        tensors = [next(remaining) if fixed is None else fixed for fixed in self._host_outputs]
        return replace_tensors(self._result, tensors)
