"""The tensors that blocks have loaded, and how the model's stages are run with them."""

from __future__ import annotations

import functools
import itertools
import re
from collections import defaultdict
from contextlib import nullcontext
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from graphs.capture.recording import leaves, map_leaves
from graphs.graph import Boundary, Graph, map_boundary
from ipu_lm.backends.torch.kernels.cuda import note_examples
from ipu_lm.backends.torch.kernels.gradients import BACKWARD_FUNCTIONS, call_inside, set_accumulator
from ipu_lm.backends.torch.store import Store
from ipu_lm.program.instructions import Kind
from ipu_lm.program.program import Program

_NEEDS_ONE_TYPE = re.compile(
    r"(bi)?linear|_*r?matmul_*|b?mm|(add|badd)b?mm|mv|einsum|conv.*|(layer|group|batch|instance)_norm"
    r"|lstm|gru|rnn_.*|prelu|lerp|scaled_dot_product_attention|multi_head_attention_forward"
)


class WorkingSet:
    """Float32 tensors under the keys `weights/NAME`, `gradients/NAME` and those of the moments.

    Frozen weights have no master copy: see `hold_frozen`. Blocks in one process share a tied
    tensor, so it stays until the last of them is stored. `model` is a private copy of the graph,
    whose parameters are empty while not loaded.
    """

    def __init__(self, graph: Graph, program: Program, store: Store, dtype: torch.dtype) -> None:
        self.store, self._blocks, self._dtype = store, program.blocks, dtype
        self._moments = program.moments
        self._takes_turns = program.schedule == "phased" and len(program.blocks) > 1
        self._shapes = {name: tensor.shape for name, tensor in graph.named_parameters()}
        self._kept_in_float32 = graph.float32_parameters
        self._loaded: dict[str, Tensor] = {}
        self._holders: dict[str, set[int]] = defaultdict(set)
        self._stored_gradients: set[str] = set()
        self.model = graph.copy_with(self._placeholder).train(program.training)
        self.kernels = store.processor.kernels
        self.kernels.substitute(self.model)
        self._parameters = dict(self.model.named_parameters())
        features = (
            graph.inputs[name] for name in {*graph.stage_streams[0]} - {graph.filler_weights}
        )
        has_float32 = graph.float32_parameters or any(
            dtype.is_floating_point
            for dtype in (*(b.dtype for b in graph.buffers()), *(f.dtype for f in features))
        )
        is_mixed = has_float32 and dtype != torch.float32
        # What stages run in, so that their float32 tensors can meet those in half precision.
        self.precision = _MatchedOperands(dtype) if is_mixed else nullcontext()

    @functools.cached_property
    def stage_parameters(self) -> list[set[str]]:
        """The names of the parameters that each stage reads."""
        stages = range(len(self.model.stage_names))
        return [set(self.model.stage_parameters(stage).values()) for stage in stages]

    def __getitem__(self, key: str) -> Tensor:
        return self._loaded[key]

    def hold_frozen(self, name: str, read: Callable[[], Tensor]) -> None:
        """Store a frozen weight as it is computed with, or in its own type where that saves memory.

        A narrower one is widened for each phase. With all blocks loaded, both forms would exist.
        """
        computed = self._parameters[name].new_empty(0, device="cpu")

        def converted() -> Tensor:
            tensor = read().contiguous()
            is_smaller = self._takes_turns and tensor.element_size() < computed.element_size()
            return tensor if is_smaller else tensor.to(computed.dtype)

        self.store.refer(f"weights/{name}", converted)

    def release(self) -> None:
        """End a step: forget its gradients, and whatever an interruption left loaded."""
        self._stored_gradients.clear()
        for key in list(self._loaded):
            self._free(key)

    def load(self, block: int, kinds: Sequence[Kind]) -> None:
        for key, name in self._to_load(block, kinds):
            self._holders[key].add(block)
            if key in self._loaded:
                continue
            if self._starts_at_zero(key):
                self._loaded[key] = self.store.zeros(key, self._shapes[name])
            else:
                self._loaded[key] = self.store.get(key)

    def prefetch(self, block: int, kinds: Sequence[Kind]) -> None:
        keys = (key for key, _ in self._to_load(block, kinds) if key not in self._loaded)
        self.store.prefetch(key for key in keys if not self._starts_at_zero(key))

    def unload(self, block: int, kinds: Sequence[Kind]) -> None:
        """Write these kinds back, then free all that the block has loaded."""
        for key, name in self.keys_of(block, kinds):
            if key.startswith("gradients/"):
                self._stored_gradients.add(key)
            elif name not in self._blocks[block].updates:
                continue
            self.store.put(key, self._loaded[key])
        for key, _ in self.keys_of(block, ("weights", "gradients", "moments")):
            self._holders[key].discard(block)
            if key in self._loaded and not self._holders[key]:
                self._free(key)
        self.store.settle()

    def bind(self, block: int) -> None:
        """Point a block's parameters at its loaded weights, and at their accumulators."""
        for name in self._blocks[block].parameters:
            parameter = self._parameters[name]
            if parameter.numel() == 0:
                parameter.data = self._loaded[f"weights/{name}"].to(parameter.dtype)
            total = self._loaded.get(f"gradients/{name}")
            set_accumulator(parameter, total)
            if parameter.dtype == torch.float32:
                parameter.grad = total

    def run(
        self,
        stages: range,
        previous: Any,
        streams: Mapping[str, Tensor],
        on_host: Mapping[str, np.ndarray],
        seed: tuple[int, ...],
    ) -> Any:
        """Run bound stages on copies of a micro-batch's inputs, which they may change in place."""
        model, processor = self.model, self.store.processor
        read = {model.segments, *(name for index in stages for name in model.stage_streams[index])}
        streams = {name: streams[name].clone() for name in filter(None, read)}
        if model.segments and processor.has_own_memory:
            note_examples(streams[model.segments], on_host[model.segments])
        previous = map_boundary(Tensor.clone, previous)
        with self.kernels.running(), self.precision:
            return run_stages(model, stages, previous, streams, processor.generator, seed)

    def collect_gradients(self, block: int) -> None:
        """Move half-precision gradients into the float32 accumulators."""
        totals, gradients = [], []
        for name in self._blocks[block].parameters:
            parameter = self._parameters[name]
            if parameter.dtype != torch.float32 and parameter.grad is not None:
                totals.append(self._loaded[f"gradients/{name}"])
                gradients.append(parameter.grad)
                parameter.grad = None
        if totals and totals[0].is_cuda:  # A fused call needs one type, and launches cost time.
            flat = torch.cat([gradient.reshape(-1) for gradient in gradients]).float()
            parts = flat.split([total.numel() for total in totals])
            gradients = [part.view_as(total) for part, total in zip(parts, totals)]
        if totals:
            torch._foreach_add_(totals, gradients)

    def keys_of(self, block: int, kinds: Sequence[Kind]) -> Iterator[tuple[str, str]]:
        """Each key of these kinds, with its parameter's name."""
        for name in self._blocks[block].parameters:
            if "weights" in kinds:
                yield f"weights/{name}", name
            if "gradients" in kinds and self._parameters[name].requires_grad:
                yield f"gradients/{name}", name
            if "moments" in kinds and name in self._blocks[block].updates:
                yield from ((f"{moment}/{name}", name) for moment in self._moments)

    def _to_load(self, block: int, kinds: Sequence[Kind]) -> Iterator[tuple[str, str]]:
        """Yield the keys and names that a Load brings. An update's Load skips frozen weights."""
        for key, name in self.keys_of(block, kinds):
            if "moments" not in kinds or self._parameters[name].requires_grad:
                yield key, name

    def _starts_at_zero(self, key: str) -> bool:
        return key.startswith("gradients/") and key not in self._stored_gradients

    def _free(self, key: str) -> None:
        del self._loaded[key]
        self._holders[key].clear()
        kind, name = key.split("/", 1)
        if kind == "weights":
            parameter = self._parameters[name]
            parameter.grad = None
            set_accumulator(parameter, None)
            parameter.data = parameter.new_empty(0)

    def _placeholder(self, name: str, tensor: Tensor) -> Tensor:
        """Make the model copy's tensor: an empty parameter, or a buffer on the device.

        Float buffers stay float32, since rotary frequencies would lose too much in half precision.
        """
        device, is_parameter = self.store.processor.device, name in self._shapes
        narrow = is_parameter and name not in self._kept_in_float32
        dtype = self._dtype if narrow else torch.float32
        dtype = dtype if tensor.is_floating_point() else tensor.dtype
        if is_parameter:
            return torch.empty(0, dtype=dtype, device=device)
        return tensor.to(device, dtype, copy=True)


