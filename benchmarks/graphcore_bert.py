"""Our PopXL program for SQuAD beside Graphcore's, both on the emulator.

`updates` trains a small BERT with each, from the same weights, on unpadded rows, with tanh GELU and
no dropout, clipping or bias correction. `counters` builds both at BERT-large's width under
Graphcore's settings, with two layers and with three. The difference is one layer and its update.

It needs a checkout of graphcore/examples, and the packages that docs/emulator-addons.md lists.
"""

from __future__ import annotations

import dataclasses
import importlib
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

import ipu_lm
from benchmarks.support.arguments import SKIPPED, Parser
from benchmarks.support.shapes import MODELS
from graphs import Graph
from graphs.encoder import EncoderConfig
from graphs.span import span_graph
from ipu_lm import emulator
from ipu_lm.backends.session import Session
from ipu_lm.core.state import State
from ipu_lm.emulator.counters import Counters
from ipu_lm.emulator.popxl._engine.counting import count
from ipu_lm.interop.graphcore import _is_transposed, _their_name

# Graphcore's settings for BERT-large, and those of ours that correspond to its fixed choices.
LARGE = {"micro_batch_size": 4, "data_parallel": 16, "io_tiles": 64}
LARGE_ROWS, LARGE_LENGTH = 128, 384
OURS = {
    "backend": "popxl",
    "emulate": True,
    "layers_per_phase": 1,
    "executable_cache_dir": None,
    "half_partials": True,
}
PLAIN_ADAM = {"gradient_clipping": 0.0, "bias_correction": False}

SMALL = {"micro_batch_size": 2, "data_parallel": 2, "io_tiles": 64, "loss_scaling": 128}
SMALL_ROWS, SMALL_LENGTH, RATE = 8, 32, 1e-3
# Graphcore pads each table to a multiple of 16 rows.
SMALL_MODEL = EncoderConfig(
    256, 64, 2, 4, 256, SMALL_LENGTH, 16, "gelu_tanh", 1e-5, dropout=0.0, attention_dropout=0.0
)


def their_session(
    model: EncoderConfig, length: int, rows: int, precision: str, execution: dict[str, int]
) -> Any:
    shape = {
        "layers": model.layers,
        "hidden_size": model.hidden_size,
        "sequence_length": length,
        "dropout_prob": model.dropout,
        "embedding": {"vocab_size": model.vocab_size, "max_positional_length": model.positions},
        "attention": {"heads": model.heads},
    }
    config = importlib.import_module("config").BertConfig.from_dict(
        {"model": shape, "training": {"global_batch_size": rows}, "execution": execution}
    )
    config.model.dtype = getattr(importlib.import_module("popxl"), precision)
    return importlib.import_module("squad_training").squad_training_phased(config)


def in_other_layout(name: str, array: np.ndarray) -> np.ndarray:
    """Graphcore keeps a linear layer's matrix transposed."""
    return array.T if _is_transposed(name) else array


def train_theirs(
    start: dict[str, np.ndarray], steps: list[dict[str, np.ndarray]], precision: str
) -> tuple[list[float], dict[str, np.ndarray]]:
    session = their_session(SMALL_MODEL, SMALL_LENGTH, SMALL_ROWS, precision, SMALL)
    variables = {name: session.state.to_dict()[_their_name(name)] for name in start}
    session.write_variables_data(
        {variables[name]: in_other_layout(name, start[name]).astype(precision) for name in start}
    )
    losses = []
    with session:
        for step in steps:
            labels = np.concatenate([step["start_positions"], step["end_positions"]], axis=1)
            arrays = (step["input_ids"], step["token_type_ids"], 1, labels, RATE)
            inputs = {}
            for stream, values in zip(session.inputs, arrays):
                shape = session._full_input_shape(stream.shape)
                inputs[stream] = np.resize(values, shape).astype(stream.dtype.as_numpy())
            losses.append(float(session.run(inputs)[session.outputs.loss].mean(dtype=float)))
    return losses, {
        name: in_other_layout(name, session.get_tensor_data(variable))
        for name, variable in variables.items()
    }


def weights_of(graph: Graph) -> dict[str, np.ndarray]:
    return {name: tensor.detach().numpy().copy() for name, tensor in graph.named_parameters()}


def random_step(random: np.random.Generator) -> dict[str, np.ndarray]:
    tokens = (SMALL_ROWS, SMALL_LENGTH)
    return {
        "input_ids": random.integers(0, SMALL_MODEL.vocab_size, tokens),
        "token_type_ids": random.integers(0, 2, tokens),
        "position_ids": np.resize(np.arange(SMALL_LENGTH), tokens),
        "segment_ids": np.ones(tokens, int),
        "start_positions": random.integers(0, SMALL_LENGTH, (SMALL_ROWS, 1)),
        "end_positions": random.integers(0, SMALL_LENGTH, (SMALL_ROWS, 1)),
        "label_weights": np.ones((SMALL_ROWS, 1), np.float32),
    }


