"""Finds the layers that a module reaches through functions, which `deepcopy` doesn't follow."""

from __future__ import annotations

import copy
import dis
import functools
import types
from contextlib import suppress
from typing import Any, Collection, Iterator, Mapping

from torch import Tensor, nn

BORROWED = "borrowed parameter "
# Their functions name no layer of a user's, except in a closure.
_LIBRARIES = ("torch", "transformers", "numpy", "graphs", "ipu_lm")
# A longer list or dict is data.
_MOST_ITEMS = 1000


def borrow_parameters(stage: nn.Module, known: Collection[int]) -> None:
    """Give a stage the parameters with `known` ids that it reaches, so that back ends load them."""
    own = {id(parameter) for parameter in stage.parameters()}
    for parameter in _reached_parameters(stage):
        if id(parameter) in known and id(parameter) not in own:
            stage._parameters[f"{BORROWED}{len(own)}"] = parameter
            own.add(id(parameter))


def _reached_parameters(stage: nn.Module) -> list[nn.Parameter]:
    """The parameters of layers that a stage's hooks, lambdas and methods refer to."""
    found, seen, own = [], set(), set(stage.modules())
    layers = []
    attributes: set[str] = set()
    pending = [value for module in stage.modules() for value in _functions(module).values()]
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, nn.Parameter):
            found.append(value)
        elif isinstance(value, nn.Module):
            layers.append(value)
        elif isinstance(value, types.FunctionType) and not _is_library(value):
            attributes.update(value.__code__.co_names)
        pending += _contents(value).values()
    while layers:
        if own.isdisjoint((layer := layers.pop()).modules()):
            found += layer.parameters()
        else:  # Of a parent, such as the whole model, only the parts that a function names count.
            found += [each for n, each in layer.named_parameters(recurse=False) if n in attributes]
            layers += [each for name, each in layer.named_children() if name in attributes]
    return found


def redirect_functions(model: nn.Module, copies: Mapping[int, Any]) -> None:
    """Make a copied model's functions refer to the `copies`, which are by the originals' ids."""
    done: dict[int, Any] = {}

    def redirect(value: Any) -> Any:
        if isinstance(value, (nn.Module, Tensor)):
            return copies.get(id(value), value)
        if id(value) not in done:
            done[id(value)] = value  # for a function that refers to itself
            old = _contents(value)
            changed = {key: new for key in old if (new := redirect(old[key])) is not old[key]}
            done[id(value)] = _rebuilt(value, changed) if changed else value
        return done[id(value)]

    for module in model.modules():
        for name, value in _functions(module).items():
            if (new := redirect(value)) is not value:
                is_method = name not in vars(module)
                vars(module)[name] = types.MethodType(new, module) if is_method else new


def _functions(module: nn.Module) -> dict[str, Any]:
    """The attributes and methods of a module that may be or hold functions."""
    attributes = {
        name: value
        for name, value in vars(module).items()
        if name not in ("_modules", "_parameters", "_buffers") and _contents(value)
    }
    methods = _own_methods(type(module))  # type: ignore[arg-type]
    return {**{name: methods[name] for name in methods.keys() - vars(module).keys()}, **attributes}


@functools.lru_cache(256)
def _own_methods(kind: type) -> dict[str, Any]:
    members = {name: value for base in reversed(kind.__mro__) for name, value in vars(base).items()}
    return {
        name: value
        for name, value in members.items()
        if isinstance(value, types.FunctionType) and not name.startswith("__")
        if not _is_library(value)
    }


def _is_library(function: types.FunctionType) -> bool:
    return function.__globals__.get("__name__", "").partition(".")[0] in _LIBRARIES


def _contents(value: Any) -> dict[Any, Any]:
    """What a function or a container refers to, under keys that `_rebuilt` understands."""
    if type(value) in (list, tuple) or isinstance(value, dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return dict(items) if len(value) <= _MOST_ITEMS else {}
    if isinstance(value, types.MethodType):
        return {"function": value.__func__, "owner": value.__self__}
    if isinstance(value, functools.partial):
        return {"function": value.func, "args": value.args, "keywords": value.keywords}
    if not isinstance(value, types.FunctionType):
        return {}
    scope: dict[Any, Any] = {("defaults",): value.__defaults__, ("keywords",): value.__kwdefaults__}
    for index, cell in enumerate(value.__closure__ or ()):
        with suppress(ValueError):  # The variable has no value yet.
            scope[index] = cell.cell_contents
    for name in () if _is_library(value) else _global_names(value.__code__):
        scope[name] = value.__globals__.get(name)
    return scope


def _rebuilt(value: Any, changed: Mapping[Any, Any]) -> Any:
    contents = {**_contents(value), **changed}
    if isinstance(value, dict):
        rebuilt = copy.copy(value)
        rebuilt.update(changed)
        return rebuilt
    if isinstance(value, (list, tuple)):
        return type(value)(contents.values())
    if isinstance(value, types.MethodType):
        return types.MethodType(contents["function"], contents["owner"])
    if isinstance(value, functools.partial):
        return functools.partial(contents["function"], *contents["args"], **contents["keywords"])
    names = {name: new for name, new in changed.items() if isinstance(name, str)}
    cells = tuple(
        types.CellType(changed[index]) if index in changed else cell
        for index, cell in enumerate(value.__closure__ or ())
    )
    scope = {**value.__globals__, **names} if names else value.__globals__
    function = types.FunctionType(value.__code__, scope, None, contents["defaults",], cells)
    function.__kwdefaults__ = contents["keywords",]
    return functools.update_wrapper(function, value)


@functools.lru_cache(1024)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    return tuple(_loads(code))


def _loads(code: types.CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _loads(constant)
