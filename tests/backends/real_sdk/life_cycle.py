"""Takes graphs through compiling, training, evaluating and resuming under the SDK's real Python.

python -m tests.backends.real_sdk.life_cycle PACKAGES BACKEND REPORT.json CASE...
"""

import dataclasses
import json
import sys
import traceback
from pathlib import Path

import torch

import ipu_lm
from graphs.classifier import encoder_classifier, lstm_classifier
from graphs.lstm import LstmConfig
from graphs.pretraining import Heads, pretraining_graph
from ipu_lm.api.adapter import for_training
from ipu_lm.core.state import State
from ipu_lm.program.optimizer import Optimizer
from ipu_lm.program.target import Target
from tests import families, support
from tests.backends.real_sdk.stand_ins import STAND_INS

ROWS = 7
CONFIG = support.small_config(layers=2, dropout=0.1)
BUILT_IN = {
    "span": lambda: support.small_graph(layers=2, dropout=0.1),
    "classifier": lambda: encoder_classifier(CONFIG, 16, 3, 2, torch.nn.Tanh()),
    "pretraining": lambda: pretraining_graph(CONFIG, 16, Heads(3, {"order": 2}, sentiment=True)),
    "lstm": lambda: lstm_classifier(LstmConfig(5, 6, 4, 6, 2, 8, pooling="ends", dropout=0.1), 2),
}
OPTIMIZERS = {"pretraining": Optimizer("lamb", gradient_clipping=0.0)}


def build_graph(name):
    if name in BUILT_IN:
        return BUILT_IN[name]()
    model = families.build(name, dropout=True)
    return for_training(ipu_lm.to_graph(model, families.examples(name)))


def check_life_cycle(case, backend, stand_in):
    name, _, precision = case.partition(" in ")
    graph = build_graph(name)
    options = stand_in.ipu_options
    if name != "span":  # Overlap builds each phase three times, and in the same way for any model.
        options = dataclasses.replace(options, io_tiles=0)
    target = Target(backend, 16, precision=precision or "float16", ipu=options)
    execution = {"rows": ROWS, "data_parallel": 2, **stand_in.execution}
    training = {"optimizer": OPTIMIZERS.get(name, support.ADAMW), **execution}
    rows = {
        name: torch.zeros(ROWS, *stream.shape, dtype=stream.dtype).numpy()
        for name, stream in graph.inputs.items()
    }
    step = {**rows, "learning_rate": 0.01}

    trainer = support.make_session(graph, target, **training)
    evaluator = support.make_session(graph, target, optimizer=None, **execution)
    expected = distinct_state(graph, trainer.program.moments, filled=False)
    trainer.write_weights(expected.weights)
    for _ in range(2):
        with trainer:
            assert trainer.run(step)["loss"].shape == (ROWS,)
        expected = after_an_update(expected, stand_in)
        assert_same_state(trainer.state(), expected)
        evaluator.write_weights(trainer.state().weights)
        with evaluator:
            shapes = {name: array.shape for name, array in evaluator.run(rows).items()}
        assert shapes == {name: (ROWS, *out.shape) for name, out in graph.outputs.items()}
        assert_same_state(evaluator.state(), State(expected.weights))
    moments = trainer.program.moments
    trainer.close()
    evaluator.close()

    saved = dataclasses.replace(distinct_state(graph, moments, filled=True), step=9, updates=8)
    resumed = support.make_session(graph, target, state=saved, **training)
    with resumed:
        assert_same_state(resumed.state(), saved)
        resumed.run({**step, "learning_rate": 0.02})
        assert_same_state(resumed.state(), after_an_update(saved, stand_in))
    resumed.close()
    stand_in.check_programs()


def distinct_state(graph, moments, filled):
    """Random whole numbers, which float16 holds exactly. Moments are zero unless `filled`."""
    weights = {name: torch.randint(64, p.shape).float() for name, p in graph.named_parameters()}
    trained = {name: p for name, p in graph.named_parameters() if p.requires_grad}
    return State(
        weights,
        {
            f"{moment}/{name}": torch.randint(64 if filled else 1, parameter.shape).float()
            for moment in moments
            for name, parameter in trained.items()
        },
    )


def after_an_update(state, stand_in):
    trained = {key.partition("/")[2] for key in state.moments}
    change = stand_in.added_by_an_update
    return dataclasses.replace(
        state,
        weights={n: w + change if n in trained else w for n, w in state.weights.items()},
        moments={key: moment + change for key, moment in state.moments.items()},
        step=state.step + 1,
        updates=state.updates + 1,
    )


def assert_same_state(actual, expected):
    assert (actual.step, actual.updates) == (expected.step, expected.updates)
    support.assert_same_tensors(actual.weights, expected.weights, atol=0, rtol=0)
    support.assert_same_tensors(actual.moments, expected.moments, atol=0, rtol=0)


def main(packages, backend, report, *cases):
    sys.path.insert(0, packages)
    sys.dont_write_bytecode = True  # The folder is not ours.
    stand_in, failures = STAND_INS[backend](Path(packages).parent), dict.fromkeys(cases)
    for case in cases:
        stand_in.forget_programs()
        try:
            check_life_cycle(case, backend, stand_in)
        except Exception:
            failures[case] = traceback.format_exc()
    Path(report).write_text(json.dumps(failures))


if __name__ == "__main__":
    main(*sys.argv[1:])
