"""Runs a user's own modules for a step whose result can be compared, and leaves them unchanged."""

from __future__ import annotations

import functools
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Callable, Collection, Iterator, Mapping

import torch
from torch import Tensor, nn

from graphs.capture import watching
from graphs.capture.recording import CaptureError, leaves
from graphs.copying import frozen_norms
from graphs.graph import Graph, backward_pass

_OUTPUT_TOLERANCE = 5e-4
# Rounding can tip a unit over a ReLU's edge, which changes a few elements of a gradient by much.
_GRADIENT_TOLERANCE = 5e-3
# A gradient that is really zero is rounding noise of the others' size.
_NOISE = 1e-5
_SKETCH = 1024


@dataclass
class Outcome:
    """The outputs of a step, and each parameter's gradient or a sketch of it."""

    outputs: dict[str, Tensor] = field(default_factory=dict)
    gradients: dict[str, Tensor] = field(default_factory=dict)

    def difference(self, expected: Outcome) -> str | None:
        """What differs first, in words. Gradients are taken going back from the loss."""
        for name, output in expected.outputs.items():
            if _differs(self.outputs[name], output, _OUTPUT_TOLERANCE, 1e-6):
                return f"its {name}"
        sizes = (largest(each.nan_to_num(0, 0, 0)) for each in expected.gradients.values())
        noise = _NOISE * max(sizes, default=0.0)
        for name in (*expected.gradients, *self.gradients):
            own, other = (each.gradients.get(name, torch.zeros(())) for each in (self, expected))
            if _differs(own, other, _GRADIENT_TOLERANCE, noise):
                return f"the gradient of {name}"
        return None


def largest(tensor: Tensor) -> float:
    return float(tensor.abs().max()) if tensor.numel() else 0.0


def _differs(actual: Tensor, expected: Tensor, tolerance: float, noise: float) -> bool:
    """Compare by the root of the mean square. Infinities and masks' huge values must be equal."""
    actual, expected = torch.broadcast_tensors(actual.double(), expected.double())
    usual = expected.abs() < 1e20
    if not torch.allclose(actual[~usual], expected[~usual], equal_nan=True):
        return True
    allowed = tolerance * expected[usual].norm() + noise * usual.sum().sqrt()
    return not (actual - expected)[usual].norm() <= allowed


@contextmanager
def lent(model: nn.Module) -> Iterator[None]:
    """Put a model in training mode, in float32 on the CPU, and afterwards put everything back."""
    modules = [model, *model.modules(), *(model.stages if isinstance(model, Graph) else ())]
    modes = {module: module.training for module in modules}
    buffers = {module: dict(module._buffers) for module in modules}
    tensors = {
        id(t): t for m in model.modules() for t in (*m._parameters.values(),) if t is not None
    }
    kept = [(tensor, tensor.data, tensor.grad) for tensor in tensors.values()]
    try:
        for tensor, data, _ in kept:
            tensor.grad, tensor.data = None, _on_cpu(data, copy=False)
        for module, own in buffers.items():
            module._buffers.update({n: _on_cpu(b, True) for n, b in own.items() if b is not None})
        frozen = frozen_norms(model)
        model.train()
        for module in frozen:
            module.eval()
        with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
            yield
    finally:
        for tensor, data, gradient in kept:
            tensor.grad, tensor.data = None, data
            tensor.grad = gradient
        for module, own in buffers.items():
            module._buffers.update(own)
        model.train(modes[model])
        for module, training in modes.items():
            module.training = training


def _on_cpu(tensor: Tensor, copy: bool) -> Tensor:
    return tensor.to(
        "cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=copy
    )


