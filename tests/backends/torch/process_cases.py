"""What each of test_processes.py's processes checks. A launch is slow, so it does many cases."""

import dataclasses
import functools
import json
import os
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from ipu_lm.backends.session import Session
from ipu_lm.backends.torch import replicas
from ipu_lm.backends.torch.communicator import Channel
from ipu_lm.core import distributed
from ipu_lm.core.errors import Stopped, UserError
from ipu_lm.core.state import LazyTensors, State
from ipu_lm.program.target import Target
from tests import support
from tests.backends.torch import nccl_rules
from tests.backends.torch.stages import Gain, Shuffle, around, encoder_decoder, tuple_graph
from tests.program.language_models import language_model
from tests.support import assert_same_tensors, random_steps, small_graph, tied_graph, train

shared_graph = functools.partial(tied_graph, share_layers=True)
TWO_STAGES = {"layers_per_ipu": (2, 1)}
TWO_REPLICAS = {"data_parallel": 2}
TWO_BY_TWO = {**TWO_STAGES, **TWO_REPLICAS}
INTERLEAVED, ZERO_BUBBLE = {"pipeline_order": "interleaved"}, {"pipeline_order": "zero_bubble"}
deep_graph = functools.partial(tied_graph, layers=7)
FOUR_STAGES = {"layers_per_ipu": (0, 1, 1, 1)}


def alone(target):
    return dataclasses.replace(target, devices=1)


def matches_unsplit(make_graph, **execution):
    def case(target):
        graph = make_graph()
        steps = random_steps(graph)  # The last is so short that only one replica has rows.
        weights, losses, norms = support.train_unsplit(graph, steps)
        assert max(norms) > support.ADAMW.gradient_clipping
        state, outputs = train(graph, steps, target, **execution)
        assert_same_tensors(state.weights, weights)
        assert [step["loss"].sum() for step in outputs] == pytest.approx(losses, rel=1e-4)
        assert [float(step["grad_norm"]) for step in outputs] == pytest.approx(norms, rel=1e-4)

    return case


def resumes_with_the_same_dropout(*executions):
    """Each step runs under another split, with a lone process's steps between them."""

    def case(target):
        graph = tied_graph(dropout=0.2)
        turns = [turn for other in executions for turn in [(target, other), (alone(target), {})]]
        steps = random_steps(graph, [7] * len(turns), [0.01] * len(turns))
        state = None
        for step, (place, execution) in zip(steps, turns):
            state, _ = train(graph, [step], place, state=state, **execution)
        expected, _ = train(graph, steps, alone(target))
        assert_same_tensors(state.weights, expected.weights)
        assert_same_tensors(state.moments, expected.moments)

    return case


def one_session_feeds_another(target):
    graph = small_graph()
    steps = random_steps(graph)
    rows = support.random_rows(graph, 5)
    first = support.make_session(graph, target, **TWO_STAGES)
    inference = support.make_session(graph, target, optimizer=None, layers_per_ipu=(1, 2))
    with first:
        first.run_steps(steps[:2])
    second = support.make_session(graph, target, state=first.state(), **TWO_REPLICAS)
    with second, inference:
        second.run_steps(steps[2:])
        inference.write_weights(second.state().weights)
        outputs = inference.run(rows)
    graph.load_state_dict(support.train_unsplit(graph, steps)[0])
    expected = support.unsplit_outputs(graph.eval(), rows)
    assert_same_tensors({name: torch.tensor(array) for name, array in outputs.items()}, expected)


def reads_and_keeps_only_its_own_tensors(target):
    graph = tied_graph()
    weights, read = dict(graph.named_parameters()), []
    lazy = LazyTensors(weights, lambda name: read.append(name) or weights[name])
    session = support.make_session(graph, target, state=State(lazy), **TWO_STAGES)
    with session:
        session.run(random_steps(graph)[0])
    held = {key.split("/")[1] for key in session.executor._store._tensors}
    stages = [{"embeddings", "layer0", "layer1"}, {"layer2", "head"}][distributed.rank()]
    assert held == {n for n in weights if n.split(".")[0] in stages} | {"embeddings.word.weight"}
    assert sorted(read) == sorted(held)


def rank_0_reads_the_state_in_any_order_and_alone(target):
    graph = tied_graph()
    steps = random_steps(graph)
    expected, _ = train(graph, steps, alone(target))
    with support.make_session(graph, target, **TWO_STAGES) as session:
        session.run_steps(steps)
        with session.gather_state() as state:
            if distributed.rank() == 0:
                backwards = {name: state.weights[name] for name in reversed(list(state.weights))}
                assert_same_tensors(backwards, expected.weights)
                assert_same_tensors(state.moments, expected.moments)
            else:
                assert (state.step, dict(state.weights)) == (len(steps), {})
        whole = session.state()
    if distributed.rank() == 1:
        assert_same_tensors(whole.weights, expected.weights)


