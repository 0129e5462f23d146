"""Checks that each stage of a Graph can be split, by running a few rows through it on the CPU."""

from __future__ import annotations

import functools
from contextlib import contextmanager
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from graphs import Graph
from graphs.capture.checking import short_rows, verify
from graphs.capture.graph import CapturedGraph
from graphs.capture.outcomes import Step, lent
from graphs.capture.recording import CaptureError
from graphs.capture.rehearsal import rehearse
from graphs.graph import Boundary, flatten_boundary, map_boundary
from ipu_lm.api.adapter import check_initialised
from ipu_lm.api.examples import Streams, filled
from ipu_lm.backends.custom import POPXL_RULES, SUBSTITUTES
from ipu_lm.core.errors import UserError
from ipu_lm.core.threads import borrowed_generator

_ROWS = 3
# A new model's rows differ little, so be strict, except where torch may choose other kernels.
_SAME_SHAPES, _OTHER_SHAPES = 1e-5, 1e-3
_MIXES_ROWS = (
    "mixes rows: one row's result depends on the others in its micro-batch, as with batch "
    "normalisation, a reduction over dimension 0 or batch_first=False"
)
_PER_ROW = 'return one loss for each row or label (reduction="none"), and ipu_lm takes the mean'


def check_modules(model: nn.Module) -> None:
    """Refuse the modules and parameters that a back end's copy could not stand for."""
    check_initialised(model)
    for name, module in model.named_modules():
        place = f"module {name!r} ({type(module).__name__})" if name else type(module).__name__
        compiled = hasattr(module, "_orig_mod") or vars(module).get("_compiled_call_impl")
        if compiled or isinstance(module, torch.jit.ScriptModule):
            raise UserError(f"{place} is compiled, but back ends compile stages; give the original")
    spans = []
    for name, tensor in model.named_parameters():
        if tensor.is_complex():
            raise UserError(f"{name} is complex; keep its real and imaginary parts as two floats")
        if tensor._backward_hooks or getattr(tensor, "_post_accumulate_grad_hooks", None):
            raise UserError(f"{name} has a gradient hook, which no back end would call; remove it")
        if tensor.numel() and not tensor.is_meta:
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
            end = tensor.data_ptr() + (last + 1) * tensor.element_size()
            spans.append((tensor.data_ptr(), end, name, tensor.requires_grad))
    spans.sort()
    for (_, end, first, trained), (start, _, second, also_trained) in zip(spans, spans[1:]):
        if start < end and (trained or also_trained):
            raise UserError(
                f"{first} and {second} share their memory, but would be trained apart; use one "
                "Parameter in both places, or clone one"
            )


def check_shapes(graph: Graph, batch: Mapping[str, np.ndarray]) -> None:
    """Check that each stage's tensors have rows first, and that the outputs are as declared."""
    check_modules(graph)
    if isinstance(graph, CapturedGraph):
        return
    for probe in _probes(graph, batch, range(_ROWS)):
        probe.check_effects()
        probe.check_shape(_ROWS)
    for probe in _probes(graph, batch, [0]):
        probe.check_shape(1)


def check_rows(graph: Graph, batch: Mapping[str, np.ndarray]) -> None:
    """Check that no row's result depends on another row, and so on the micro-batch size."""
    if isinstance(graph, CapturedGraph):
        return
    for probe in _probes(graph, batch, range(_ROWS)):
        probe.check_rows()


def check_step(graph: Graph, batch: Mapping[str, np.ndarray], backend: str) -> None:
    """Check that each stage, run as this back end runs it, has plain torch's gradients."""
    registered = {*SUBSTITUTES.get(backend, ()), *(POPXL_RULES if backend == "popxl" else ())}
    kept_whole = (lambda module: type(module) in registered) if backend in SUBSTITUTES else None
    streams = _tensors(graph, batch, range(2))
    micro_batches = [slice(0, 1), slice(1, 2)]
    with _as_user_error():
        if isinstance(graph, CapturedGraph):
            verify(graph, streams)  # The model may have changed since it was cut.
            streams = {name: rows[:1] for name, rows in short_rows(graph, streams).items()}
            micro_batches = micro_batches[:1]
        rehearse(graph, cpu_copy(graph), streams, micro_batches, kept_whole)


