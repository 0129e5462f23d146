"""Each lowering rule against torch, in value and gradient, and what is refused."""

import inspect
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from graphs import Graph, Stream
from ipu_lm.backends.popxl import stages
from ipu_lm.backends.popxl.builder import Builder
from ipu_lm.backends.popxl.rules import RULES, rule
from ipu_lm.backends.popxl.shapes import Spec
from ipu_lm.backends.popxl.tracing import PREVIOUS, RESULT, operation_name, trace_stage
from ipu_lm.core.errors import UserError
from ipu_lm.program.program import Batch, Program
from tests.backends.popxl.common import ipus

X_SHAPE, W_SHAPE, IDS_SHAPE = (2, 4, 6), (6, 6), (2, 4)
SCALE = torch.linspace(0.5, 1.5, 6)

# x is [2, 4, 6], w is a [6, 6] parameter, and ids are [2, 4] integers below 4.
CASES = {
    "arithmetic": lambda x, w, ids: (2 - x + w[0]) * x / (w[1].abs() + 1) - 1 / (2 + x * x),
    "arithmetic by name": lambda x, w, ids: torch.div(x.add(1).sub(w[0]).mul(3), 2).neg(),
    "integers promote": lambda x, w, ids: x[..., 0] * (ids / 2 + ids * 0.5 + (ids + 1) * ids),
    "booleans add up": lambda x, w, ids: x[..., 0] * ((ids > 2) + (ids < 1) * (ids >= 0)),
    "constant tensor": lambda x, w, ids: x * SCALE / math.sqrt(x.size(-1)),
    "exp, log, roots": lambda x, w, ids: (x.exp() + 1).log().sqrt() + torch.rsqrt(x * x + 1),
    "waves": lambda x, w, ids: x.sin() + torch.cos(x) * torch.tanh(x),
    "powers": lambda x, w, ids: x**2 + x.pow(3) + x.square() + (x * x + 1) ** 0.3 + 2**x,
    "gelu": lambda x, w, ids: F.gelu(x),
    "gelu with tanh": lambda x, w, ids: F.gelu(x, approximate="tanh"),
    "relu": lambda x, w, ids: F.relu(x + 0.1, inplace=True) + F.leaky_relu(x, 0.2) + F.silu(x),
    "sigmoid": lambda x, w, ids: torch.sigmoid(x) + (x * 200).sigmoid().detach(),
    "equality": lambda x, w, ids: x[..., 0] * (ids == 1) + x[..., 1] * (ids != 2),
    "order": lambda x, w, ids: x * (x > w[0]) + x * (x < 0.5) + (ids <= 2)[..., None],
    "logic": lambda x, w, ids: x * (((x > 0) & ~(x > 1)) | (x < -1)),
    "logic by name": lambda x, w, ids: (
        x * x.gt(0).logical_and(x.lt(1)).logical_not().logical_or(w[0] > 1)
    ),
    "where": lambda x, w, ids: torch.where(x > 0, x * x, w[0]) + torch.where(x > 1, 2.0, x),
    "where as a method": lambda x, w, ids: x.where(x > 0, w[0]),
    "masked_fill": lambda x, w, ids: x.masked_fill(ids.unsqueeze(-1) == 0, -3),
    "clamps": lambda x, w, ids: x.clamp(-0.5, 0.5) + x.clip(max=1) + x.clamp_min(0).clamp_max(1),
    "pairwise extremes": lambda x, w, ids: x.maximum(w[0]) + torch.minimum(x, w[1]) + x.max(w[2]),
    "detach": lambda x, w, ids: x * x.detach(),
    "casts": lambda x, w, ids: (
        x.double()[..., 0].float() * ids.bool().int().long() + (x * 3).int()[..., 1]
    ),
    "half": lambda x, w, ids: x * ids.half().float()[..., None],
    "to": lambda x, w, ids: (
        x[..., 0].to(x.device) * ids.to(x.dtype) + ids.type_as(x) + ids.type(torch.float32)
    ),
    "reshapes": lambda x, w, ids: x.view(-1, 3, 8).flatten(1).unflatten(1, (6, 4)).view_as(x),
    "unit axes": lambda x, w, ids: x.unsqueeze(2).clone().squeeze(2).reshape(-1).reshape_as(x),
    "permute": lambda x, w, ids: x.permute(2, 0, 1).contiguous() + x.permute((-1, 0, 1)),
    "transposes": lambda x, w, ids: (
        x.transpose(-1, 1).swapaxes(0, 1).mT + (w.T - w.t() * 2)[:, :4, None]
    ),
    "expand": lambda x, w, ids: (
        x[:, :1].expand(-1, 4, -1) * w[0].expand_as(x) + w[1].broadcast_to(x.shape)
    ),
    "expand a mask": lambda x, w, ids: x * (ids > 1)[..., None].expand(-1, -1, 6),
    "cat": lambda x, w, ids: torch.cat([x, ids[..., None], torch.ones_like(x)], dim=-1),
    "cat by other names": lambda x, w, ids: torch.concat([x, torch.concatenate([x, x * 2], 1)], 1),
    "stack": lambda x, w, ids: torch.stack([x, x * 2], -2),
    "split": lambda x, w, ids: x.split(4, dim=2)[1] * torch.split(x, [1, 2, 3], -1)[1],
    "chunk": lambda x, w, ids: x.chunk(3, -1)[2] + x.unbind(2)[1][..., None],
    "slices": lambda x, w, ids: x[:, -1, 1:5] + x[..., 0, None][:, 1] + x[:, 1:3, 1::3].flatten(1),
    "index tensor": lambda x, w, ids: w[ids.long() - 2] + x[:, [3, 0, 1, 1]],
    "index pair": lambda x, w, ids: x[torch.arange(2)[:, None], ids.long()],
    "index_select": lambda x, w, ids: x.index_select(1, ids[0]),
    "gather of rows": lambda x, w, ids: x.gather(1, ids.long()[:, :3, None].expand(-1, -1, 6)),
    "gather of labels": lambda x, w, ids: x.gather(-1, ids.long().unsqueeze(-1)),
    "gather of elements": lambda x, w, ids: torch.gather(x, 1, ids.long().reshape(2, 2, 2)),
    "gather of a column": lambda x, w, ids: torch.gather(x, 1, ids.long()[..., None]),
    "take_along_dim": lambda x, w, ids: torch.take_along_dim(x, ids.long()[..., None], 1),
    "embedding": lambda x, w, ids: F.embedding(ids, w),
    "embedding with padding": lambda x, w, ids: F.embedding(ids, w, padding_idx=1),
    "one_hot": lambda x, w, ids: F.one_hot(ids.long(), 6) * x,
    "sum": lambda x, w, ids: x.sum((1, -1)) + x.sum() + (ids > 1).sum(dim=1),
    "mean": lambda x, w, ids: x.mean(-1, keepdim=True) + x.mean(1, True),
    "extremes": lambda x, w, ids: x.amax(1) - x.amin(1) + x.argmax(1),
    "max": lambda x, w, ids: x.relu().max(1).values + x.max(dim=1)[1] + x.max(2)[0][:, :1],
    "any and all": lambda x, w, ids: x[..., 0] * (x > 1).any(-1) + (x > -1).all(-1),
    "var": lambda x, w, ids: x.var(-1) + x.var(2, unbiased=False),
    "softmax": lambda x, w, ids: x.softmax(-1) + F.softmax(x, dim=1),
    "log_softmax": lambda x, w, ids: F.log_softmax(x, 1) + (x * 100).log_softmax(-1) / 100,
    "cross_entropy": lambda x, w, ids: F.cross_entropy(
        x.transpose(1, 2), ids.long(), reduction="none", ignore_index=2
    ),
    "cross_entropy, ignoring -100": lambda x, w, ids: F.cross_entropy(
        x.flatten(0, 1), ids.long().masked_fill(ids == 0, -100).flatten()
    ),
    "nll_loss": lambda x, w, ids: F.nll_loss(x[:, 0], ids[:, 0].long(), reduction="sum"),
    "mse_loss": lambda x, w, ids: F.mse_loss(x[..., 0], ids.float(), reduction="none"),
    "l1_loss": lambda x, w, ids: F.l1_loss(x[0], w[:4]) + F.l1_loss(x[1], w[2:], reduction="sum"),
    "binary_cross_entropy_with_logits, also at 0 and far from it": lambda x, w, ids: (
        F.binary_cross_entropy_with_logits(
            x[..., 0] - x[..., 0].detach() + x[..., 1] * ids**2 * 20, ids / 3, reduction="none"
        )
    ),
    "products": lambda x, w, ids: torch.bmm(x @ torch.mm(w, w), x.mT) + x.matmul(w[0])[..., None],
    "linear": lambda x, w, ids: F.linear(x, w[:3], w[5, :3]) + F.linear(x, w[3:]),
    "layer_norm": lambda x, w, ids: (
        F.layer_norm(x, (6,), w[0], w[1], 0.1) + F.layer_norm(x, (4, 6))
    ),
    "dropout, off": lambda x, w, ids: F.dropout(x, 0.5, training=False) + F.dropout(x, 1.0),
    "attention": lambda x, w, ids: (
        F.scaled_dot_product_attention(x, x @ w, x, is_causal=True)
        + F.scaled_dot_product_attention(x, x, x @ w, ids[:, None] == ids[..., None])
        + F.scaled_dot_product_attention(x, x, x, x[..., :4])
    ),
}


