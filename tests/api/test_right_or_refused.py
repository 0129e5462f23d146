"""Habits of ordinary modules: `train` does what plain torch does, or refuses before it starts."""

import random
import warnings
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import ipu_lm
from ipu_lm.testing import assert_same_gradients
from tests.api.models import BACKENDS, WIDTH, Head, Reverse, Stem, arrays, graph_of, tensors
from tests.docs.pages import PAGES, blocks_of
from tests.families import trained_gradients

SLOW_IPU_BACKENDS = [pytest.param(name, marks=pytest.mark.slow) for name in ("popxl", "poptorch")]


class Layers(nn.Module):
    """A stage whose forward pass is `body(self, hidden)`."""

    def __init__(self, body=lambda m, h: m.first(h), **children):
        super().__init__()
        self.body = body
        layers = {"first": nn.Linear(WIDTH, WIDTH), "second": nn.Linear(WIDTH, WIDTH), **children}
        for name, child in layers.items():
            setattr(self, name, child)

    def forward(self, hidden):
        return self.body(self, hidden)


def between(middle, stem=None, head=None):
    return graph_of(stem=stem or Stem(), middle=middle, head=head or Head())


def closure():
    layer = nn.Linear(WIDTH, WIDTH)
    return between(Layers(lambda m, h: layer(h).tanh(), second=layer))


def closure_on_a_later_stage():
    head = Head()
    head.extra = nn.Linear(WIDTH, WIDTH)
    return between(Layers(lambda m, h: head.extra(m.first(h))), head=head)


def method_with_a_closure():
    gain = nn.Parameter(torch.rand(WIDTH))

    class Scaled(nn.Linear):
        def forward(self, hidden):
            return super().forward(hidden) * gain

    stem = Stem()
    stem.gain = gain
    return between(Scaled(WIDTH, WIDTH), stem)


def hook():
    middle = Layers()
    middle.first.register_forward_hook(lambda m, args, output: output + middle.second(args[0]))
    return between(middle)


def skip(m, h):
    kept = h = m.first(h)
    h += m.second.bias
    return h * kept


def teacher(m, h):
    with torch.no_grad():
        target = m.second(h)
    return m.first(h) * target


def weight_norm(apply):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return between(Layers(first=apply(nn.Linear(WIDTH, WIDTH))))


def frozen_norm():
    norm = nn.BatchNorm1d(WIDTH).requires_grad_(False).eval()
    norm.running_mean.normal_()
    return between(Layers(lambda m, h: m.norm(m.first(h)), norm=norm))


def integer_parameter():
    order = nn.Parameter(torch.randperm(WIDTH), requires_grad=False)
    return between(Layers(lambda m, h: m.first(h)[:, m.order], order=order))


def after_a_plain_layer(middle):
    return graph_of(stem=Stem(), plain=nn.Linear(WIDTH, WIDTH), middle=middle, head=Head())


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden):
        ctx.save_for_backward(hidden)
        return hidden * hidden

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


MATCHED = {
    "a closure": closure,
    "a closure on a later stage": closure_on_a_later_stage,
    "a method with a closure": method_with_a_closure,
    "a layer in a hook": hook,
    "an input changed in place": lambda: after_a_plain_layer(
        Layers(lambda m, h: m.first(h.mul_(2)))
    ),
    "ReLU in place": lambda: after_a_plain_layer(nn.Sequential(nn.ReLU(inplace=True), Layers())),
    "a skip that is written": lambda: between(Layers(skip)),
    "no_grad": lambda: between(Layers(teacher)),
    "checkpoint": lambda: between(Layers(lambda m, h: checkpoint(m.first, h, use_reentrant=True))),
    "checkpoint without reentry": lambda: between(
        Layers(lambda m, h: checkpoint(m.first, h, use_reentrant=False))
    ),
    "the older weight_norm": lambda: weight_norm(nn.utils.weight_norm),
    "a frozen BatchNorm": frozen_norm,
    "an integer parameter": integer_parameter,
    "a Function with the true gradient": lambda: between(Layers(lambda m, h: Square.apply(h))),
}
if hasattr(nn.utils.parametrizations, "weight_norm"):
    MATCHED["weight_norm"] = lambda: weight_norm(nn.utils.parametrizations.weight_norm)