@contextmanager
def _as_user_error() -> Iterator[None]:
    try:
        yield
    except CaptureError as error:
        raise UserError(str(error)) from error


def check_inference(graph: Graph, batch: Mapping[str, np.ndarray]) -> None:
    """Run `check_shapes`, and a quick form of `check_rows` in evaluation mode."""
    if isinstance(graph, CapturedGraph):
        return
    for several, one in zip(_probes(graph, batch, range(_ROWS)), _probes(graph, batch, [0])):
        several.check_shape(_ROWS)
        one.check_shape(1)
        several.check_first_row()


def run_rows(graph: Graph, batch: Mapping[str, np.ndarray], rows: Sequence[int]) -> list[Any]:
    """Run some rows of a batch in evaluation mode, and return each stage's result."""
    return [probe.result for probe in _probes(graph, batch, rows)]


def cpu_copy(graph: Graph, widens_frozen: bool = True) -> Graph:
    """Return a float32 CPU copy that can run without changing the graph's buffers or gradients.

    A copy that only defines a session's model can leave frozen weights in their own type.
    """
    buffers = dict(graph.named_buffers())
    frozen = {name for name, each in graph.named_parameters() if not each.requires_grad}

    def convert(name: str, tensor: Tensor) -> Tensor:
        if tensor.is_meta:
            raise UserError(f"{name} is on the meta device, and so has no value")
        widens = tensor.is_floating_point() and (widens_frozen or name not in frozen)
        return tensor.to("cpu", torch.float32 if widens else tensor.dtype, copy=name in buffers)

    return graph.copy_with(convert)


def random_stages(graph: Graph, batch: Mapping[str, np.ndarray], training: bool) -> list[int]:
    probes = _probes(graph, batch, range(_ROWS))
    return [index for index, probe in enumerate(probes) if probe.is_random(training)]


def probe_rows(graph: Graph, batch: Mapping[str, np.ndarray], rows: Sequence[int]) -> Streams:
    """Select rows of a batch, wrapping past its end. A missing stream is filled with ones."""
    return {
        name: batch.get(name, filled(stream, 1, 1)).take(rows, 0, mode="wrap")
        for name, stream in graph.inputs.items()
    }


def _tensors(
    graph: Graph, batch: Mapping[str, np.ndarray], rows: Sequence[int]
) -> dict[str, Tensor]:
    return {name: torch.as_tensor(array) for name, array in probe_rows(graph, batch, rows).items()}


def _probes(graph: Graph, batch: Mapping[str, np.ndarray], rows: Sequence[int]) -> Iterator[_Probe]:
    model, previous, streams = cpu_copy(graph), None, _tensors(graph, batch, rows)
    for index in range(len(model.stage_names)):
        probe = _Probe(model, index, previous, streams)
        yield probe
        previous = probe.result


class _Reads(TorchFunctionMode):
    """Notices when Python takes a tensor for true or false."""

    found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.found |= getattr(func, "__name__", "") in ("__bool__", "item")
        return func(*args, **(kwargs or {}))


