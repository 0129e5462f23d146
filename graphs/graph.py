"""A model as ordered stages and the streams that feed them."""

from __future__ import annotations

import inspect
import numbers
from dataclasses import dataclass
from typing import Any, Callable, Collection, Hashable, Iterator, Mapping, Sequence, Tuple, Union

import numpy as np
import torch
from torch import Tensor, nn

from graphs.closures import BORROWED, borrow_parameters
from graphs.copying import copy_module

_STREAM_TYPES = ("float32", "float16", "int64", "int32", "int16", "int8", "uint8", "bool")

# What one stage hands to the next. Gradients flow back through its floating-point tensors alone.
Boundary = Union[Tensor, Tuple[Tensor, ...]]


def flatten_boundary(boundary: Boundary | None) -> tuple[Tensor, ...]:
    """Return a boundary's tensors. The first stage's boundary, None, has none."""
    if boundary is None:
        return ()
    return boundary if isinstance(boundary, tuple) else (boundary,)


def unflatten_boundary(tensors: Sequence[Tensor], like: Boundary | None) -> Boundary | None:
    """Give `tensors` the form of the boundary `like`: None, one tensor or a tuple."""
    if like is None:
        return None
    return tuple(tensors) if isinstance(like, tuple) else tensors[0]


def map_boundary(convert: Callable[[Tensor], Tensor], boundary: Boundary | None) -> Boundary | None:
    """Apply `convert` to each tensor of a boundary."""
    return unflatten_boundary([convert(tensor) for tensor in flatten_boundary(boundary)], boundary)


def backward_pass(results: Any, gradients: Any = None) -> None:
    """`torch.autograd.backward`, without a fault of torch 2.0's.

    There oneDNN gives garbage for a GELU whose result is then transposed, as in speech models.
    """
    enabled = torch.backends.mkldnn.enabled
    torch.backends.mkldnn.enabled = enabled and torch.__version__ >= "2.1"  # type: ignore[assignment]
    try:
        torch.autograd.backward(results, gradients)
    finally:
        torch.backends.mkldnn.enabled = enabled


