"""Predictors and runs that share a process, or that a fork has copied."""

import functools
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import ipu_lm
from ipu_lm.training.predictor import Predictor
from tests import kills, support
from tests.api.models import arrays, classifier


def logits(predictor, weights, rows):
    with predictor.using(weights):
        return predictor.run_step(rows)["start_logits"]


def serves_from_forks(offload):
    """As a web server does: it loads and warms a model, and then forks its workers."""
    torch.set_num_threads(2)
    graph = support.small_graph(hidden_size=256)
    weights = {name: tensor.detach() for name, tensor in graph.named_parameters()}
    execution = {"backend": "cpu", "offload": offload, "layers_per_phase": 1}
    predict = functools.partial(logits, Predictor.of(graph, ["start_logits"], execution), weights)
    requests = [support.random_rows(graph, 8, seed) for seed in range(3)]
    expected = list(map(predict, requests))

    def is_right(worker):
        answers = (predict(requests[worker]) for _ in range(8))
        return all(np.allclose(answer, expected[worker], atol=1e-4) for answer in answers)

    def fork(worker):
        if pid := os.fork():
            return pid
        signal.alarm(60)
        try:
            os._exit(0 if is_right(worker) else 1)
        finally:
            os._exit(2)

    at_rest, busy, done = fork(1), threading.Event(), threading.Event()

    def hold():
        with predict.args[0].using(weights):
            busy.set()
            done.wait()

    threading.Thread(target=hold).start()
    busy.wait()
    while_busy = fork(2)
    done.set()
    assert is_right(0)
    assert [os.waitpid(pid, 0)[1] for pid in (at_rest, while_busy)] == [0, 0]


def serves_from_forks_in_each_store():
    for offload in "disk", "auto":
        serves_from_forks(offload)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_forked_predictors_give_their_parents_answers():
    assert kills.wait(kills.fork(serves_from_forks_in_each_store)) == 0


def test_threads_draw_the_dropout_masks_that_they_would_alone():
    graph, model = support.small_graph(dropout=0.3), classifier()
    steps = support.random_steps(graph)

    def train():
        return support.train(graph, steps, layers_per_phase=1)[0].weights

    def predict():
        return ipu_lm.predict(model, arrays(), backend="cpu")

    jobs, interval = [train, predict] * 2, sys.getswitchinterval()
    expected = [train(), predict()] * 2
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(jobs)) as threads:
            found = list(threads.map(lambda job: job(), jobs))
    finally:
        sys.setswitchinterval(interval)
    for actual, wanted in zip(found, expected):
        support.assert_same_tensors(actual, wanted, atol=0, rtol=0)