class _Probe:
    """One stage of a copy of a graph, with the inputs of a few rows to try it on."""

    def __init__(
        self, model: Graph, index: int, previous: Boundary | None, streams: Mapping[str, Tensor]
    ) -> None:
        self._model, self._index, self._previous, self._streams = model, index, previous, streams
        self._is_last = index == len(model.stage_names) - 1
        self._reads = _Reads()

    @functools.cached_property
    def result(self) -> Any:
        return self._run(range(len(next(iter(self._streams.values())))), training=False)

    def check_effects(self) -> None:
        """Refuse a stage with side effects, which recomputation would repeat."""
        place = f"stage {self._model.stage_names[self._index]!r}"
        with _as_user_error(), lent(self._model), Step(self._model) as step:
            previous = map_boundary(
                lambda tensor: tensor.detach().requires_grad_(tensor.is_floating_point()).clone(),
                self._previous,
            )
            streams = {name: stream.clone() for name, stream in self._streams.items()}
            step.run(place, self._model.run_stage, self._index, previous, streams)

    def check_shape(self, rows: int) -> None:
        if not self._is_last:
            for tensor in flatten_boundary(self.result) or [self.result]:
                if not isinstance(tensor, Tensor):
                    kind = type(tensor).__name__
                    raise self._fault(f"must return a tensor or a flat tuple of them, not {kind}")
                if tensor.shape[:1] != (rows,):
                    shape = list(tensor.shape)
                    raise self._fault(
                        f"must return rows first, but gives {shape} for {rows} row(s)"
                    )
            return
        declared = self._model.outputs
        if not isinstance(self.result, dict) or not declared.keys() <= self.result.keys():
            got = list(self.result) if isinstance(self.result, dict) else type(self.result).__name__
            raise self._fault(f"must return a dict with the outputs {list(declared)}, not {got}")
        for name, stream in declared.items():
            shape, expected = list(self.result[name].shape), [rows, *stream.shape]
            if name == "loss" and not shape and rows > 1:
                raise self._fault(f"takes a mean or sum of the loss over rows; {_PER_ROW}")
            if shape != expected:
                raise self._fault(
                    f"gives {name!r} the shape {shape} for {rows} row(s), but its Stream expects "
                    f"{expected}"
                )
            if not torch.can_cast(self.result[name].dtype, stream.dtype):
                raise self._fault(
                    f"gives {name!r} as {self.result[name].dtype}, but its Stream expects "
                    f"{stream.dtype}"
                )

    def check_rows(self) -> None:
        stage, result = self._model.stages[self._index], self.result
        buffers = {name: tensor.clone() for name, tensor in stage.named_buffers()}
        # With the seed and the shapes unchanged, so are the dropout masks.
        together = self._run(range(_ROWS), training=True)
        mixed = set()
        for row in (0, _ROWS - 1):
            alone = self._run([row] * _ROWS, training=True)
            mixed |= self._differing(together, alone, row, _SAME_SHAPES)
        counted, doubled = (
            self._differing(result, self._run(rows, training=False), 0, _OTHER_SHAPES)
            for rows in ([0], [*range(_ROWS)] * 2)
        )
        if mixed | counted and self._reads.found:
            raise self._fault(
                "branches on a tensor's data, so one row's result depends on the others in its "
                "micro-batch; use torch.where"
            )
        if mixed | counted == {"loss"} and (doubled or together["loss"].diff(dim=0).eq(0).all()):
            raise self._fault(f"takes a mean of the loss over its micro-batch; {_PER_ROW}")
        if mixed | counted:
            raise self._fault(_MIXES_ROWS)
        for name, tensor in stage.named_buffers():
            if name in buffers and not _close(tensor, buffers[name], 0.0):
                raise self._fault(f"changes its buffer {name!r}, but buffers are constants")

    def check_first_row(self) -> None:
        alone = self._run([0], training=False)
        if not self._drew_numbers and self._differing(self.result, alone, 0, _OTHER_SHAPES):
            raise self._fault(_MIXES_ROWS)

    def is_random(self, training: bool) -> bool:
        self._run(range(_ROWS), training)
        return self._drew_numbers

    def _run(self, rows: Sequence[int], training: bool) -> Any:
        chosen = list(rows)
        previous = map_boundary(lambda tensor: tensor[chosen], self._previous)
        streams = {name: stream[chosen] for name, stream in self._streams.items()}
        with torch.no_grad(), borrowed_generator(), self._reads:
            before = torch.default_generator.manual_seed(0).get_state()
            result = self._model.train(training).run_stage(self._index, previous, streams)
            self._drew_numbers = not torch.equal(before, torch.get_rng_state())
        return result

    def _differing(self, first: Any, second: Any, row: int, tolerance: float) -> set[str]:
        if not self._is_last:
            first, second = (
                {str(place): tensor for place, tensor in enumerate(flatten_boundary(result))}
                for result in (first, second)
            )
        names = self._model.outputs if self._is_last else first
        return {
            name for name in names if not _close(first[name][row], second[name][row], tolerance)
        }

    def _fault(self, cause: str) -> UserError:
        return UserError(f"stage {self._model.stage_names[self._index]!r} {cause}")


def _close(first: Tensor, second: Tensor, tolerance: float) -> bool:
    if first.shape != second.shape:
        return False
    first, second = first.double(), second.double()
    finite = first[first.isfinite()].abs()
    scale = float(finite.mean()) if len(finite) else 0.0
    return torch.allclose(
        first, second, rtol=tolerance, atol=tolerance * (scale + 0.01), equal_nan=True
    )