class _MatchedOperands(TorchFunctionMode):
    """Gives one type to the operands of a function that torch would refuse with two.

    That is its weight's type, or else `half`. Unlike autocast, it changes no call that would work.
    """

    def __init__(self, half: torch.dtype) -> None:
        super().__init__()
        self._half = half

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").partition(".")[0]
        if func in BACKWARD_FUNCTIONS:
            return call_inside(self, func, args, kwargs)
        if not _NEEDS_ONE_TYPE.fullmatch(name):
            return func(*args, **kwargs)
        floats = [each for each in leaves((args, kwargs), Tensor) if each.is_floating_point()]
        if len({each.dtype for each in floats}) < 2:
            return func(*args, **kwargs)
        dtype = next((each.dtype for each in floats if isinstance(each, nn.Parameter)), self._half)
        # Running statistics are buffers, and keep their precision.
        wide = torch.float32 if "batch_norm" in name else dtype
        args, kwargs = map_leaves(
            lambda each: each.to(wide) if each.is_floating_point() else each, (args, kwargs), Tensor
        )
        result = func(*args, **kwargs)
        return result if wide == dtype else result.to(dtype)


class RealTokens:
    """A micro-batch's tokens without its padding, laid out as one long row."""

    def __init__(self, segment_ids: Tensor) -> None:
        self._shape = segment_ids.shape
        self._index = segment_ids.reshape(-1).nonzero().squeeze(1)
        first_ids = torch.arange(len(segment_ids)).unsqueeze(1) * int(segment_ids.max())
        self.segment_ids = self.gather(segment_ids + segment_ids.sign() * first_ids)

    def gather(self, rows: Tensor) -> Tensor:
        return rows.flatten(0, 1).index_select(0, self._index).unsqueeze(0)

    def scatter(self, row: Tensor) -> Tensor:
        rows = row.new_zeros(self._shape.numel(), *row.shape[2:])
        return rows.index_copy(0, self._index, row[0]).unflatten(0, self._shape)


