"""From a stage to a list of torch operations with static shapes. Nothing here needs the SDK."""

from __future__ import annotations

import hashlib
import os
import traceback
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Iterable, Mapping, Sequence

import torch
from torch import Tensor, fx, nn

from ipu_lm.backends.custom import POPXL_RULES, SUBSTITUTES
from ipu_lm.backends.popxl.custom_rules import WholeModule, call_whole
from ipu_lm.core.errors import UserError

# What a stage takes from the one before and passes to the next. No argument can have these names.
PREVIOUS, RESULT = "previous stage", "stage result"

_TORCH = os.path.dirname(torch.__file__) + os.sep
_LIBRARIES = ("torch", "_operator", "builtins", "math")
_RECURRENT = (nn.RNNBase, nn.RNNCellBase)


@dataclass(frozen=True)
class Trace:
    """A stage in one mode. Its graph reads inputs, parameters and buffers with `get_attr`."""

    graph: fx.Graph
    attributes: Mapping[str, Tensor]  # the parameters and buffers read, by the stage's own names
    inputs: tuple[str, ...]  # PREVIOUS and the streams, as far as they are used

    @property
    def outputs(self) -> Mapping[str, Any]:
        """The node behind RESULT, or behind each output of a last stage."""
        return list(self.graph.nodes)[-1].args[0]

    def fingerprint(self) -> str:
        """Equal for stages that compute the same from their parameters, whatever their values."""
        code = [(node.op, node.target, node.args, node.kwargs) for node in self.graph.nodes]
        digest = hashlib.sha256(repr(code).encode())
        for name, tensor in self.attributes.items():
            digest.update(repr((name, tensor.shape, tensor.dtype, tensor.requires_grad)).encode())
            if not isinstance(tensor, nn.Parameter):
                digest.update(tensor.numpy().tobytes())
        return digest.hexdigest()


def trace_stage(
    name: str, stage: nn.Module, inputs: Sequence[str], outputs: Sequence[str] | None
) -> Trace:
    """Trace what leads to the named outputs of a last stage, or with None to a stage's result."""
    root, tracer = _Call(stage, inputs, outputs), _Tracer(name)
    try:
        graph = tracer.trace(root)
    except UserError:
        raise
    except Exception as error:
        place = _place(tracer.modules, traceback.walk_tb(error.__traceback__))
        raise refusal(place, f"this cannot be traced ({first_line(error)})") from error

    for node in reversed(list(graph.nodes)):
        _refuse_mutation(node)
        if not node.users and node.op != "output":
            graph.erase_node(node)

    attributes, used = {}, []
    for node in list(graph.nodes):
        if node.op == "get_attr":
            owner, _, field = node.target.rpartition(".")
            attributes[node.target] = getattr(root.get_submodule(owner), field)
        elif node.op == "call_function" and _is_input(node):
            node.op, node.target, node.args = "get_attr", node.args[1], ()
            used.append(node.target)
    return Trace(graph, attributes, tuple(used))


def own_name(attribute: str) -> str:
    """What the stage itself calls one of `Trace.attributes`."""
    return attribute.partition(".")[2]


def operation_name(node: fx.Node) -> str:
    """The key in the table of rules: `torch.add`, `Tensor.add` and `+` are all "add"."""
    if isinstance(node.target, str):
        return node.target
    module = getattr(node.target, "__module__", None) or "torch"
    name = node.target.__name__
    return name if module.partition(".")[0] in _LIBRARIES else f"{module}.{name}"


def refusal(place: str, reason: str, instead: str = "cpu or cuda") -> UserError:
    return UserError(
        f"{place}: the popxl back end cannot run this stage, as {reason}. Use --backend {instead}"
    )


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


class _Call(nn.Module):
    """Calls a stage as its Graph does, so that arguments with defaults keep them."""

    def __init__(
        self, stage: nn.Module, inputs: Sequence[str], outputs: Sequence[str] | None
    ) -> None:
        super().__init__()
        self.stage, self.inputs, self.outputs = stage, inputs, outputs

    def forward(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        named = {name: values[name] for name in self.inputs}
        first = [named.pop(PREVIOUS)] if PREVIOUS in named else []
        result = self.stage(*first, **named)
        if self.outputs is None:
            return {RESULT: result}
        return {name: result[name] for name in self.outputs}


class _Tracer(fx.Tracer):
    """Traces into every module, so `nn.Linear` and `F.linear` are the same single operation."""

    proxy_buffer_attributes = True

    def __init__(self, stage_name: str) -> None:
        super().__init__()
        self._stage_name = stage_name
        self._substitutes = dict(SUBSTITUTES["popxl"])
        self.modules = [stage_name]  # left as it was when an error is raised

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return False

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        path = self.path_of_module(m).replace("stage", self._stage_name, 1)
        self.modules.append(f"{path} ({type(m).__name__})")
        if type(m) in POPXL_RULES:
            names = (name for name, _ in (*m.named_parameters(), *m.named_buffers()))
            args = (WholeModule(m), {name: attrgetter(name)(m) for name in names}, *args)
            result = self.create_proxy("call_function", call_whole, args, kwargs)
        elif isinstance(m, _RECURRENT) and type(m) not in SUBSTITUTES["popxl"]:
            instead = "poptorch, cpu or cuda" if isinstance(m, nn.LSTM) else "cpu or cuda"
            raise refusal(self._here(), f"PopXL has no {type(m).__name__}", instead)
        else:
            result = forward(*args, **kwargs)
        self.modules.pop()
        return result

    def create_arg(self, a: Any) -> Any:
        return a if isinstance(a, WholeModule) else super().create_arg(a)

    def create_proxy(self, kind: str, target: Any, *details: Any, **named: Any) -> Any:
        name = target if kind == "call_method" else getattr(target, "__name__", None)
        if name not in self._substitutes:
            return super().create_proxy(kind, target, *details, **named)
        # Taken out meanwhile, so that a substitute can call the operation that it replaces.
        replacement, (args, kwargs) = self._substitutes.pop(name), details[:2]
        result = replacement(*args, **kwargs)
        self._substitutes[name] = replacement
        return result

    def to_bool(self, obj: fx.Proxy) -> bool:
        raise refusal(self._here(), "it branches on a tensor's data or shape (use torch.where)")

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        node.meta["place"] = self._here()
        return node

    def _here(self) -> str:
        return _place(self.modules, reversed(list(traceback.walk_stack(None))))


def _place(modules: Sequence[str], frames: Iterable[tuple[Any, int]]) -> str:
    """The innermost module, and the innermost line of the model's own source."""
    line, in_stage = "", False
    for frame, number in frames:
        file = frame.f_code.co_filename
        in_stage = in_stage or frame.f_code is _Call.forward.__code__
        if in_stage and file != __file__ and not file.startswith((_TORCH, "<frozen")):
            line = f" at {file}:{number}"
    return modules[-1] + line


def _is_input(node: fx.Node) -> bool:
    source = node.args[0] if node.args else None
    return isinstance(source, fx.Node) and source.op == "placeholder"


def _refuse_mutation(node: fx.Node) -> None:
    """A trace doesn't show that later readers see a write, so it would compute something else."""
    if node.op not in ("call_function", "call_method"):
        return
    name = operation_name(node)
    writes = name.endswith("_") and name not in ("and_", "or_", "not_")
    others_read = bool(node.kwargs.get("inplace")) and (
        not node.users or len(node.all_input_nodes[0].users) > 1
    )
    if writes or others_read or name == "setitem" or "out" in node.kwargs:
        raise refusal(node.meta["place"], f"`{name}` changes a tensor in place")