def assert_trains_like_plain_torch(make, backend):
    torch.manual_seed(0)
    graph, data = make(), arrays(6)
    graph(**tensors(data))["loss"].mean().backward()
    expected = {name: p.grad for name, p in graph.named_parameters() if p.requires_grad}
    graph.zero_grad()
    execution = {**BACKENDS[backend], **({"layers_per_phase": 1} if backend == "cpu" else {})}

    _, actual = trained_gradients(graph, graph, data, global_batch_size=6, **execution)

    for name, gradient in expected.items():
        gradient = torch.zeros_like(actual[name]) if gradient is None else gradient
        torch.testing.assert_close(actual[name], gradient, rtol=1e-3, atol=2e-6, msg=name)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("backend", ["cpu", *SLOW_IPU_BACKENDS])
@pytest.mark.parametrize("habit", MATCHED)
def test_an_ordinary_habit_trains_as_in_plain_torch(habit, backend):
    assert_trains_like_plain_torch(MATCHED[habit], backend)


def tensor_hook(m, h):
    h = m.first(h)
    if h.requires_grad:
        h.register_hook(lambda gradient: gradient * 3)
    return h


def module_hook():
    middle = Layers()
    middle.first.register_full_backward_hook(lambda m, inputs, outputs: (inputs[0] * 3,))
    return between(middle)


OTHER_GRADIENTS = {
    "a Function": lambda: between(Layers(lambda m, h: Reverse.apply(m.first(h)))),
    "a tensor's hook": lambda: between(Layers(tensor_hook)),
    "a module's hook": module_hook,
}


@pytest.mark.parametrize("habit", OTHER_GRADIENTS)
def test_a_gradient_of_ones_own_is_followed_on_a_cpu_and_refused_on_ipus(habit):
    assert_trains_like_plain_torch(OTHER_GRADIENTS[habit], "cpu")
    for backend in ("popxl", "poptorch"):
        with pytest.raises(ipu_lm.UserError, match=r"middle.*gradient hook"):
            assert_trains_like_plain_torch(OTHER_GRADIENTS[habit], backend)


def empty_parameter():
    middle = Layers(lambda m, h: h @ torch.cat([m.first.weight, m.extra]))
    middle.extra = nn.Parameter(torch.zeros(0, WIDTH))
    return between(middle)


def test_an_empty_parameter_trains_on_a_cpu_and_is_refused_on_ipus():
    assert_trains_like_plain_torch(empty_parameter, "cpu")
    for backend, cause in ("popxl", r"middle\.extra, which is empty"), ("poptorch", "Zero-sized"):
        with pytest.raises(ipu_lm.UserError, match=cause):
            assert_trains_like_plain_torch(empty_parameter, backend)


def inner_gradient(m, h):
    with torch.enable_grad():
        h = h if h.requires_grad else h.requires_grad_()
        return h + torch.autograd.grad(m.first(h).square().sum(), h, create_graph=True)[0]


def clamps(m, h):
    m.first.weight.data.clamp_(-0.1, 0.1)
    return m.first(h)


def replaces(m, h):
    m.first.weight.data = m.first.weight.data * 0.9
    return m.first(h)


def counts(m, h):
    m.calls = getattr(m, "calls", 0) + 1
    return m.first(h) + torch.full_like(h, m.calls * torch.is_grad_enabled())


def parameter_hook():
    middle = Layers()
    middle.first.weight.register_hook(lambda gradient: gradient * 0)
    return between(middle)


def shared_memory():
    middle = Layers()
    middle.second.weight = nn.Parameter(middle.first.weight.data.t())
    return between(middle)


def through_an_object():
    holder, head = type("Holder", (), {})(), Head()
    holder.layer = head.extra = nn.Linear(WIDTH, WIDTH)
    return between(Layers(lambda m, h: holder.layer(h)), head=head)


def stashes():
    notes = {}
    first = Layers(lambda m, h: notes.update(sign=h.detach().sign()) or m.first(h))
    second = Layers(lambda m, h: m.first(h) * notes["sign"][: len(h)].mean(0))
    return graph_of(stem=Stem(), first=first, middle=second, head=Head())


