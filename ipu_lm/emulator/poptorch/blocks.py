"""The ways to say which IPU runs a part of the model. Outside a trace they do nothing."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch

from .errors import refusal, require
from .tracer import active_tracer


class Block(torch.nn.Module):
    """A context manager that places the operations inside it."""

    def __init__(self, user_id: str | None = None, ipu_id: int | None = None) -> None:
        super().__init__()
        self._where = user_id, ipu_id

    @staticmethod
    def useAutoId() -> None:
        """Number the unnamed Blocks from 0 again."""
        tracer = active_tracer()
        if tracer:
            tracer.placer.unnamed_blocks = 0

    @staticmethod
    def start(user_id: str | None = None, ipu_id: int | None = None) -> None:
        """Place every operation from here to the next Block."""
        tracer = active_tracer()
        if tracer:
            tracer.placer.begin(user_id, ipu_id)

    def __enter__(self) -> None:
        self.start(*self._where)

    def __exit__(self, type: Any, value: Any, traceback: Any) -> None:
        tracer = active_tracer()
        if tracer:
            tracer.placer.current = None


class _StartBlock:
    """A forward pre-hook. An unnamed one keeps the name that it gets on first use."""

    def __init__(self, name: str | None, ipu: int | None) -> None:
        self.name, self.ipu = name, ipu

    def __call__(self, *_: Any) -> None:
        tracer = active_tracer()
        if tracer:
            self.name = self.name or tracer.placer.new_name()
            tracer.placer.begin(self.name, self.ipu)


class LegacyBeginBlockFn(torch.nn.Module):
    """What `BeginBlock` makes of a plain function."""

    def __init__(
        self,
        layer_to_call: Callable[..., Any],
        user_id: str | None = None,
        ipu_id: int | None = None,
    ) -> None:
        super().__init__()
        self._function, self._start = layer_to_call, _StartBlock(user_id, ipu_id)

    def __call__(self, *input: Any, **kwargs: Any) -> Any:
        self._start()
        return self._function(*input, **kwargs)


def _block_hooks(module: torch.nn.Module) -> list[int]:
    return [key for key, hook in module._forward_pre_hooks.items() if isinstance(hook, _StartBlock)]


def BeginBlock(
    layer_to_call: Any, user_id: str | None = None, ipu_id: int | None = None
) -> torch.nn.Module:
    """Start a Block whenever the module is called. Calling its `forward` skips this."""
    if not callable(layer_to_call):
        raise refusal(f"BeginBlock takes a module or a function, not {layer_to_call!r}.")
    if not isinstance(layer_to_call, torch.nn.Module):
        return LegacyBeginBlockFn(layer_to_call, user_id, ipu_id)
    if _block_hooks(layer_to_call):
        raise refusal("This module already begins a Block. Call removeBlocks on it first.")
    layer_to_call.register_forward_pre_hook(_StartBlock(user_id, ipu_id))
    return layer_to_call


def removeBlocks(module: torch.nn.Module) -> None:
    require(isinstance(module, torch.nn.Module), "removeBlocks takes a module.")
    for part in module.modules():
        for key in _block_hooks(part):
            del part._forward_pre_hooks[key]


def BlockFunction(user_id: str | None = None, ipu_id: int | None = None) -> Callable[..., Any]:
    """A decorator that runs the function inside a Block."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def in_block(*args: Any, **kwargs: Any) -> Any:
            with Block(user_id, ipu_id):
                return function(*args, **kwargs)

        return in_block

    return decorate
