"""Fits an ordinary model to the back ends, on a copy that shares its weights and their names."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor, nn

from graphs import Graph, Stream
from graphs.capture.graph import CapturedGraph
from graphs.copying import convert_layer_inputs
from ipu_lm.core.errors import UserError

LABEL_WEIGHTS = "label_weights"


def check_graph(graph: object) -> None:
    if not isinstance(graph, Graph):
        raise UserError(
            f"expected a Graph, got {type(graph).__name__}; put your modules in "
            "graphs.Graph(stages, inputs, outputs), or give a model to ipu_lm.to_graph"
        )
    check_initialised(graph)
    if isinstance(graph, CapturedGraph):
        for name in (name for stage in graph.stages for name in stage.replaced(graph.model)):
            raise UserError(f"{name} was replaced after the model was cut; call to_graph again")


def check_initialised(model: nn.Module) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise UserError(f"{name} is lazy and has no shape yet; call the model once first")


def check_outputs(graph: Graph, names: Sequence[str]) -> None:
    if isinstance(names, str) or not {*names} <= {*graph.outputs}:
        raise UserError(f"outputs must be a list from {list(graph.outputs)}, not {names!r}")


def for_inference(graph: Graph) -> Graph:
    """Return a copy of the graph whose layers convert their inputs to their weights' type.

    They must, because float streams stay float32 in half precision.
    """
    model = graph.copy_with(lambda name, tensor: tensor)
    convert_layer_inputs(model)
    return model


def for_training(graph: Graph) -> Graph:
    """Return a copy of the graph whose loss is weighted by the stream LABEL_WEIGHTS.

    Devices only sum losses, so the weights are what makes the sum a mean.
    """
    check_graph(graph)
    if "loss" not in graph.outputs and isinstance(graph, CapturedGraph):
        raise UserError(
            f"the model returns {list(graph.outputs)} and no loss; give to_graph data with labels "
            "(for a causal language model, a copy of input_ids), or a `loss` function"
        )
    if "loss" not in graph.outputs:
        raise UserError(
            f"training needs an output stream called 'loss'; the graph has {list(graph.outputs)}"
        )
    model = for_inference(graph)
    # Zeros would not do for any model: a mean over a mask of zeros is NaN, which no weight removes.
    model.filler_weights = LABEL_WEIGHTS
    if LABEL_WEIGHTS in graph.inputs:
        return model
    weighting = _Weighting()
    # Hooks, because a module round the last stage would rename its parameters.
    model.stages[-1].register_forward_pre_hook(weighting.take_weights, with_kwargs=True)
    model.stages[-1].register_forward_hook(weighting.weigh_loss)
    model.inputs[LABEL_WEIGHTS] = Stream(graph.outputs["loss"].shape, torch.float32)
    model.outputs["loss"] = Stream((), torch.float32)
    model.stage_streams = (*graph.stage_streams[:-1], (*graph.stage_streams[-1], LABEL_WEIGHTS))
    weighting.label_axes = tuple(range(1, 1 + len(graph.outputs["loss"].shape)))
    return model


class _Weighting:
    """Hooks on the last stage that weight each label's loss and sum a row's."""

    label_axes: tuple[int, ...]

    def take_weights(self, stage: nn.Module, args: Any, kwargs: dict[str, Tensor]) -> Any:
        others = dict(kwargs)
        self._weights = others.pop(LABEL_WEIGHTS)
        return args, others

    def weigh_loss(self, stage: nn.Module, args: Any, outputs: dict[str, Tensor]) -> Any:
        loss = outputs["loss"].float() * self._weights
        del self._weights  # it may belong to a trace, which can't be copied with the graph
        return {**outputs, "loss": loss.sum(self.label_axes) if self.label_axes else loss}