DICE = torch.Generator()
REFUSED = {
    "autograd.grad": (lambda: between(Layers(inner_gradient)), "'middle' at .* takes a gradient"),
    "a write to a weight": (lambda: between(Layers(clamps)), "writes to its parameter"),
    "a replaced weight": (lambda: between(Layers(replaces)), "writes to its parameter"),
    "max_norm": (
        lambda: between(
            Layers(lambda m, h: m.table(h.argmax(1)), table=nn.Embedding(WIDTH, WIDTH, max_norm=1))
        ),
        "writes to its parameter 'middle.table.weight'",
    ),
    "a parameter's hook": (parameter_hook, "middle.first.weight has a gradient hook"),
    "shared memory": (shared_memory, "share their memory"),
    "a complex parameter": (
        lambda: between(Layers(phase=nn.Parameter(torch.ones(2, dtype=torch.complex64)))),
        "middle.phase is complex",
    ),
    "a lazy layer": (
        lambda: between(Layers(first=nn.LazyLinear(WIDTH))),
        "middle.first.weight is lazy",
    ),
    "a scripted layer": (
        lambda: between(Layers(first=torch.jit.trace(nn.Linear(WIDTH, WIDTH), torch.ones(WIDTH)))),
        "'middle.first'.* compiled",
    ),
    "Python's random numbers": (
        lambda: between(Layers(lambda m, h: h if random.random() < 0.5 else m.first(h))),
        "'middle': it draws from Python's",
    ),
    "NumPy's random numbers": (
        lambda: between(Layers(lambda m, h: h * np.random.rand())),
        "'middle': it draws from Python's or NumPy's",
    ),
    "a NumPy generator of its own": (
        lambda: between(
            Layers(lambda m, h: h * (m.dice.random() < 0.999), dice=np.random.default_rng(0))
        ),
        "'middle': it draws from Python's or NumPy's",
    ),
    "a torch generator of its own": (
        lambda: between(Layers(lambda m, h: h * torch.rand(h.shape, generator=DICE))),
        "'middle' at .* a torch.Generator of its own",
    ),
    "state between calls": (lambda: between(Layers(counts)), "'middle'.*keep state between calls"),
    "a tensor kept for a later stage": (stashes, "'middle'"),
    "a layer behind an object": (through_an_object, "'middle'.*uses head.extra.weight, but"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", ["cpu", *SLOW_IPU_BACKENDS])
@pytest.mark.parametrize("habit", REFUSED)
def test_what_no_back_end_could_repeat_is_refused_before_it_changes_a_weight(habit, backend):
    make, message = REFUSED[habit]
    graph = make()
    before = graph.middle.second.weight.clone(), graph.stem.linear.weight.clone()
    first = None if "lazy" in habit else graph.middle.first.weight.clone()

    with pytest.raises(ipu_lm.UserError, match=message):
        ipu_lm.train(graph, arrays(), learning_rate=0.1, **BACKENDS[backend])

    torch.testing.assert_close((graph.middle.second.weight, graph.stem.linear.weight), before)
    assert first is None or torch.equal(graph.middle.first.weight, first)


def test_the_checks_leave_modes_gradients_types_and_random_numbers_alone():
    graph = between(Layers(lambda m, h: functional.dropout(m.first(h), 0.5, m.training))).double()
    graph.middle.eval()
    graph.head.linear.bias.grad = gradient = torch.ones(3, dtype=torch.float64)
    state = torch.get_rng_state()

    assert_same_gradients(graph, arrays(), backends=["cpu"])

    assert (graph.training, graph.middle.training) == (True, False)
    assert graph.head.linear.bias.grad is gradient and graph.stem.linear.weight.grad is None
    assert graph.stem.linear.weight.dtype == graph.stem.scale.dtype == torch.float64
    assert torch.equal(torch.get_rng_state(), state)


def test_assert_same_gradients_takes_the_users_own_modules_for_its_reference():
    class Forgetful(Layers):
        def __deepcopy__(self, memo):
            return Layers(lambda m, h: m.first(h), **deepcopy(dict(self.named_children()), memo))

    graph = between(Forgetful(lambda m, h: m.first(h) + m.second(h) - m.second(h).detach()))

    with pytest.raises(AssertionError, match=r"middle\.second"):
        assert_same_gradients(graph, arrays(), backends=["cpu"])


@pytest.mark.parametrize(
    "execution",
    [
        {"backend": "cpu", "precision": "bfloat16"},
        {**BACKENDS["popxl"], "precision": "float16"},
        {**BACKENDS["poptorch"], "precision": "float16"},
    ],
    ids=lambda execution: execution["backend"],
)
def test_the_manuals_stages_train_in_half_precision(execution):
    page = next(page for page in PAGES if page.name == "your-own-model.md")
    code = next(block.text for block in blocks_of(page) if "class Stem" in block.text)
    names = {}
    torch.manual_seed(0)
    exec(code.partition("print(")[0], names)
    graph, data = names["graph"], {name: rows[:8] for name, rows in names["data"].items()}
    graph(**data)["loss"].mean().backward()

    _, actual = trained_gradients(graph, graph, data, global_batch_size=8, **execution)

    for name, parameter in graph.named_parameters():
        assert (actual[name] - parameter.grad).norm() < 0.05 * parameter.grad.norm(), name
