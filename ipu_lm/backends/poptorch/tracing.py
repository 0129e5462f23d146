"""Watches the stages while PopTorch traces them: substitutes functions, and explains failures."""

from __future__ import annotations

import hashlib
import inspect
import os
import re
import traceback
from contextlib import contextmanager
from types import FrameType
from typing import Any, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from graphs import Graph
from ipu_lm.backends import custom
from ipu_lm.backends.poptorch.rewrites import SUBSTITUTES
from ipu_lm.core.errors import UserError


class StageTracer(TorchFunctionMode):
    """A mode that sees each torch call of a stage before PopTorch does, and may rewrite it."""

    def __init__(self, poptorch: Any, constants: Constants) -> None:
        super().__init__()
        self._constants = constants
        folders = (os.path.dirname(file) for file in (torch.__file__, poptorch.__file__, __file__))
        self._not_the_model = (*(folder + os.sep for folder in folders), inspect.getfile(Graph))
        self._stage = ""
        self._first_calls: dict[str, str] = {}

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self._stage = name
        try:
            with self:
                yield
        except Exception as error:
            frames = reversed(list(traceback.walk_tb(error.__traceback__)))
            raise _refusal(self._place(frames), error) from error

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name not in self._first_calls:
            self._first_calls[name] = self._place(traceback.walk_stack(inspect.currentframe()))
        self._constants.add([*args, *(kwargs or {}).values()])
        replacement = custom.SUBSTITUTES["poptorch"].get(name) or SUBSTITUTES.get(func, func)
        return replacement(*args, **(kwargs or {}))

    def explain(self, error: Exception) -> UserError:
        """For a failure after the trace, when the SDK names an operator but not its caller."""
        operators = re.findall(r"aten::(\w+)", str(error))
        places = (self._first_calls[name] for name in operators if name in self._first_calls)
        return _refusal(next(places, "this program"), error)

    def _place(self, innermost_first: Iterable[tuple[FrameType, int]]) -> str:
        for frame, line in innermost_first:
            file = frame.f_code.co_filename
            if not file.startswith(self._not_the_model):
                return f"stage {self._stage!r} ({file}:{line})"
        return f"stage {self._stage!r}"


def one_line(error: Exception) -> str:
    """A `poptorch.Error` has a `message` without its C++ trace."""
    return " ".join((getattr(error, "message", "") or str(error) or repr(error)).split())


def _refusal(place: str, error: Exception) -> UserError:
    return UserError(f"poptorch cannot compile {place}: {one_line(error)}")


class Constants:
    """A digest of the values that a trace compiles in.

    The executable cache hashes operations' names and shapes, but no values. Unless an operation is
    named after them, changing `x * 0.5` to `x * 0.3` brings back the old program.
    """

    def __init__(self, model: nn.Module) -> None:
        """Parameters and buffers are uploaded; a module's other tensors are compiled in."""
        self._attributes = hashlib.sha256()
        for module in model.modules():
            for value in vars(module).values():
                if isinstance(value, Tensor):
                    flat = value.detach().reshape(-1).contiguous()
                    self._attributes.update(flat.view(torch.uint8).numpy().tobytes())
        self.start_trace()

    def start_trace(self) -> None:
        self._digest = self._attributes.copy()

    def add(self, argument: Any) -> None:
        """Take in the numbers among a call's arguments."""
        if isinstance(argument, (list, tuple)):
            for item in argument:
                self.add(item)
        elif isinstance(argument, slice):
            self.add((argument.start, argument.stop, argument.step))
        elif isinstance(argument, np.ndarray):
            self._digest.update(argument.tobytes())
        elif isinstance(argument, (int, float, np.generic)):
            self._digest.update(f"{argument!r},".encode())

    @property
    def name(self) -> str:
        return f"constants_{self._digest.hexdigest()[:12]}"