@dataclass(frozen=True)
class Stream:
    """The shape and type of one row of an input or output of a Graph."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def __post_init__(self) -> None:
        if not isinstance(self.shape, (tuple, list)) or not all(
            isinstance(size, numbers.Integral) and size >= 0 for size in self.shape
        ):
            raise ValueError(
                "a Stream's shape is a tuple of the fixed sizes of one row, such as () or (128,), "
                f"not {self.shape!r}"
            )
        if not any(self.dtype is getattr(torch, name) for name in _STREAM_TYPES):
            known = ", ".join(f"torch.{name}" for name in _STREAM_TYPES)
            raise ValueError(f"a Stream's dtype is one of {known}, not {self.dtype!r}")
        object.__setattr__(self, "shape", tuple(map(int, self.shape)))


class Graph(nn.Module):
    """Ordered stages with named input and output streams. Calling it runs the unsplit model.

    Each stage but the first takes the previous stage's result, a tensor or a flat tuple of tensors,
    as its first argument. Its other arguments are the input streams of the same name. The last
    stage returns a dict of the output streams. Every tensor has rows as its first dimension, and
    rows never mix.

    The output `loss` has a value for each row or label, and `ipu_lm.train` minimises their mean.
    A `Task` weights its own labels instead: its sessions minimise the sum of `loss`, and a row of
    zeros in every input is filler, which must give finite outputs and no loss.

    With packed rows, `segments` names the input that numbers each row's examples from 1, with 0 for
    padding. A stage may then set `per_token = True` to promise that it takes and returns
    `[rows, length, ...]` tensors of any length, and that tokens meet only in `packed_attention`.
    A back end may skip padding in such a stage, so nothing may depend on its result there.
    """

    # The switch between the two kinds of filler. None asks for rows of zeros. The name of an input
    # asks for copies of real rows, with zeros in that input alone.
    filler_weights: str | None = None

    def __init__(
        self,
        stages: Mapping[str, nn.Module],
        inputs: Mapping[str, Stream],
        outputs: Mapping[str, Stream],
        segments: str | None = None,
    ) -> None:
        super().__init__()
        _check_dict("stages", stages, nn.Module)
        _check_dict("inputs", inputs, Stream)
        _check_dict("outputs", outputs, Stream)
        if not stages:
            raise ValueError("a Graph needs at least one stage")
        self.stage_names = tuple(stages)
        self.inputs = dict(inputs)
        self.outputs = dict(outputs)
        self.segments = segments
        # The names of parameters that half precision leaves alone, as their products overflow it.
        self.float32_parameters: frozenset[str] = frozenset()
        for name, stage in stages.items():
            if hasattr(self, name) or name in ("stages", "stage_streams"):
                raise ValueError(f"a stage cannot be called {name!r}, which a Graph uses itself")
            self.add_module(name, stage)
        self.stage_streams = tuple(self._named_streams(index) for index in range(len(stages)))

    @property
    def stages(self) -> tuple[nn.Module, ...]:
        return tuple(self.get_submodule(name) for name in self.stage_names)

    def forward(self, **streams: Tensor) -> dict[str, Tensor]:
        if missing := [
            name for named in self.stage_streams for name in named if name not in streams
        ]:
            raise ValueError(f"{missing[0]!r} is missing; expected the streams {list(self.inputs)}")
        result: Any = None
        for index in range(len(self.stage_names)):
            result = self.run_stage(index, result, streams)
        return result

    def run_stage(
        self, index: int, previous: Boundary | None, streams: Mapping[str, Tensor]
    ) -> Any:
        stage = self.stages[index]
        named = {name: streams[name] for name in self.stage_streams[index]}
        return stage(previous, **named) if index else stage(**named)

    def drop_padding(self, streams: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """A micro-batch without the padding that its rows share, if the stages can take that."""
        return streams

    def row_lengths(self, streams: Mapping[str, Tensor]) -> np.ndarray | None:
        """Each row's length without its padding, if `drop_padding` gains from alike neighbours."""
        return None

    def weigh_labels(self, streams: Mapping[str, Any]) -> np.ndarray | None:
        """The weight of each value of `loss` in a step, if the step's labels decide it."""
        return None

    def keep_outputs(self, names: Collection[str]) -> None:
        """Promise that no other output will be read, so that the last stage may leave it out."""

    def stage_parameters(self, index: int) -> dict[str, str]:
        """Map a stage's own parameter names to the graph's, where a tied one has a single name."""
        names = {id(parameter): name for name, parameter in self.named_parameters()}
        own = self.stages[index].named_parameters(remove_duplicate=False)
        return {name: names[id(parameter)] for name, parameter in own}

    def copy_with(self, convert: Callable[[str, Tensor], Tensor]) -> Graph:
        """Copy the modules, with `convert(name, tensor)` for each parameter and buffer.

        Ties survive, and no data is copied unless `convert` does so.
        """
        copied = copy_module(self, convert)
        known = {id(parameter) for parameter in copied.parameters()}
        for stage in copied.stages:
            borrow_parameters(stage, known)
        return copied

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield the parameters. One that a stage only borrows appears under its owner's name."""
        seen = set()
        for name, parameter in super().named_parameters(prefix, recurse, remove_duplicate=False):
            if BORROWED not in name and not (remove_duplicate and id(parameter) in seen):
                seen.add(id(parameter))
                yield name, parameter

    def _named_streams(self, index: int) -> tuple[str, ...]:
        arguments = list(inspect.signature(self.stages[index].forward).parameters.values())
        streams = []
        for argument in arguments[1:] if index else arguments:
            if argument.name in self.inputs:
                streams.append(argument.name)
            elif argument.default is argument.empty:
                raise ValueError(
                    f"stage {self.stage_names[index]!r} takes {argument.name!r}, which is not "
                    f"among the input streams: {', '.join(self.inputs)}"
                )
        return tuple(streams)


def stage_structure(stage: nn.Module, previous: Boundary | None) -> Hashable:
    """A key that is equal for calls of stages that differ only in their tensors' values."""
    options = tuple(
        (type(module), *(item for item in vars(module).items() if np.isscalar(item[1])))
        for module in stage.modules()
    )
    tensors = (*stage.parameters(), *flatten_boundary(previous))
    return options, tuple((each.shape, each.dtype, each.requires_grad) for each in tensors)


def _check_dict(argument: str, given: Any, kind: type) -> None:
    expected = f"{argument} must be a dict of {kind.__name__}s by name"
    if not isinstance(given, (Mapping, nn.ModuleDict)):
        raise ValueError(f"{expected}, not {given!r:.60}")
    for name, value in given.items():
        if not isinstance(name, str) or not isinstance(value, kind):
            raise ValueError(f"{expected}, but it has {name!r}: {value!r:.60}")