class Expression(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.w = nn.Parameter(torch.randn(W_SHAPE))

    def forward(self, x, ids):
        return self.function(x, self.w, ids)


class Gpt2Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(6), nn.LayerNorm(6)])
        self.qkv, self.output = nn.Linear(6, 18), nn.Linear(6, 6, bias=False)
        self.mlp = nn.Sequential(nn.Linear(6, 9), nn.GELU("tanh"), nn.Linear(9, 6), nn.Dropout(0.0))
        self.register_buffer("causal", torch.ones(8, 8).tril().view(1, 1, 8, 8))

    def forward(self, x, ids, heads=2):
        rows, length, width = x.size()
        query, key, value = self.qkv(self.norms[0](x)).split(6, dim=2)
        query, key, value = (
            part.view(rows, length, heads, width // heads).transpose(1, 2)
            for part in (query, key, value)
        )
        scores = query @ key.transpose(-2, -1) * (1.0 / math.sqrt(key.size(-1)))
        scores = scores.masked_fill(self.causal[:, :, :length, :length] == 0, float("-inf"))
        mixed = (F.softmax(scores, dim=-1) @ value).transpose(1, 2).contiguous().view(x.shape)
        x = x + self.output(mixed)
        return x + self.mlp(self.norms[1](x))


class TanhPooler(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 2), nn.Sigmoid())

    def forward(self, x, ids):
        return self.pool(x[:, 0])


