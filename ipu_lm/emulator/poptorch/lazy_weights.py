"""Makes a training model's weights return from the device when the host first touches them."""

from __future__ import annotations

import copy
import weakref
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .arguments import tensors_in

# From a watched tensor to a weak reference to the executor that trains it.
_trainers = WeakIdKeyDictionary()


def trainer_of(model: torch.nn.Module) -> Any:
    """Return the executor that trains `model`, or trained the model it is a shallow copy of."""
    return vars(model)["destroy"].trainer() if is_wrapped(model) else None


def is_wrapped(model: torch.nn.Module) -> bool:
    return isinstance(vars(model).get("destroy"), _Destroy) and vars(model)["destroy"].armed


class _Watched(torch.Tensor):
    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        for tensor in tensors_in((args, kwargs)):
            trainer = _trainers[tensor]() if tensor in _trainers else None
            if trainer is not None:
                trainer.copyWeightsToHostIfNeeded()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    def _plain(self) -> torch.Tensor:
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(self.detach(), self.requires_grad)
        return self.detach()

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self._plain(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())


class _WatchedParameter(_Watched, torch.nn.Parameter):
    pass


class _Destroy:
    """The `destroy` method that a wrapped model gains. In a deep copy it does nothing."""

    def __init__(self, trainer: Any = None) -> None:
        self.armed = trainer is not None
        self.trainer = weakref.ref(trainer) if self.armed else lambda: None

    def __call__(self) -> None:
        trainer = self.trainer()
        if trainer is not None:
            trainer.destroy()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Destroy, ()


def watch(model: torch.nn.Module, trainer: Any) -> None:
    vars(model)["destroy"] = _Destroy(trainer)
    for tensor in (*model.parameters(), *model.buffers()):
        _trainers[tensor] = weakref.ref(trainer)
    resume(model)


def release(model: torch.nn.Module) -> None:
    suspend(model)
    vars(model).pop("destroy", None)
    for tensor in (*model.parameters(), *model.buffers()):
        _trainers.pop(tensor, None)


def suspend(model: torch.nn.Module) -> None:
    """Make the model and its tensors plain again, but remember which executor trains them."""
    _set_watching(model, False, torch.nn.Parameter, torch.Tensor)


def resume(model: torch.nn.Module) -> None:
    _set_watching(model, True, _WatchedParameter, _Watched)


def _set_watching(
    model: torch.nn.Module, armed: bool, of_parameters: type, of_buffers: type
) -> None:
    destroy = vars(model).get("destroy")
    if isinstance(destroy, _Destroy) and destroy.trainer() is not None:
        destroy.armed = armed
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor in _trainers:
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            tensor.__class__ = of_parameters if is_parameter else of_buffers