def run_stages(
    graph: Graph,
    stages: range,
    previous: Boundary | None,
    streams: Mapping[str, Tensor],
    generator: torch.Generator,
    seed: tuple[int, ...],
) -> Any:
    """Run stages on one micro-batch, with repeatable dropout and without its padding.

    `seed` identifies the micro-batch. Each stage adds its index, so no split changes a mask.
    """
    modules = graph.stages
    if all(stream.is_cpu for stream in streams.values()):
        streams = graph.drop_padding(streams)
    segments = graph.segments or ""
    # On a GPU, finding the padding would stall the queue of kernels.
    has_tokens = segments and streams[segments].is_cpu and bool(streams[segments].any())
    result: Any = previous
    for per_token, group in itertools.groupby(
        stages, lambda index: has_tokens and getattr(modules[index], "per_token", False)
    ):
        indices = list(group)
        if not per_token:
            result = _run_seeded(graph, indices, result, streams, generator, seed)
            continue
        tokens = RealTokens(streams[segments])
        names = {name for index in indices for name in graph.stage_streams[index]}
        gathered = {name: tokens.gather(streams[name]) for name in names}
        gathered[segments] = tokens.segment_ids
        row = _run_seeded(
            graph, indices, map_boundary(tokens.gather, result), gathered, generator, seed
        )
        result = map_boundary(tokens.scatter, row)
    return result


def _run_seeded(
    graph: Graph,
    indices: list[int],
    result: Any,
    streams: Mapping[str, Tensor],
    generator: torch.Generator,
    seed: tuple[int, ...],
) -> Any:
    for index in indices:
        stage_seed = np.random.SeedSequence([*seed, index]).generate_state(1, np.uint64)
        generator.manual_seed(int(stage_seed[0]))
        result = graph.run_stage(index, result, streams)
    return result
