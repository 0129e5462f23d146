"""Weights as the BERT of Graphcore's PopXL example names and lays them out."""

from __future__ import annotations

import re
from typing import Iterator, Mapping, Sequence

import numpy as np
from torch import Tensor, nn

from graphs import Graph
from graphs.encoder import Embeddings, EncoderLayer
from ipu_lm.core.errors import UserError
from ipu_lm.core.state import LazyTensors
from ipu_lm.interop.graphcore_files import NpzTensors
from ipu_lm.interop.initial import head_part, new_head_parameters

_MODULES = {
    "embeddings.word": "embeddings.word",
    "embeddings.position": "embeddings.positional",
    "embeddings.token_type": "embeddings.token_type",
    "embeddings.norm": "embeddings.norm",
    "head.span": "squad.qa_outputs",
    "head.masked_lm.transform": "head.mlm.transform",
    "head.masked_lm.norm": "head.mlm.norm",
    "head.pooler": "head.nsp.pooler.dense",
    "head.summary": "head.nsp.pooler.dense",  # a classifier starts from the pooler
    "head.sentence": "head.nsp.seq_relationship",
}
_LAYER_MODULES = {
    "qkv": "attention.heads.qkv",
    "attention_output": "attention.output",
    "attention_norm": "attention.norm",
    "intermediate": "feed_forward.intermediate",
    "output": "feed_forward.output",
    "output_norm": "feed_forward.norm",
}
# Their tables have a multiple of 16 rows. The output bias keeps such a row from being predicted.
_ROW_MULTIPLE = 16
_PADDING = {
    "embeddings.word.weight": 0.0,
    "embeddings.positional.weight": 0.0,
    "embeddings.token_type.weight": 0.0,
    "head.mlm.bias": -1e4,
}
_MOST_NAMED = 5


def check_encoder(graph: Graph, source: str) -> None:
    """Their model has few settings, so other encoders would compute something else there."""
    if difference := next(_differences(graph), None):
        raise UserError(f"{source}: Graphcore's format is for BERT, but this model {difference}")


def check_expressible(graph: Graph, source: str) -> None:
    check_encoder(graph, source)
    _check_named([name for name, _ in graph.named_parameters()], source)


def read_weights(
    stored: NpzTensors, graph: Graph, fresh: Mapping[str, Tensor], source: str
) -> tuple[Mapping[str, Tensor], list[str]]:
    """Lazy weights, and the parts of the head that the checkpoint lacks and `fresh` supplies."""
    shapes = {name: tuple(parameter.shape) for name, parameter in graph.named_parameters()}
    new_names = new_head_parameters(graph, lambda name: _their_name(name) in stored)
    loaded = [name for name in shapes if name not in new_names]
    _check_named(loaded, source)
    theirs = {name: str(_their_name(name)) for name in loaded}
    for name, their_name in theirs.items():
        needed = shapes[name][::-1] if _is_transposed(name) else shapes[name]
        if stored.shapes.get(their_name, needed) not in (needed, _padded(their_name, needed)):
            raise UserError(
                f"{source}: {their_name} has the shape {list(stored.shapes[their_name])}, but the "
                f"model needs {list(needed)}"
            )
    if missing := [name for name in theirs.values() if name not in stored]:
        raise UserError(f"{source} lacks {_some(missing)}")
    unused = set(stored).difference(theirs.values())
    if layers := sorted(name for name in unused if name.startswith("layer.")):
        raise UserError(f"{source} has more layers than the model: {_some(layers)}")

    def convert(name: str) -> Tensor:
        if name not in theirs:
            return fresh[name]
        tensor = stored[theirs[name]]
        return (tensor.t() if _is_transposed(name) else tensor)[: shapes[name][0]].contiguous()

    return LazyTensors(shapes, convert), list(dict.fromkeys(map(head_part, new_names)))


def their_arrays(weights: Mapping[str, Tensor], precision: str) -> Iterator[tuple[str, np.ndarray]]:
    for name, tensor in weights.items():
        array = (tensor.t() if _is_transposed(name) else tensor).detach().numpy()
        with np.errstate(over="ignore"):
            array = np.ascontiguousarray(array, precision)
        if not np.isfinite(array).all():
            raise UserError(f"{name} does not fit in {precision}; see --save_precision")
        their_name = str(_their_name(name))
        if their_name in _PADDING:
            rows, array = array, np.empty(_padded(their_name, array.shape), precision)
            array[: len(rows)], array[len(rows) :] = rows, _PADDING[their_name]
        yield their_name, array


def _their_name(parameter: str) -> str | None:
    if parameter == "head.masked_lm.decoder.bias":  # Its weight is always the word embeddings.
        return "head.mlm.bias"
    module, _, leaf = parameter.rpartition(".")
    layer = re.fullmatch(r"layer([0-9]+)\.(.+)", module)
    if layer and layer[2] in _LAYER_MODULES:
        return f"layer.{layer[1]}.{_LAYER_MODULES[layer[2]]}.{leaf}"
    return f"{_MODULES[module]}.{leaf}" if module in _MODULES else None


def _padded(their_name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    return (shape[0] + -shape[0] % _ROW_MULTIPLE, *shape[1:]) if their_name in _PADDING else shape


def _is_transposed(parameter: str) -> bool:
    """Their linear layers are `[inputs, outputs]`. Query, key and value are fused as ours are."""
    return not parameter.startswith("embeddings.")


def _check_named(parameters: Sequence[str], source: str) -> None:
    if unnamed := [name for name in parameters if _their_name(name) is None]:
        raise UserError(f"{source}: Graphcore's format has no place for {_some(unnamed)}")


def _differences(graph: Graph) -> Iterator[str]:
    embeddings, layers = graph.stages[0], graph.stages[1:-1]
    if not isinstance(embeddings, Embeddings):
        yield "is not a Transformer encoder"
        return
    token_types = 0 if embeddings.token_type is None else embeddings.token_type.num_embeddings
    if token_types != 2:
        yield f"has {token_types} token types, not 2"
    if embeddings.position_offset:
        yield f"counts positions from {embeddings.position_offset}"
    if len(set(layers)) < len(layers):
        yield "shares weights between layers"
    for layer in layers:
        if not isinstance(layer, EncoderLayer):
            yield "has other layers"
        elif not isinstance(layer.activation, nn.GELU):
            yield f"has {type(layer.activation).__name__}, not GELU"
        elif (width := layer.output.in_features) != (usual := 4 * layer.output.out_features):
            yield f"has a feed-forward width of {width}, not {usual}"


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
