"""A recording, replayed on other inputs, against the module that it was made from."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from graphs.capture.recorder import record
from graphs.capture.recording import CaptureError
from graphs.capture.stand_ins import stand_ins
from graphs.copying import copy_module

WHOLE = ("linear", "layer_norm", "dropout", "relu", "scaled_dot_product_attention")


class Stage(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.relu = nn.ReLU(inplace=True)
        self.register_buffer("scale", torch.arange(4.0))
        self.body = body

    def forward(self, x):
        return self.body(self, x)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone().mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def skip_sees_the_write(m, x):
    skip = h = m.first(x)
    h += x
    return m.second(h) * skip


def writes_through_views(m, x):
    h = m.first(x)
    column = h[..., 0]
    h[:, 1:] = m.second(x)[:, :-1]
    h.transpose(0, 2)[1].mul_(3)
    h.permute(1, 2, 0).view(-1, 2)[0] = 1
    x = x.detach().clone()
    x.chunk(2, -1)[1].add_(2)
    return h * x + column.unsqueeze(-1)


def fills_a_constant(m, x):
    table = torch.zeros(3, 4)
    before = x + table
    table[0] = 2
    middle = before.sin() + table
    table[1:, 1] += m.first(x)[0, 0, :2]
    return middle + table


def without_gradient(m, x):
    with torch.no_grad():
        target = m.second(x)
        target += 1
    return m.first(x) * target + m.first.weight.data[0] + x.detach()


def masked_write(m, x):
    h = m.first(x)
    h[x > 0] = 0
    return h.masked_fill_(x < -1, 2).unsqueeze_(0).squeeze_(0)


def relu_in_place(m, x):
    h = m.first(m.relu(x))
    m.relu(h[:, 1:])
    return x + h


def checks_its_data(m, x):
    assert not (x > 1e6).any()
    if (x == 0).all():
        print("nothing")
    return x if torch.rand([]) < 0.0 or x.isinf().any() else m.first(x)


BODIES = {
    "a skip connection that is written": skip_sees_the_write,
    "writes through views": writes_through_views,
    "a constant that is filled": fills_a_constant,
    "no_grad": without_gradient,
    "masked writes": masked_write,
    "ReLU in place": relu_in_place,
    "branches that make no difference": checks_its_data,
    "a branch on a buffer": lambda m, x: m.first(x) * m.scale if m.scale.max() > 2 else x,
    "attention": lambda m, x: m.attention(x, x, x, need_weights=False)[0],
    "a custom Function": lambda m, x: Double.apply(m.first(x)),
    "checkpoint": lambda m, x: checkpoint(m.first, x, use_reentrant=True),
    "checkpoint without reentry": lambda m, x: checkpoint(m.first, x, use_reentrant=False),
    "several results": lambda m, x: m.first(x).max(-1)[0] + sum(x.unbind(-1)),
}


def recorded(stage, dtype=torch.float32, **options):
    hollow = copy_module(stage, stand_ins(stage, dtype))
    inputs = {"x": torch.zeros(2, 3, 4, dtype=dtype, requires_grad=True)}
    return record(hollow, inputs, hollow, name="stage", **options)


def result_and_gradients(run, stage, x):
    stage.zero_grad()
    x = x.clone().requires_grad_()
    result = run(x.clone())
    result.sin().sum().backward()
    return result, x.grad, {name: tensor.grad for name, tensor in stage.named_parameters()}


@pytest.mark.parametrize("whole", [(), WHOLE], ids=["aten", "whole"])
@pytest.mark.parametrize("body", BODIES)
def test_a_replay_gives_the_modules_result_and_gradients(body, whole):
    torch.manual_seed(0)
    stage, x = Stage(BODIES[body]), torch.randn(2, 3, 4)
    recording = recorded(stage, whole_functions=whole)
    tensors = stage.state_dict(keep_vars=True)

    actual = result_and_gradients(lambda x: recording.replay({**tensors, "x": x}), stage, x)

    torch.testing.assert_close(actual, result_and_gradients(stage, stage, x))
    assert not any(node.name.endswith("_") for node in recording.nodes)


def hidden_write(m, x):
    h = m.first(x)
    h.data.mul_(2)
    return h


REFUSED = {
    "branches on a tensor's data": lambda m, x: x if x.sum() > 0 else -x,
    "reads a number": lambda m, x: x * x.max().item(),
    "`tolist`": lambda m, x: torch.tensor(x.tolist()),
    "shape of `index`": lambda m, x: x[x > 0],
    "LayerDrop": lambda m, x: x if torch.rand([]) < 0.1 else -x,
    "writes to its parameter 'first.bias'": lambda m, x: x + m.first.bias.data.add_(1),
    "writes to its buffer 'scale'": lambda m, x: x + m.scale[:].add_(1),
    "autograd cannot see": hidden_write,
    "takes a gradient": lambda m, x: torch.autograd.grad(m.first(x).sum(), x)[0],
    "none of its parameters": lambda m, x: x * torch.ones(4, requires_grad=True).mul(OUTSIDE),
}
OUTSIDE = nn.Parameter(torch.ones(4))


@pytest.mark.parametrize("reason", REFUSED)
def test_what_a_list_of_operations_cannot_do_is_refused_with_its_line(reason):
    with pytest.raises(CaptureError, match=rf"stage \(Stage\) at {__file__}:\d+: .*{reason}"):
        recorded(Stage(REFUSED[reason]))


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_random_numbers_from_outside_torch_are_refused(draw):
    with pytest.raises(CaptureError, match="NumPy's random numbers"):
        recorded(Stage(lambda m, x: x * draw()))


def test_whole_calls_are_single_nodes_and_constants_are_folded():
    def body(m, x):
        return functional.dropout(m.second(m.first(x)), 0.5) + torch.arange(4).cos() * 2

    with torch.device("meta"):
        stage = Stage(body)
    stage.second = nn.Sequential(stage.second)
    recording = recorded(
        stage, whole_functions=WHOLE, whole_module=lambda m: isinstance(m, nn.Sequential)
    )

    calls = [node for node in recording.nodes if node.kind == "call"]
    assert [node.name for node in calls] == ["linear", "Sequential", "dropout", "add"]
    assert calls[1].state["0.weight"].target == "second.0.weight"
    assert "random" in calls[2].depends
    assert torch.equal(calls[3].args[1].value, torch.arange(4).cos() * 2)


def test_a_recording_in_float16_shows_the_models_own_casts():
    def body(m, x):
        return functional.layer_norm(m.first(x), (4,)).float().exp().to(x.dtype).softmax(-1)

    nodes = recorded(Stage(body), torch.float16).nodes

    types = {node.name: node.dtype for node in nodes}
    assert (types["exp"], types["_softmax"]) == (torch.float32, torch.float16)


def test_only_equal_computations_share_a_fingerprint():
    first, second, third = (
        recorded(Stage(lambda m, x, c=c: m.first(x) * torch.tensor([c]))).fingerprint()
        for c in (1.0, 1.0, 2.0)
    )
    assert first == second != third