def all_skip_a_step_that_overflows_in_one(target):
    graph = small_graph()
    first, second = random_steps(graph)[:2]
    poisoned = {**first, "label_weights": first["label_weights"].copy()}
    poisoned["label_weights"][2] = np.inf
    state, outputs = train(graph, [first, poisoned, second], target, **TWO_BY_TWO)
    assert [bool(step["skipped"]) for step in outputs] == [False, True, False]
    assert_same_tensors(state.weights, support.train_unsplit(graph, [first, second])[0])


def bfloat16_crosses_between_processes(target):
    graph, target = small_graph(), dataclasses.replace(target, precision="bfloat16")
    rows = support.random_rows(graph, 7)
    actual = support.gradients(graph, rows, target, **TWO_STAGES)
    assert_same_tensors(actual, support.unsplit_gradients(graph, rows), atol=0.01, rtol=0.1)


def channels_let_go(target):
    held, send = [], Channel.send

    def watched(channel, *arguments):
        send(channel, *arguments)
        held.append(len(channel._pending))

    with mock.patch.object(Channel, "send", watched):
        for order in "1f1b", "afab":
            execution = {**TWO_STAGES, "micro_batch_size": 1, "pipeline_order": order}
            matches_unsplit(small_graph, **execution)(target)
    assert max(held) == 2


def replicas_share(optimizer):
    """Each holds half of the moments, of which some are too small to divide."""

    def case(target):
        graph = around(Gain(), torch.nn.Linear(6, 6))
        steps = random_steps(graph)
        expected, _ = train(graph, steps, alone(target), optimizer=optimizer)
        with support.make_session(graph, target, optimizer=optimizer, **TWO_REPLICAS) as session:
            session.run_steps(steps)
            assert_same_tensors(session.state().weights, expected.weights)
            with session.gather_state() as state:
                assert_same_tensors(state.moments, {} if distributed.rank() else expected.moments)
            stored = session.executor._store._tensors
            held = sum(stored[key].untyped_storage().nbytes() for key in expected.moments)
        whole = sum(4 * tensor.numel() for tensor in expected.moments.values())
        assert held == pytest.approx(whole / 2, rel=0.02)
        assert sum(distributed.gather(held)) == whole

    return case


def sums_begin_during_the_backward_pass(target):
    graph, events = small_graph(), []

    def note_backward(module, inputs, result):
        result.register_hook(lambda gradient: events.append("backward"))

    def noted(*arguments, **keywords):
        events.append("bucket")
        return exchange(*arguments, **keywords)

    graph.embeddings.register_forward_hook(note_backward)
    exchange = torch.distributed.all_to_all_single
    with mock.patch.object(torch.distributed, "all_to_all_single", noted):
        train(graph, random_steps(graph, [4]), target, rows=4, **TWO_REPLICAS)
    sums = events.count("bucket") / 2  # As many again carry the new weights.
    assert events.index("backward") > sums / 2
    assert sums < len(list(graph.parameters())) / 2


def frozen_first_stage():
    graph = small_graph()
    graph.embeddings.requires_grad_(False)
    return graph


def refuses_a_program_for_another_count(target):
    graph = small_graph()
    program = support.make_session(graph, alone(target), **TWO_BY_TWO).program
    with pytest.raises(UserError, match="need 4 processes or just one, and there are 2"):
        Session(graph, program, target)


def shares_values(target):
    assert distributed.broadcast({"from": distributed.rank()}) == {"from": 0}
    assert distributed.gather(distributed.rank()) == [0, 1]
    assert distributed.local_world_size() == 2


def merges_the_trace(target):
    graph, path = small_graph(), Path(target.offload_dir) / "trace.json"
    session = support.make_session(graph, target, **TWO_BY_TWO)
    with session, session.trace_to(path):
        session.run(random_steps(graph)[0])
    distributed.barrier()
    events = json.loads(path.read_text())["traceEvents"]
    tracks = {(e["pid"], e["args"]["name"]) for e in events if e["name"] == "thread_name"}
    assert tracks >= {(1 + 2 * r + d, f"replica {r}, device {d}") for r in (0, 1) for d in (0, 1)}