def compare_updates(precision: str, updates: int) -> None:
    torch.manual_seed(0)
    graph = span_graph(SMALL_MODEL, SMALL_LENGTH, 1)
    for tensor in graph.parameters():
        if tensor.dim() > 1:
            tensor.data = 0.02 * torch.randn_like(tensor)
        tensor.data = tensor.data.half().float()
    start, random = weights_of(graph), np.random.default_rng(0)
    steps = [random_step(random) for _ in range(updates)]
    their_losses, theirs = train_theirs(start, steps, precision)

    our_losses: list[float] = []
    ipu_lm.train(
        graph,
        {name: np.concatenate([step[name] for step in steps]) for name in steps[0]},
        learning_rate=RATE,
        on_step=lambda update: our_losses.append(update.loss),
        shuffle=False,
        global_batch_size=SMALL_ROWS,
        precision=precision,
        **{**OURS, **PLAIN_ADAM, **SMALL},
    )
    cosines = {}
    for name, ours in weights_of(graph).items():
        if ours.ndim > 1:
            a, b = ((weights - start[name]).ravel() for weights in (ours, theirs[name]))
            cosines[name] = a @ b / np.linalg.norm(a) / np.linalg.norm(b)
    gap = np.abs(np.divide(our_losses, their_losses) - 1).max()
    worst = min(cosines, key=cosines.__getitem__)
    print(
        f"{precision}, {updates} updates: the losses differ by at most {gap:.4%}; the lowest "
        f"cosine among {len(cosines)} matrices' changes is {cosines[worst]:.4f}, for {worst}"
    )


def count_ours(model: EncoderConfig, **optimizer: float) -> Counters:
    graph = span_graph(model, LARGE_LENGTH, 1)
    settings = {**OURS, **PLAIN_ADAM, **LARGE, **optimizer, "global_batch_size": LARGE_ROWS}
    plan = ipu_lm.plan(graph, **settings)
    state = State({name: tensor.detach() for name, tensor in graph.named_parameters()})
    return count(Session(graph, plan.program, plan.target, state).executor.ir)


def count_theirs(model: EncoderConfig) -> Counters:
    return count(their_session(model, LARGE_LENGTH, LARGE_ROWS, "float16", LARGE).ir)


def one_layer(count_program: Any) -> dict[str, int]:
    """The peak is the three-layer program's own, which a layer sets as the vocabulary is small."""
    model = dataclasses.replace(MODELS["BERT-large"], vocab_size=1024)
    two, three = (count_program(dataclasses.replace(model, layers=n)) for n in (2, 3))
    names = [field.name for field in dataclasses.fields(Counters)][1:-1]
    found = {name: getattr(three, name) - getattr(two, name) for name in names}
    for unit in "bytes", "flops":
        found[f"all {unit}"] = sum(found[name] for name in names if name.startswith(unit))
    return {**found, "peak_live_bytes": three.peak_live_bytes[0]}


def compare_counters() -> None:
    ours, theirs = one_layer(count_ours), one_layer(count_theirs)
    print(f"{'One layer, one step, one IPU':30}{'ours':>18}{'Graphcore':>18}{'ratio':>8}")
    for name, figure in ours.items():
        ratio = f"{figure / theirs[name]:.2f}" if theirs[name] else ""
        print(f"{name:30}{figure:18,}{theirs[name]:18,}{ratio:>8}")
    clipped = one_layer(lambda model: count_ours(model, gradient_clipping=1.0))["all bytes"]
    print(f"{'all bytes, if ours clips':30}{clipped:18,}{clipped / theirs['all bytes']:26.2f}")


def main() -> int:
    parser = Parser(__doc__)
    parser.add_argument("--examples", type=Path, help="the checkout of graphcore/examples")
    parser.option("parts", ["updates", "counters"], "which", ["updates"])
    parser.option("updates", 5, "how many each program makes", 1)
    flags = parser.parse()
    if flags.examples is None:
        print("Skipped: give a checkout of graphcore/examples as --examples.")
        return SKIPPED
    emulator.install()
    sys.path.insert(0, str(flags.examples / "nlp/bert/popxl"))
    if "updates" in flags.parts:
        for precision in "float32", "float16":
            compare_updates(precision, flags.updates)
    if "counters" in flags.parts:
        compare_counters()
    return 0


if __name__ == "__main__":
    sys.exit(main())
