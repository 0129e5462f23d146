"""Every update rule on every back end, against torch.optim or the published formula."""

import copy
import dataclasses

import pytest
import torch

from ipu_lm.backends.popxl import parameters
from ipu_lm.core.errors import UserError
from ipu_lm.program.optimizer import Optimizer
from ipu_lm.program.target import Target
from tests import support

BASE = Optimizer(epsilon=1e-3, weight_decay=0.1, gradient_clipping=0.5)
RULES = {
    "sgd": {"name": "sgd"},
    "momentum": {"name": "sgd", "momentum": 0.9},
    "adam": {"name": "adam"},
    "adam uncorrected": {"name": "adam", "bias_correction": False, "weight_decay": 0.0},
    "adamw uncorrected": {"bias_correction": False},
    "lamb": {"name": "lamb"},
    "lamb uncorrected": {"name": "lamb", "bias_correction": False},
}
UNCLIPPED_ON_POPTORCH = ("momentum", "adam", "lamb", "lamb uncorrected")
NOT_ON_POPTORCH = ("adam uncorrected", "adamw uncorrected")
TARGETS = {
    "cpu": support.CPU,
    "popxl": Target("popxl", devices=2, emulated=True),
    "poptorch": Target("poptorch", devices=4, emulated=True),
}
EXECUTION = {
    "cpu": {"layers_per_phase": 1},
    "popxl": {"data_parallel": 2},
    "poptorch": {"layers_per_ipu": 1, "data_parallel": 2},
}


class Formula(torch.optim.Optimizer):
    """AdamW and LAMB as You et al. (2020) state them; torch has neither without correction."""

    def __init__(self, groups, rule):
        super().__init__(groups, {"lr": 0.0})
        self.rule, self.count = rule, 0

    @torch.no_grad()
    def step(self):
        rule = self.rule
        self.count += 1
        for group in self.param_groups:
            for w in group["params"]:
                state = self.state[w]
                m = state["m"] = rule.beta1 * state.get("m", 0) + (1 - rule.beta1) * w.grad
                v = state["v"] = rule.beta2 * state.get("v", 0) + (1 - rule.beta2) * w.grad**2
                if rule.bias_correction:
                    m, v = m / (1 - rule.beta1**self.count), v / (1 - rule.beta2**self.count)
                u = m / (v.sqrt() + rule.epsilon) + group["weight_decay"] * w
                scaled = rule.name == "lamb" and w.ndim > 1 and w.norm() > 0
                w -= group["lr"] * u * (w.norm() / u.norm() if scaled else 1)


def reference_weights(graph, steps, rule):
    model = copy.deepcopy(graph)
    groups = [
        {
            "params": [w for w in model.parameters() if w.ndim > 1],
            "weight_decay": rule.weight_decay,
        },
        {"params": [w for w in model.parameters() if w.ndim <= 1], "weight_decay": 0.0},
    ]
    if rule.name == "sgd":
        optimizer = torch.optim.SGD(groups, lr=0.0, momentum=rule.momentum)
    elif rule.name == "adam" and rule.bias_correction:
        optimizer = torch.optim.Adam(groups, eps=rule.epsilon)
    else:
        optimizer = Formula(groups, rule)
    for step in steps:
        optimizer.zero_grad()
        support.unsplit_outputs(model, step)["loss"].sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), rule.gradient_clipping or float("inf"))
        for group in optimizer.param_groups:
            group["lr"] = step["learning_rate"]
        optimizer.step()
    return {name: weight.detach() for name, weight in model.named_parameters()}


def rule_for(name, backend):
    rule = dataclasses.replace(BASE, **RULES[name])
    if backend == "poptorch" and name in UNCLIPPED_ON_POPTORCH:
        return dataclasses.replace(rule, gradient_clipping=0.0)
    return rule


@pytest.mark.parametrize(
    ("name", "backend"),
    [(n, b) for n in RULES for b in TARGETS if b != "poptorch" or n not in NOT_ON_POPTORCH],
)
def test_weights_match_the_reference_across_a_change_of_back_end(name, backend, monkeypatch):
    monkeypatch.setattr(parameters, "LARGEST_SHARD", 150)  # so that LAMB's norms span slices
    graph, rule = support.tied_graph(layers=2), rule_for(name, backend)
    with torch.no_grad():
        graph.layer0.output.weight.zero_()  # where LAMB's ratio is undefined
    steps = support.random_steps(graph)
    state, _ = support.train(graph, steps[:1], optimizer=rule)
    execution = {"optimizer": rule, **EXECUTION[backend]}
    state, _ = support.train(graph, steps[1:3], TARGETS[backend], state=state, **execution)
    state, _ = support.train(graph, steps[3:], state=state, optimizer=rule)
    support.assert_same_tensors(state.weights, reference_weights(graph, steps, rule), atol=3e-5)


@pytest.mark.parametrize("backend", ["popxl", "poptorch"])
@pytest.mark.parametrize("name", ["sgd", "momentum"])
def test_the_loss_scale_leaves_no_trace_on_sgd(name, backend):
    graph, rule = support.tied_graph(layers=2), rule_for(name, backend)
    steps = support.random_steps(graph)[:2]
    half = dataclasses.replace(TARGETS[backend], precision="float16")
    first, _ = support.train(graph, steps[:1], optimizer=rule)
    expected, _ = support.train(graph, steps[1:], optimizer=rule, state=first)
    actual, _ = support.train(
        graph, steps[1:], half, optimizer=rule, state=first, loss_scaling=4, **EXECUTION[backend]
    )
    support.assert_same_tensors(actual.weights, expected.weights, atol=3e-3, rtol=2e-3)
    support.assert_same_tensors(actual.moments, expected.moments, atol=0.05, rtol=0.05)


@pytest.mark.parametrize("name", UNCLIPPED_ON_POPTORCH + NOT_ON_POPTORCH)
def test_poptorch_refuses_what_it_would_compute_differently(name):
    rule = dataclasses.replace(BASE, **RULES[name])
    remedy = "--bias_correction True" if name in NOT_ON_POPTORCH else "--gradient_clipping 0"
    with pytest.raises(UserError, match=f"{remedy}, or --backend popxl"):
        support.make_session(support.small_graph(layers=2), TARGETS["poptorch"], optimizer=rule)