CASES = {
    2: {
        "1f1b": matches_unsplit(small_graph, **TWO_STAGES),
        "1f1b, tied, recomputed": matches_unsplit(tied_graph, **TWO_STAGES, recompute=True),
        "afab, tied": matches_unsplit(tied_graph, layers_per_ipu=(1, 2), pipeline_order="afab"),
        "more micro-batches than a channel holds": channels_let_go,
        "stages, shared layers": matches_unsplit(shared_graph, **TWO_STAGES),
        "stages, one frozen": matches_unsplit(frozen_first_stage, layers_per_ipu=(0, 3)),
        "tuples": matches_unsplit(tuple_graph, pipeline_stages=2, recompute=True),
        "slices in both": matches_unsplit(language_model, pipeline_stages=2, vocabulary_slices=5),
        "an integer parameter": matches_unsplit(lambda: around(Shuffle()), layers_per_ipu=(0, 1)),
        "replicas": matches_unsplit(small_graph, **TWO_REPLICAS),
        "replicas, phases on disk": matches_unsplit(
            tied_graph, **TWO_REPLICAS, layers_per_phase=1, offload="disk"
        ),
        "replicas, phases, tuples": matches_unsplit(
            tuple_graph, **TWO_REPLICAS, layers_per_phase=1
        ),
        "replicas, shared layers": matches_unsplit(shared_graph, **TWO_REPLICAS),
        "replicas share AdamW": replicas_share(support.ADAMW),
        "replicas share LAMB": replicas_share(dataclasses.replace(support.ADAMW, name="lamb")),
        "buckets": sums_begin_during_the_backward_pass,
        **{
            f"{order['pipeline_order']}, {name}": matches_unsplit(make_graph, **order, **split)
            for order in (INTERLEAVED, ZERO_BUBBLE)
            for name, make_graph, split in [
                ("tied, recomputed", tied_graph, {**TWO_STAGES, "recompute": True}),
                ("shared layers", shared_graph, {"layers_per_ipu": (1, 2), "micro_batch_size": 1}),
                ("encoder-decoder", encoder_decoder, {"pipeline_stages": 2}),
            ]
        },
        "resume": resumes_with_the_same_dropout(
            TWO_STAGES, TWO_REPLICAS, {**TWO_STAGES, **INTERLEAVED}, {**TWO_STAGES, **ZERO_BUBBLE}
        ),
        "one session feeds another": one_session_feeds_another,
        "own tensors only": reads_and_keeps_only_its_own_tensors,
        "state without collectives": rank_0_reads_the_state_in_any_order_and_alone,
        "bfloat16": bfloat16_crosses_between_processes,
        "wrong count": refuses_a_program_for_another_count,
        "share": shares_values,
    },
    4: {
        "2 x 2, tied": matches_unsplit(tied_graph, **TWO_BY_TWO),
        "4 stages, 7 micro-batches": matches_unsplit(tied_graph, **FOUR_STAGES, micro_batch_size=1),
        "2 x 2, afab": matches_unsplit(small_graph, **TWO_BY_TWO, pipeline_order="afab"),
        "4 stages, shared layers": matches_unsplit(shared_graph, **FOUR_STAGES),
        **{
            f"{order['pipeline_order']}, {name}": matches_unsplit(make_graph, **order, **split)
            for order in (INTERLEAVED, ZERO_BUBBLE)
            for name, make_graph, split in [
                ("2 x 2, tied", tied_graph, {**TWO_BY_TWO, "micro_batch_size": 1}),
                (
                    "2 x 2, encoder-decoder",
                    encoder_decoder,
                    {**TWO_BY_TWO, "layers_per_ipu": (3, 1)},
                ),
                ("4 stages", deep_graph, {"layers_per_ipu": (1, 2, 3, 1), "micro_batch_size": 1}),
            ]
        },
        "resume": resumes_with_the_same_dropout(TWO_BY_TWO, FOUR_STAGES),
        "overflow": all_skip_a_step_that_overflows_in_one,
        "trace": merges_the_trace,
    },
}


def main(backend, folder, environment):
    os.environ.update(environment)
    torch.set_num_threads(1)
    target = Target(backend, distributed.world_size(), offload_dir=folder)
    replicas.BUCKET_ELEMENTS, kinds = 400, set()  # Some tensors share one, and some fill several.
    passed = Path(folder) / f"passed-{distributed.rank()}.txt"
    with distributed.join_processes(backend), passed.open("w") as file:
        for name, case in CASES[target.devices].items():
            with nccl_rules.recording(on_gpus=backend == "cuda") as log:
                case(target)
            nccl_rules.check(distributed.gather(log))
            kinds.update(entry.kind for entry in log if isinstance(entry, nccl_rules.Call))
            print(name, file=file, flush=True)
    assert kinds == {"transfer", "all_reduce", "all_to_all_single"}
    with pytest.raises(Stopped), distributed.join_processes(backend):
        raise Stopped("as by max_hours", None)
    assert torch.distributed.is_initialized()
    # As a script's second call does. Whoever comes first must not find the others' old addresses.
    time.sleep(0.3 * (distributed.rank() % 2))
    with distributed.join_processes(backend):
        assert distributed.gather(distributed.rank()) == list(range(target.devices))