def on_emulator(module, x, ids, output_gradient, precision):
    """One call of a stage's graph and of its gradient's. Returns all results by name."""
    builder = Builder(ipus(precision=precision))
    trace = trace_stage("stage", module, [PREVIOUS, "ids"], None)
    specs = {PREVIOUS: Spec(X_SHAPE, torch.float32), "ids": Spec(IDS_SHAPE, torch.int32)}
    stage = stages.StageGraph(builder, "stage", trace, specs, training=True)
    floats = {PREVIOUS: x, **{name: trace.attributes[name] for name in stage.parameters}}
    with builder.ir.main_graph:
        values = {key: builder.constant(t.detach(), builder.precision) for key, t in floats.items()}
        outputs, call = stage.forward({**values, "ids": builder.int32(ids)})
        gradient = builder.constant(output_gradient, builder.precision)
        streams = {}
        for name, tensor in {**outputs, **stage.backward(call, gradient)}.items():
            streams[name] = builder.popxl.d2h_stream(tensor.shape, tensor.dtype)
            builder.ops.host_store(streams[name], tensor)
    with builder.popxl.Session(builder.ir, "ipu_hw") as session:
        arrays = session.run()
    return {name: torch.tensor(arrays[stream]).float() for name, stream in streams.items()}


def assert_lowers_like_torch(make_module, precision="float32", tolerance=2e-5):
    torch.manual_seed(0)
    module = make_module()
    # Exact in float16, so that a comparison falls the same way in both precisions.
    module.half().float()
    x = torch.randn(X_SHAPE).half().float().requires_grad_()
    ids = torch.tensor([[0, 3, 1, 2], [2, 2, 0, 1]], dtype=torch.int32)
    result = module(x, ids)
    output_gradient = torch.randn(result.shape)
    result.backward(output_gradient)
    expected = {RESULT: result.detach(), PREVIOUS: x.grad}
    expected.update({f"stage.{name}": tensor.grad for name, tensor in module.named_parameters()})
    expected = {name: tensor for name, tensor in expected.items() if tensor is not None}
    actual = on_emulator(module, x, ids, output_gradient, precision)
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        atol = tolerance * max(1.0, float(tensor.abs().max()))
        torch.testing.assert_close(actual[name], tensor.float(), atol=atol, rtol=0, msg=name)


@pytest.mark.parametrize("precision, tolerance", [("float32", 1e-5), ("float16", 1e-2)])
@pytest.mark.parametrize("case", CASES)
def test_rule_matches_torch(case, precision, tolerance):
    assert_lowers_like_torch(lambda: Expression(CASES[case]), precision, tolerance)


@pytest.mark.parametrize("precision, tolerance", [("float32", 1e-5), ("float16", 1e-2)])
@pytest.mark.parametrize("module", [Gpt2Block, TanhPooler])
def test_ordinary_modules(module, precision, tolerance):
    assert_lowers_like_torch(module, precision, tolerance)