class Step:
    """A context in which a model's step is repeatable, and its gradients go to `outcome`.

    Random numbers are constants, so dropout keeps everything. Each gradient is reduced by `sketch`
    as soon as it is complete, so that a large model needs no memory for them.
    """

    def __init__(
        self,
        model: nn.Module,
        sketch: Callable[[Tensor], Tensor] | None = None,
        uses: Collection[str] | None = None,
    ) -> None:
        """Prepare a step of `model`. If `uses` is given, only those parameters may be read."""
        self.outcome = Outcome()
        self.place = type(model).__name__  # for messages
        self._parameters = dict(model.named_parameters())
        self._owners = {_address(t): name for name, t in self._parameters.items() if t.numel()}
        self._barred = set()
        if uses is not None:
            self._barred = self._owners.keys() - {_address(self._parameters[name]) for name in uses}
            self._parameters = {name: self._parameters[name] for name in uses}
        self._sketch = sketch or _sketch
        self._generators = watching.own_generators(model)
        self._in_backward = False

    def __enter__(self) -> Step:
        self._stack = ExitStack()
        self._accumulators: list[Any] = []  # which exist only while something refers to them
        for name, tensor in self._parameters.items():
            if tensor.requires_grad:
                view: Any = tensor.view_as(tensor)
                self._accumulators.append(view.grad_fn.next_functions[0][0])
                hook = self._accumulators[-1].register_hook(functools.partial(self._collect, name))
                self._stack.callback(hook.remove)
        self._random_state = watching.python_random_state(self._generators)
        self._stack.enter_context(torch.random.fork_rng(devices=[]))
        self._stack.enter_context(watching.OperationCalls(self._on_operation))
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def run(self, place: str, function: Callable[..., Any], *args: Any) -> Any:
        """Make part of the forward pass, and refuse what a second one would not repeat."""
        self.place = place
        result = function(*args)
        if watching.python_random_state(self._generators) != self._random_state:
            raise CaptureError(place, watching.DRAWS_IN_PYTHON)
        for name, tensor in self._parameters.items():
            if tensor.numel() and _address(tensor) not in self._owners:
                raise CaptureError(
                    place, f"it writes to its parameter {name!r} in its forward pass"
                )
        return result

    def backward(self, tensors: Any, gradients: Any = None) -> None:
        self._in_backward = True
        backward_pass(tensors, gradients)
        self._in_backward = False

    def _collect(self, name: str, *gradients: Any) -> None:
        tensor, earlier = self._parameters[name], self.outcome.gradients
        if tensor.grad is not None:
            earlier[name] = self._sketch(tensor.grad.to_dense()) + earlier.get(name, 0)
            tensor.grad = None

    def _on_operation(self, operation: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        if not self._in_backward and torch._C._current_graph_task_id() != -1:
            raise self._refusal("it takes a gradient inside its forward pass")
        if kwargs.get("generator") is not None:
            raise self._refusal(watching.DRAWS_FROM_ITS_OWN)
        if operation._schema.is_mutable and not self._in_backward:
            for tensor in leaves(kwargs.get("out", args[0]), Tensor):
                if name := self._owners.get(_address(tensor)):
                    raise self._refusal(f"it writes to its parameter {name!r} in its forward pass")
        for tensor in leaves(args, Tensor) if self._barred else ():
            if _address(tensor) in self._barred:
                name = self._owners[_address(tensor)]
                raise self._refusal(f"it uses {name}, but that layer is not one of its attributes")
        result = operation(*args, **kwargs)
        if operation.overloadpacket.__name__.startswith(("bernoulli", "normal", "rand", "uniform")):
            if "bernoulli" in operation.__name__:
                result.fill_(1)
            elif result.is_floating_point():
                result.fill_(0.75)
            else:
                torch.default_generator.manual_seed(0)
                result = operation(*args, **kwargs)
        return result

    def _refusal(self, reason: str) -> CaptureError:
        line = watching.source_line(watching.frames_above(None))
        return CaptureError(f"{self.place} at {line}" if line else self.place, reason)


def _address(tensor: Tensor) -> int:
    return 0 if tensor.is_sparse else tensor.untyped_storage().data_ptr()


def _sketch(gradient: Tensor) -> Tensor:
    """A few sums of the elements, with weights that no real difference is likely to cancel."""
    flat = gradient.detach().flatten()
    if len(flat) <= _SKETCH:
        return flat
    whole = flat[: len(flat) // _SKETCH * _SKETCH].view(-1, _SKETCH)
    weights = torch.arange(1.0, len(whole) + 1).mul(2.4).sin()
    return torch.cat([weights @ whole, flat[whole.numel() :]])
