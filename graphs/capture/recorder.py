"""Records the operations that a real forward pass runs."""

from __future__ import annotations

import dataclasses
import operator
import re
import sys
import traceback
import warnings
from contextlib import contextmanager
from typing import Any, Callable, Collection, Iterator, Mapping

import torch
from torch import Tensor, nn

from graphs.capture import aliases, watching
from graphs.capture.aliases import Alias, Memory
from graphs.capture.recording import (
    Branch,
    CaptureError,
    Node,
    Recording,
    ancestors,
    leaves,
    map_leaves,
)
from graphs.capture.stand_ins import run_operation

aten = torch.ops.aten

# These read only the shape and type of their tensor.
_FACTORY = re.compile(r"(new_)?(zeros|ones|full|empty)(_like|_strided)?")
_FUNCTIONAL_FORMS = {
    "bernoulli_.float": aten.bernoulli.p,
    "normal_.default": aten.normal_functional.default,
    "_index_put_impl_.default": aten._index_put_impl.default,
}
_RESHAPES = ("view.default", "_unsafe_view.default", "_reshape_alias.default")
_EXPORTS = ("tolist", "numpy", "__array__")


def record(
    function: Callable[..., Any],
    inputs: Mapping[str, Tensor],
    module: nn.Module | None = None,
    *,
    name: str = "",
    whole_functions: Collection[str] = (),
    whole_module: Callable[[nn.Module], bool] = lambda module: False,
    branches: Mapping[str, bool] | None = None,
) -> Recording:
    """Record `function(**inputs)`, which may use the parameters and buffers of `module`.

    Inputs and parameters are there for their shapes, since products of them are not computed.
    Torch functions of the names in `whole_functions`, and modules that `whole_module` accepts,
    become one node each. Places start with `name`.

    A branch on data is refused, unless it makes no difference. With `branches`, it is allowed and
    listed, and where its line is a key, it goes the way given.
    """

    def run(forced: Mapping[str, bool]) -> Recording:
        recorder = _Recorder(module or nn.Module(), name, whole_functions, whole_module, forced)
        return recorder.run(function, inputs)

    recording = run(branches or {})
    if branches is None:
        for branch in recording.branches:
            if branch_matters(recording, branch, run):
                raise branch_error(branch)
    return recording


def branch_matters(
    recording: Recording, branch: Branch, run: Callable[[Mapping[str, bool]], Recording]
) -> bool:
    """Whether a branch's other side computes something else, and doesn't just warn or check."""
    taken = {other.line: other.taken for other in recording.branches}
    try:
        return (
            run({**taken, branch.line: not branch.taken}).fingerprint() != recording.fingerprint()
        )
    except CaptureError as error:
        return not isinstance(error.__cause__, (AssertionError, ValueError))


def branch_error(branch: Branch) -> CaptureError:
    return CaptureError(branch.place, "it branches on a tensor's data (use torch.where)")