def test_every_rule_has_a_case():
    traces = [trace_stage("s", Expression(f), [PREVIOUS, "ids"], None) for f in CASES.values()]
    nodes = [node for trace in traces for node in trace.graph.nodes if node.op.startswith("call")]
    covered = {operation_name(node) for node in nodes}
    covered |= {f"Tensor.{node.target}" for node in nodes if node.op == "call_method"}
    assert set(RULES) - covered == set()


def test_the_manual_lists_every_rule():
    manual = (Path(__file__).parents[3] / "docs" / "popxl.md").read_text()
    table = manual.partition("## Operations")[2].partition("\n## ")[0]
    assert [name for name in RULES if f"`{name}`" not in table] == []


def test_one_registration_adds_a_rule(monkeypatch):
    def softsign():
        return Expression(lambda x, w, ids: torch.reciprocal(x.abs() + 1) * x)

    with pytest.raises(UserError, match="no rule for `reciprocal`"):
        assert_lowers_like_torch(softsign)
    monkeypatch.setitem(RULES, "reciprocal", None)  # so that it is removed afterwards
    rule("reciprocal")(lambda low, input: low.tensor(1, input.dtype) / input)
    assert_lowers_like_torch(softsign)


def lower_with(stage):
    """Lower a graph whose second stage, "middle", is the one given."""

    class Loss(nn.Module):
        def forward(self, x):
            return {"loss": x.sum((1, 2))}

    class Embed(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids)

    graph = Graph(
        {"embed": Embed(4, 6), "middle": stage, "loss": Loss()},
        {"ids": Stream((4,), torch.int32)},
        {"loss": Stream((), torch.float32)},
    )
    program = Program((), Batch(2, 1))
    return stages.lower_stages(Builder(ipus()), graph, program)


REFUSED = {
    "no rule for `sort`": lambda x, w, ids: x.sort(-1)[0],
    "no rule for `rand_like`": lambda x, w, ids: x * torch.rand_like(torch.zeros_like(x)),
    "`add` called so .*alpha": lambda x, w, ids: torch.add(x, x, alpha=2),
    "`getitem` with a mask": lambda x, w, ids: x * x[x > 0].sum(),
    "not neighbours": lambda x, w, ids: x[ids[0].long() * 0, :, ids[1].long()][None],
    "`and_` on the bits": lambda x, w, ids: x * (ids & 1)[..., None],
    "label_smoothing": lambda x, w, ids: x * F.cross_entropy(x, x, label_smoothing=0.1),
    "with pos_weight": lambda x, w, ids: F.binary_cross_entropy_with_logits(x, x, pos_weight=w[0]),
    "soft labels": lambda x, w, ids: x * F.cross_entropy(x, x),
    "branches on a tensor's data": lambda x, w, ids: x if x.sum() > 0 else -x,
    "no rule for `item`": lambda x, w, ids: x * x.sum().item(),
    "`masked_fill_` changes a tensor in place": lambda x, w, ids: (x.masked_fill_(x > 0, 0), x)[1],
    "`relu` changes a tensor in place": lambda x, w, ids: F.relu(x, inplace=True) + x,
    "`matmul` fails": lambda x, w, ids: x @ x,
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_the_cause_module_and_line(message):
    function = REFUSED[message]
    with pytest.raises(UserError, match=message) as refusal:
        lower_with(Expression(function))
    place = f"middle (Expression) at {__file__}:{function.__code__.co_firstlineno}: "
    assert str(refusal.value).startswith(place)
    assert str(refusal.value).endswith("--backend cpu or cuda")


def test_an_lstm_is_sent_to_poptorch():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(6, 6, batch_first=True)

        def forward(self, x):
            return self.lstm(x)[0]

    line = inspect.getsourcelines(Recurrent.forward)[1] + 1
    with pytest.raises(UserError, match=rf"middle.lstm \(LSTM\) at .*py:{line}: .*poptorch"):
        lower_with(Recurrent())


def test_a_stage_must_pass_on_one_tensor():
    with pytest.raises(UserError, match=r"middle.*must return a tensor"):
        lower_with(Expression(lambda x, w, ids: (x, x)))


def test_tracing_leaves_the_graph_and_the_random_state_alone():
    stage = Expression(lambda x, w, ids: F.dropout(x * torch.ones(6), 0.5))
    attributes = set(vars(stage))
    lower_with(stage)
    state = torch.get_rng_state()
    trace = trace_stage("s", stage, [PREVIOUS, "ids"], None)
    specs = {PREVIOUS: Spec(X_SHAPE, torch.float32)}
    stages.StageGraph(Builder(ipus()), "s", trace, specs, training=True)
    assert set(vars(stage)) == attributes and stage.training
    np.testing.assert_array_equal(torch.get_rng_state(), state)
