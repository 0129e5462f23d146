"""Intercepts the calls of modules, torch functions and aten operations, and finds their lines."""

from __future__ import annotations

import os
import pickle
import random
import sys
import threading
import types
from contextlib import contextmanager
from typing import Any, Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

# Takes what would have been called, its arguments and its keyword arguments.
Handler = Callable[[Any, "tuple[Any, ...]", "dict[str, Any]"], Any]

DRAWS_IN_PYTHON = (
    "it draws from Python's or NumPy's random numbers, as LayerDrop and SpecAugment do, and a "
    "recomputation would draw others (turn that off, or use torch's)"
)
DRAWS_FROM_ITS_OWN = (
    "it draws from a torch.Generator of its own, and a recomputation would draw other numbers "
    "(leave out `generator`)"
)
_NOT_THE_MODEL = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(__file__) + os.sep,
    "<frozen",
    "<string",
)
_APPLY = vars(torch.autograd.Function)["apply"].__func__.__code__
_module_handlers = threading.local()
_patch_lock = threading.Lock()
_patches: list[Any] = []


class FunctionCalls(TorchFunctionMode):
    """Hands each call of a torch function or a tensor's method to a handler."""

    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self._handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.multi_head_attention_forward:
            with self:
                return _see_through(func)(*args, **(kwargs or {}))
        return self._handler(func, args, kwargs or {})


class OperationCalls(TorchDispatchMode):
    """Hands each aten operation to a handler."""

    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self._handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Keep torch from importing its whole compiler on the first operation."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(func, args, kwargs or {})


@contextmanager
def module_calls(handler: Handler) -> Iterator[None]:
    """Hand this thread's calls of modules to a handler, which makes them with `call_module`."""
    outer = getattr(_module_handlers, "current", None)
    with _patch_lock:
        _patches.append(_patches[0] if _patches else nn.Module.__call__)
        nn.Module.__call__ = _intercepted  # type: ignore[method-assign]
    _module_handlers.current = handler
    try:
        yield
    finally:
        _module_handlers.current = outer
        with _patch_lock:
            original = _patches.pop()
            if not _patches:
                nn.Module.__call__ = original  # type: ignore[method-assign]


def module_handler() -> Handler:
    """What makes this thread's calls of modules now, for a new handler to pass them on to."""
    return getattr(_module_handlers, "current", None) or call_module


def call_module(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a module's hooks and its `forward`."""
    return module._call_impl(*args, **kwargs)


def _intercepted(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module_handler()(module, args, kwargs)


def _see_through(function: Any) -> Any:
    """A copy of a Python function of torch's that doesn't hand itself whole to a mode."""
    names = {**function.__globals__, "has_torch_function": lambda tensors: False}
    return types.FunctionType(function.__code__, names, argdefs=function.__defaults__)


def frames_above(outermost: types.FrameType | None) -> Iterator[tuple[types.FrameType, int]]:
    """The running frames and their lines, innermost first, up to but without `outermost`."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and frame is not outermost:
        yield frame, frame.f_lineno
        frame = frame.f_back


def source_line(frames: Iterable[tuple[types.FrameType, int]]) -> str:
    """The file and line of the first frame that is the model's own code."""
    for frame, line in frames:
        file = frame.f_code.co_filename
        if not file.startswith(_NOT_THE_MODEL) and "__torch_" not in frame.f_code.co_name:
            return f"{file}:{line}"
    return ""


def in_custom_function(frames: Iterable[tuple[types.FrameType, int]]) -> bool:
    return any(frame.f_code is _APPLY for frame, _ in frames)


def own_generators(model: nn.Module) -> list[Any]:
    """Python's and NumPy's generators that a model's modules keep as attributes."""
    kinds = (random.Random, np.random.RandomState, np.random.Generator)
    return [v for module in model.modules() for v in vars(module).values() if isinstance(v, kinds)]


def python_random_state(generators: Sequence[Any] = ()) -> bytes:
    """That of the global generators, and of these others."""
    return pickle.dumps((random.getstate(), np.random.get_state(), generators))