class _Recorder:
    """The state of one recording: its nodes so far, and the alias of each live tensor."""

    def __init__(
        self,
        root: nn.Module,
        name: str,
        whole_functions: Collection[str],
        whole_module: Callable[[nn.Module], bool],
        forced: Mapping[str, bool],
    ) -> None:
        # one_hot reads its input only to check it.
        self._whole_functions = {"one_hot", *whole_functions}
        self._whole_module, self._forced = whole_module, forced
        self._paths = {module: path for path, module in root.named_modules(prefix=name)}
        self._modules = [name or "the model"]  # left as it was when an error is raised
        self._nodes: list[Node] = []
        self._branches: dict[str, Branch] = {}
        self._aliases: dict[int, Alias] = {}
        self._inside: Node | None = None  # the whole call that is running
        self._frame = sys._getframe()
        for kind, named in ("parameter", root.named_parameters()), ("buffer", root.named_buffers()):
            for own_name, tensor in named:
                self._add_source(kind, own_name, tensor, owner=f"its {kind} {own_name!r}")

    def run(self, function: Callable[..., Any], inputs: Mapping[str, Tensor]) -> Recording:
        self._frame = sys._getframe()
        python_state = watching.python_random_state()
        with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            own = {name: tensor.clone() for name, tensor in inputs.items()}
            for name, tensor in own.items():
                self._add_source("input", name, tensor)
            with torch.random.fork_rng(devices=[]), self._explaining():
                modules = watching.module_calls(self._on_module)
                functions = watching.FunctionCalls(self._on_function)
                with modules, functions, watching.OperationCalls(self._on_operation):
                    result = function(**own)
                outputs = map_leaves(self._read, result, Tensor)
        self._aliases.clear()  # Every layer's result would wait for the garbage collector.
        if watching.python_random_state() != python_state:
            raise CaptureError(self._modules[0], watching.DRAWS_IN_PYTHON)
        return Recording.of(self._nodes, outputs, list(self._branches.values()))

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except CaptureError:
            raise
        except Exception as error:
            line = watching.source_line(reversed(list(traceback.walk_tb(error.__traceback__))))
            reason = str(error).strip().partition("\n")[0]
            if not isinstance(error, aliases.UnsupportedWrite):
                reason = f"it fails on example rows ({type(error).__name__}: {reason})"
            raise CaptureError(self._place(line), reason) from error

    def _on_module(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self._inside:
            return watching.call_module(module, args, kwargs)
        self._modules.append(f"{self._paths.get(module, '')} ({type(module).__name__})".lstrip())
        if module in self._paths and self._whole_module(module):
            result = self._call_whole(module, args, kwargs)
        else:
            result = watching.call_module(module, args, kwargs)
        self._modules.pop()
        return result

    def _on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(function, "__name__", "")
        if self._inside or hasattr(function, "overloadpacket"):
            return function(*args, **kwargs)
        if name in self._whole_functions:
            return self._call_whole(function, args, kwargs)
        if name == "register_hook":
            raise self._refusal("it registers a gradient hook")
        if name in _EXPORTS and self._read(args[0]).varies:
            raise self._refusal(f"it reads a tensor's data with `{name}`")
        return function(*args, **kwargs)

    def _on_operation(self, operation: Any, args: Any, kwargs: Any) -> Any:
        if self._inside:
            return run_operation(operation, args, kwargs, self._inside.varies)
        if torch._C._current_graph_task_id() != -1:
            raise self._refusal("it takes a gradient inside its forward pass")
        with torch._C.DisableTorchFunction():
            if operation._schema.is_mutable:
                return self._write(operation, args, kwargs)
            return self._compute(operation, args, kwargs)

    def _compute(self, operation: Any, args: Any, kwargs: Any) -> Any:
        name = operation.overloadpacket.__name__
        if _FACTORY.fullmatch(name) or name == "lift_fresh":
            result = operation(*args, **kwargs)
            self._add_source("constant", None, result.zero_() if "empty" in name else result)
            return result
        if name == "detach" and not (source := self._read(args[0])).requires_grad:
            result, parent = operation(*args), self._alias(args[0])
            view = aten.alias.default, ()
            return self._add_alias(
                result, Alias(result, source, parent.memory, parent, view)
            ).tensor
        node = self._call_node(operation, args, kwargs)
        if node.varies and _has_shape_from_data(node):
            raise self._refusal(f"the shape of `{name}` depends on a tensor's data")
        result = run_operation(operation, args, kwargs, node.varies)
        if not leaves(result, Tensor):
            return self._branch(node, result) if node.varies and result is not None else result
        if operation.__name__ in _RESHAPES or _only_restrides(operation, args, result):
            # A view fails on other strides, which a replay may well have.
            node.target, node.args = aten.reshape.default, (node.args[0], list(result.shape))
        elif name == "as_strided" and node.varies:
            raise self._refusal("`as_strided` depends on how a tensor lies in memory")
        is_view = operation._schema.returns[0].alias_info is not None or "unsafe_" in name
        self._finish(node, result, self._alias(args[0]) if is_view else None)
        return result

    def _write(self, operation: Any, args: Any, kwargs: Any) -> Any:
        name, tensor = operation.overloadpacket.__name__, args[0]
        functional = _FUNCTIONAL_FORMS.get(operation.__name__) or getattr(
            getattr(aten, name[:-1], None), operation._overloadname, None
        )
        if not name.endswith("_") or functional is None or not isinstance(tensor, Tensor):
            raise self._refusal(f"`{name}` changes a tensor in place")
        alias = self._alias(tensor)
        if torch.Tag.inplace_view in operation.tags:  # such as squeeze_
            alias.tensor = tensor.detach()  # which keeps the old shape
            view = self._alias(self._compute(functional, args, kwargs))
            self._aliases[id(tensor)] = dataclasses.replace(view, tensor=tensor)
            return operation(*args, **kwargs)
        chain = aliases.prepare_write(alias, self._tracks_gradients(), self._emit)
        if name in ("copy_", "fill_", "zero_"):
            result = args[1] if len(args) > 1 else 0
            if not isinstance(result, Tensor):
                result = self._compute(aten.full_like.default, (tensor, result), {})
        elif functional is aten.bernoulli.p and len(args) == 1:  # which has no default
            result = self._compute(functional, (tensor, 0.5), kwargs)
        else:
            result = self._compute(functional, args, kwargs)
        if result.dtype != tensor.dtype:
            result = self._compute(aten._to_copy.default, (result,), {"dtype": tensor.dtype})
        if result.shape != tensor.shape:
            result = self._compute(aten.expand.default, (result, list(tensor.shape)), {})
        value = self._read(result)
        if value.requires_grad and not self._tracks_gradients():
            value = self._emit(aten.detach.default, (value,), result)
        tensor.copy_(result)
        aliases.finish_write(chain, value, self._emit)
        return tensor

    def _call_whole(self, target: Any, args: Any, kwargs: Any) -> Any:
        is_module = isinstance(target, nn.Module)
        with self._unrecorded():
            node = self._call_node(target, args, kwargs)
            given = {id(tensor): tensor for tensor in leaves((args, kwargs), Tensor)}
            versions = {key: tensor._version for key, tensor in given.items()}
            before = {key: self._read(tensor) for key, tensor in given.items()}
            random_state = torch.get_rng_state()
            self._inside = node
            run = watching.call_module if is_module else lambda f, a, k: f(*a, **k)
            result = run(target, args, kwargs)
            if not torch.equal(random_state, torch.get_rng_state()):
                node.depends |= {"random"}
            written = [key for key in given if given[key]._version != versions[key]]
            unchanged = not written and all(id(each) in given for each in leaves(result, Tensor))
            if unchanged and not is_module:
                return result  # as from dropout that is off
            node.overwrites = tuple(before[key] for key in written)
            # New objects, so that no activation is kept and each result has an alias of its own.
            own = map_leaves(Tensor.detach if is_module else aten.alias.default, result, Tensor)
            self._finish(node, own, None)
            for old, new in zip(leaves(result, Tensor), leaves(own, Tensor)):
                self._relate(old, new, given, written)
            for key in written:
                self._aliases[key].memory.writes += 1
        return own

    def _relate(
        self, old: Tensor, new: Tensor, given: Mapping[int, Tensor], written: list[int]
    ) -> None:
        """Note that a result of a whole call shares its memory with an argument, if it does."""
        alias = self._aliases[id(new)]
        if id(old) in written:
            written.remove(id(old))
            chain = aliases.prepare_write(self._alias(old), self._tracks_gradients(), self._emit)
            aliases.finish_write(chain, alias.node, self._emit)
        for key, tensor in given.items():
            if key not in written and _address(tensor) == _address(new):
                alias.parent = self._aliases[key]
                alias.memory, alias.writes = alias.parent.memory, alias.parent.memory.writes
                alias.view = (aten.alias.default, ()) if tensor is old else alias.view

    @contextmanager
    def _unrecorded(self) -> Iterator[None]:
        self._inside = Node("call")
        try:
            yield
        finally:
            self._inside = None

    def _branch(self, node: Node, value: Any) -> Any:
        if not isinstance(value, bool):
            raise self._refusal("it reads a number from a tensor's data")
        if _is_never_true(node):
            return False
        if "random" in node.depends and not node.depends & {"input", "parameter"}:
            raise self._refusal("it branches on a random number, as LayerDrop does (turn that off)")
        line = self._line()
        reads = {each.target for each in ancestors([node]) if each.kind not in ("call", "constant")}
        branch = Branch(node.place, line, self._forced.get(line, value), frozenset(reads))
        if self._branches.setdefault(line, branch).taken != branch.taken:
            raise branch_error(branch)
        return branch.taken

    def _call_node(self, target: Any, args: Any, kwargs: Any) -> Node:
        args, kwargs = map_leaves(self._read, (tuple(args), kwargs), Tensor)
        node = Node("call", target, args, kwargs, place=self._place(self._line()))
        if isinstance(target, nn.Module):
            named = (*target.named_parameters(), *target.named_buffers())
            node.state = {name: self._read(tensor) for name, tensor in named}
        _inherit(node)
        if torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()):
            node.depends |= {"random"}
        return node

    def _finish(self, node: Node, result: Any, parent: Alias | None) -> None:
        """Add a call that has run, and give each of its results an alias."""
        tensors = leaves(result, Tensor)
        if not isinstance(result, Tensor):
            self._nodes.append(node)
        untracked, operation, args = not self._tracks_gradients(), node.target, node.args
        for index, tensor in enumerate(tensors):
            item = node
            if tensor is not result:
                item = _inherit(Node("call", operator.getitem, (node, index), place=node.place))
            self._add(item, tensor)
            if untracked and item.requires_grad:
                item = self._emit(aten.detach.default, (item,), tensor)
            alias = Alias(tensor, item, parent.memory if parent else Memory(), parent)
            if parent:
                alias.view = aliases.view_of(operation, args, tensors, index)
                alias.detached = item.target is aten.detach.default
            self._add_alias(tensor, alias)

    def _emit(self, operation: Any, args: tuple[Any, ...], like: Tensor) -> Node:
        node = _inherit(Node("call", operation, args, place=self._place(self._line())))
        return self._add(node, like if node.varies else like.clone())

    def _add(self, node: Node, tensor: Tensor) -> Node:
        node.shape, node.dtype = tuple(tensor.shape), tensor.dtype
        differentiable = tensor.is_floating_point() and node.target is not aten.detach.default
        node.requires_grad &= differentiable
        if not node.varies:
            node.value = tensor
        if not node.depends and not isinstance(node.target, nn.Module):
            node.kind, node.target, node.args, node.kwargs = "constant", None, (), {}
        self._nodes.append(node)
        return node

    def _add_source(self, kind: str, name: str | None, tensor: Tensor, owner: str = "") -> Alias:
        depends = frozenset({kind} - {"constant"})
        node = Node(kind, name, requires_grad=tensor.requires_grad, depends=depends)
        node.place = self._modules[-1]
        return self._add_alias(tensor, Alias(tensor, self._add(node, tensor), Memory(owner)))

    def _add_alias(self, tensor: Tensor, alias: Alias) -> Alias:
        alias.writes = alias.memory.writes
        if alias.node.value is not None:
            alias.memory.known.append(alias.node)
        self._aliases[id(tensor)] = alias
        return alias

    def _alias(self, tensor: Tensor) -> Alias:
        if id(tensor) in self._aliases:
            return self._aliases[id(tensor)]
        if tensor.requires_grad:
            raise self._refusal("it uses a trainable tensor that is none of its parameters")
        for alias in self._aliases.values():
            if alias.node.varies and tensor.numel() and _address(alias.tensor) == _address(tensor):
                raise self._refusal("it makes a tensor from another's memory")
        return self._add_source("constant", None, tensor, owner="a tensor that it keeps")

    def _read(self, tensor: Tensor) -> Node:
        return aliases.read(self._alias(tensor), self._emit)

    def _tracks_gradients(self) -> bool:
        """Whether the current call passes gradients: autograd is on, or it is in a custom Function.

        A custom Function is taken to have its forward pass's gradient, which callers check.
        """
        frames = watching.frames_above(self._frame)
        return torch.is_grad_enabled() or watching.in_custom_function(frames)

    def _line(self) -> str:
        return watching.source_line(watching.frames_above(self._frame))

    def _place(self, line: str) -> str:
        return f"{self._modules[-1]} at {line}" if line else self._modules[-1]

    def _refusal(self, reason: str) -> CaptureError:
        return CaptureError(self._place(self._line()), reason)


def _inherit(node: Node) -> Node:
    sources = node.sources
    node.depends = frozenset().union(*(source.depends for source in sources))
    node.requires_grad = any(source.requires_grad for source in sources)
    return node


def _has_shape_from_data(node: Node) -> bool:
    if node.name == "index":
        masks = (index for index in node.args[1] if index and index.dtype == torch.bool)
        return any(mask.varies for mask in masks)
    return torch.Tag.dynamic_output_shape in node.target.tags


def _only_restrides(operation: Any, args: Any, result: Any) -> bool:
    if operation is not aten.as_strided.default or result.shape != args[0].shape:
        return False
    strides = zip(result.shape, result.stride(), args[0].stride())
    same_start = result.storage_offset() == args[0].storage_offset()
    return same_start and all(size == 1 or new == old for size, new, old in strides)


def _is_never_true(read: Node) -> bool:
    """Whether a condition can be taken as false: LayerDrop at a rate of 0, or an overflow check.

    A step that overflows is skipped anyway.
    """
    test = read.args[0]
    if test.name == "any":
        test = test.args[0]
        return test.name in ("isinf", "isnan")
    return test.name == "lt" and test.args[0].name == "rand" and test.args[1] == 0


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
