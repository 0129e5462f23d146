"""The rules that PopTorch and PopART apply to a whole graph when they compile it."""

from __future__ import annotations

import math

import torch

from .enums import OutputMode
from .errors import not_emulated, refusal
from .graph import Graph, Node
from .operators import LOSSES
from .options import Options
from .strategies import Place, ShardedExecution

_PROTOBUF_BYTES = 2**31 - 1


def check_graph(graph: Graph, options: Options, training: bool) -> None:
    _check_blocks(graph)
    _check_shared_weights(graph)
    if not isinstance(options._execution_strategy, ShardedExecution):
        _check_stages(graph)
        _check_pipeline_depth(graph.forward_stages, options, training)
    _check_options(graph, options, training)
    _check_size(graph, options)


def ipus_per_replica(graph: Graph) -> int:
    return 1 + max((node.place.ipu for node in graph.nodes if node.place), default=0)


def final_loss(graph: Graph) -> int:
    """Return the value to differentiate: the one loss that feeds no other."""
    finals: list[Node] = []
    feeds_a_loss: set[int] = set()
    for node in reversed(graph.nodes):
        feeds = bool(feeds_a_loss.intersection(node.results))
        if node.name in LOSSES and not feeds:
            finals.append(node)
        if node.name in LOSSES or feeds:
            feeds_a_loss.update(node.operands)
    if not finals:
        raise refusal(
            "A training model must compute a loss in forward and return it: one of torch's "
            "losses, or poptorch.identity_loss."
        )
    if len(finals) > 1:
        raise refusal(
            f"This loss is independent of the one at {finals[1].line}, and a model has one final "
            "loss. Wrap their combination in poptorch.identity_loss.",
            finals[0].line,
        )
    return next(iter(finals[0].results))


def weights_behind(loss: int, graph: Graph) -> list[str]:
    """Return the trainable parameters that the loss has a gradient for."""
    reached, trained = {loss}, _depending_on_weights(graph)
    for node in reversed(graph.nodes):
        if node.name != "detach" and reached.intersection(node.results):
            reached.update(n for n in node.operands if graph.types[n].dtype.is_floating_point)
            if node.name == "batch_norm" and not node.args[5] and trained & {*node.results}:
                raise refusal("PopART has no gradient for a batch norm in eval().", node.line)
    return [name for name in graph.trainable if graph.variables[name] in reached]


def _depending_on_weights(graph: Graph) -> set[int]:
    values = {graph.variables[name] for name in graph.trainable}
    for node in graph.nodes:
        if node.name != "detach" and values.intersection(node.operands):
            values.update(node.results)
    return values


def _place(node: Node) -> Place:
    if node.place is None:
        raise refusal(
            f"No active Block: {node.name} comes after the end of a `with poptorch.Block`, "
            "and from then on every operation must be inside one.",
            node.line,
        )
    return node.place


def _check_blocks(graph: Graph) -> None:
    for node in graph.nodes:
        if _place(node).ipu < 0:
            raise refusal(f"There is no IPU {_place(node).ipu}.", node.line)


def _check_shared_weights(graph: Graph) -> None:
    names = {number: name for name, number in graph.variables.items()}
    first_users: dict[int, Node] = {}
    for node in graph.nodes:
        for number in filter(names.__contains__, node.operands):
            first = first_users.setdefault(number, node)
            if _place(first).ipu != _place(node).ipu:
                raise refusal(
                    f"{names[number]} is used here on IPU {_place(node).ipu}, and at {first.line} "
                    f"on IPU {_place(first).ipu}. Layers that share a weight must share an IPU.",
                    node.line,
                )


def _check_stages(graph: Graph) -> None:
    if len({_place(node).ipu for node in graph.nodes}) < 2:
        return
    ipus: dict[int, int] = {}
    made_in: dict[int, int] = {}
    for node in graph.nodes:
        stage, ipu = _place(node)
        if ipus.setdefault(stage, ipu) != ipu:
            raise refusal(
                f"Pipeline stage {stage} is on both IPU {ipus[stage]} and IPU {ipu}.", node.line
            )
        latest = max((made_in.get(number, 0) for number in node.operands), default=0)
        if latest > stage:
            raise refusal(
                f"Pipeline stage {stage} uses a result of the later stage {latest}. To return "
                "to an IPU, use a new Block under PipelinedExecution(AutoStage.AutoIncrement).",
                node.line,
            )
        made_in.update(dict.fromkeys(node.results, stage))


def _check_pipeline_depth(stages: int, options: Options, training: bool) -> None:
    if training:
        setting, given = "Training.gradientAccumulation", options.Training.gradient_accumulation
    else:
        setting, given = "deviceIterations", options.device_iterations
    needed = 2 * stages - 1 if training else stages
    if given < needed:
        raise refusal(
            f"A pipeline of {stages} forward stages needs {setting} of at least {needed}, "
            f"not {given}. Every change of IPU starts a stage."
        )


def _check_size(graph: Graph, options: Options) -> None:
    numbers = [*graph.constants]
    if not options._Popart.options.get("saveInitializersToFile"):
        numbers += graph.variables.values()
    types = [graph.types[number] for number in numbers]
    size = sum(
        math.prod(shape) * torch.empty(0, dtype=dtype).element_size() for shape, dtype in types
    )
    if size > _PROTOBUF_BYTES:
        raise refusal(
            "The model does not fit in a protobuf of 2 GB. Keep its weights outside it with the "
            "PopART option saveInitializersToFile."
        )


def _check_options(graph: Graph, options: Options, training: bool) -> None:
    per_replica = options.device_iterations * options.Training.gradient_accumulation
    if options.output_mode == OutputMode.EveryN and per_replica % options.output_return_period:
        raise refusal(
            f"The period of OutputMode.EveryN must divide a replica's {per_replica} micro-batches."
        )
    changed = [name for name, number in graph.variables.items() if number in graph.overwritten]
    if changed and options.replication_factor > 1 and options.broadcast_buffers:
        raise refusal(
            f"forward changes {changed[0]}, and PopTorch cannot keep buffers equal across "
            "replicas. Call Options.broadcastBuffers(False) if they may differ."
        )
    if training and set(changed) & set(graph.trainable):
        raise not_emulated("Changing a trainable parameter inside forward")
    if training and options.Distributed.numProcesses > 1:
        raise not_emulated("Training across several processes")
