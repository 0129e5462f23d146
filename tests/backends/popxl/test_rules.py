"""Each lowering rule against torch, in value and gradient, and what is refused."""

import inspect
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from graphs import Graph, Stream
from ipu_lm.backends import recording
from ipu_lm.backends.popxl.builder import Builder
from ipu_lm.backends.popxl.rules import RULES, Lowering, rule
from ipu_lm.backends.popxl.stages import SEED, lower_stages
from ipu_lm.core.errors import UserError
from ipu_lm.program.program import Batch
from tests.backends.popxl.common import ipus

BOUNDARY = recording.boundary_name(0)
X_SHAPE, W_SHAPE, IDS_SHAPE = (2, 4, 6), (6, 6), (2, 4)
SCALE = torch.linspace(0.5, 1.5, 6)


def written_in_place(x, w, ids):
    h = x * 2
    skip = h
    h += w[0]
    h[:, 1:3] = h[:, :2].tanh()
    h[0].mul_(w[1])
    h[..., ::2] -= 1
    h.masked_fill_(ids[..., None] == 0, 0.5)
    return F.relu(h, inplace=True) + skip * h


def partly_without_gradient(x, w, ids):
    with torch.no_grad():
        frozen = x @ w
    return x * frozen


def assigned_by_index(x, w, ids):
    h = x.clone()
    h[ids == 2] = w[0]
    h[:, [3, 1]] = x[:, :2] * 2
    h[torch.arange(2), ids[:, 1].long()] = w[:2]
    return h.index_put((ids[0].long() % 2,), x[1, 0], accumulate=True)


def image(x):
    return x.view(2, 1, 4, 6) * torch.tensor([1, -0.5]).view(2, 1, 1)


def joined(*tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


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
    "writes in place": written_in_place,
    "no_grad": partly_without_gradient,
    "assignment by index": assigned_by_index,
    "erf": lambda x, w, ids: (x * 2).erf() + (x - x.detach()).erf(),
    "integers and a mask": lambda x, w, ids: x * ((ids - 2) & (ids < 3))[..., None],
    "alpha and beta": lambda x, w, ids: (
        torch.add(x, w[0], alpha=2).sub(x, alpha=3)
        + torch.addmm(w[1], x[0], w, beta=0.5, alpha=2)
        + torch.baddbmm(x, x, w.expand(2, 6, 6), alpha=0.5)
    ),
    "division with rounding": lambda x, w, ids: joined(
        x * (x.detach() // 0.25) + x % -0.75 + x.fmod(w[0].abs() + 0.5),
        x.div(0.5, rounding_mode="trunc"),
        (ids - 2) // 2 + (ids - 2) % 3 * 10 + (ids - 2).div(2, rounding_mode="trunc") * 100,
    ),
    "rounding": lambda x, w, ids: (
        x * (x.floor() + x.ceil() * 2 + x.trunc() * 4 + x.sign()) + (ids[..., None] / 2).round()
    ),
    "more functions": lambda x, w, ids: (
        (x * x + 1).log2() + (x * x + 2).log10().reciprocal() + x.expm1() + (x * x).log1p()
    ),
    "small values keep their digits": lambda x, w, ids: joined(
        (x.float() - 15).sigmoid().log(), ((x * x + 1) * 1e-9).log1p() * 1e9
    ),
    "more activations": lambda x, w, ids: joined(
        *(f(x * 2) for f in (F.elu, F.selu, F.celu, F.mish, F.hardswish, F.hardsigmoid, F.glu)),
        *(f(x * 60) / 60 for f in (F.softplus, F.logsigmoid, F.elu)),
        F.relu6(x - x.detach().relu()) + F.threshold(x, 0.5, 2) + F.prelu(x, w[0, :4]),
    ),
    "three operands": lambda x, w, ids: (
        x.addcmul(x, w[0], value=2) + x.addcdiv(w[1], x * x + 1) + x.lerp(w[2], 0.25)
    ),
    "values that are not finite": lambda x, w, ids: (
        x * (ids / (ids % 2) ** 2.0).nan_to_num(2, 3)[..., None].clamp(max=3)
        + x * ((1 / ids).isinf() ^ (ids > 1))[..., None]
    ),
    "ties": lambda x, w, ids: joined(
        x.relu().maximum(x * 0 + x.detach().relu()),
        (x - x.detach()).amax(1) + (x - x.detach()).max() + (x - x.detach()).min(1)[0],
    ),
    "smallest": lambda x, w, ids: x.min() + x.argmin(1) + x.argmax() + x[:, 0] * (ids > 2).amax(),
    "topk": lambda x, w, ids: x.topk(2)[0] * x.topk(2, largest=False)[1],
    "cumsum": lambda x, w, ids: x.cumsum(1) * (ids > 0).cumsum(-1)[..., None],
    "cumsum of large integers, and before an infinite term": lambda x, w, ids: joined(
        x[..., 0] * ((ids + 2**25).cumsum(1) % 3),
        x.masked_fill(SCALE > 1.4, math.inf).cumsum(-1)[..., :5] + x[:, :1].cumsum(1).sum(),
    ),
    "a large divisor with a gradient": lambda x, w, ids: x * 1000 / (w[0].abs() * 100 + 300),
    "powers of zero": lambda x, w, ids: x.detach().relu() ** (w[0].abs() + 1) + x.relu() ** 0.0,
    "deviations": lambda x, w, ids: x.std(-1) + x.var() + sum(torch.var_mean(x, 2, unbiased=False)),
    "norms, also of zeros": lambda x, w, ids: joined(
        F.normalize(x, dim=-1) + F.normalize(x, p=1),
        (x * (ids > 0)[..., None]).norm(dim=-1) + x.norm(math.inf) + x.logsumexp(-1),
        F.cosine_similarity(x, w[:4], -1),
    ),
    "weight_norm": lambda x, w, ids: x @ torch._weight_norm(w, w[:, :1], 0),
    "group and instance norms": lambda x, w, ids: (
        F.group_norm(x, 2, w[0, :4], w[1, :4]) + F.group_norm(x, 4) + F.instance_norm(x)
    ),
    "frozen batch norm": lambda x, w, ids: F.batch_norm(
        x, SCALE[:4], SCALE[2:], w[0, :4], w[1, :4]
    ),
    "einsum": lambda x, w, ids: (
        torch.einsum("bld,de,bme->blm", x, w, x) + x[0, 0].dot(w[0]) + x[0].mv(w[1])
    ),
    "triangles": lambda x, w, ids: x.tril() + x.triu(2) * 2,
    "rearrangements": lambda x, w, ids: joined(
        x.flip(1, -1) + x.roll((1, -2), (1, 2)) + x.roll(5),
        x.repeat(2, 1, 2, 1) + x[:, :1].repeat(1, 8, 1),
        x.repeat_interleave(2, 1),
        x.unfold(2, 3, 2),
        F.unfold(image(x), (2, 3), padding=1, stride=2),
    ),
    "index tensors apart": lambda x, w, ids: x[ids[0].long() % 2, :, ids[1].long()],
    "constant mask as an index": lambda x, w, ids: x[..., SCALE > 0.8],
    "gather by constants": lambda x, w, ids: x.gather(
        2, (torch.arange(4)[:, None] + torch.arange(3)).expand(2, 4, 3)
    ),
    "gather shared by rows": lambda x, w, ids: x.gather(2, ids.long().T.expand(2, 4, 2)),
    "scatters": lambda x, w, ids: (
        x.scatter(2, ids.long()[..., None], 3.0)
        + x.scatter(2, ids.long()[..., None] + torch.arange(2), x[..., :2] ** 2)
        + x.scatter_add(1, ids.long()[..., None].expand(2, 4, 6), x * x)
        + x.index_add(1, ids[1].long(), x * x)
        + x.index_copy(1, ids[0].long(), x * x)
    ),
    "pads": lambda x, w, ids: joined(
        F.pad(x, (1, 2, -1, 0), value=0.5),
        *(F.pad(x, (2, 1), mode) for mode in ("reflect", "replicate", "circular")),
        F.pad(image(x), (1, 0, 2, 1), "reflect"),
    ),
    "convolutions": lambda x, w, ids: joined(
        F.conv1d(x, w.view(6, 2, 3), w[0], stride=2, padding=1, groups=2),
        F.conv2d(image(x), w.view(3, 2, 2, 3), padding="same", dilation=(1, 2)),
        F.conv3d(image(x)[:, None], w.view(3, 1, 2, 2, 3), stride=2),
    ),
    "transposed convolutions": lambda x, w, ids: joined(
        F.conv_transpose1d(x, w.view(4, 3, 3), w[0], 3, 1, 2, groups=2, dilation=2),
        F.conv_transpose2d(image(x), w.view(2, 3, 2, 3), stride=(2, 1)),
    ),
    "average pools": lambda x, w, ids: joined(
        F.avg_pool2d(image(x), 2),
        F.avg_pool2d(image(x), 3, 2, 1, ceil_mode=True),
        F.avg_pool1d(x, 3, 1, 1, count_include_pad=False),
        F.adaptive_avg_pool2d(image(x), (3, 4)),
        F.adaptive_avg_pool1d(x, 1),
    ),
    "max pools, with ties": lambda x, w, ids: joined(
        F.max_pool2d(image(x - x.detach()), 3, 2, 1),
        F.max_pool2d(image(x), 2, dilation=2, ceil_mode=True),
        F.max_pool2d(image(x).detach(), 3, 1, 1),
        F.max_pool1d(x, 4, 1),
    ),
    "interpolation": lambda x, w, ids: joined(
        *(
            F.interpolate(image(x), (5, 9), mode=mode)
            for mode in ("nearest", "bilinear", "bicubic")
        ),
        F.interpolate(x, scale_factor=2, mode="linear", align_corners=True),
    ),
    "cross_entropy with weights, smoothing or soft labels": lambda x, w, ids: joined(
        F.cross_entropy(x.mT, ids.long(), SCALE, ignore_index=1),
        F.cross_entropy(x.mT, ids.long(), reduction="none", label_smoothing=0.1),
        F.cross_entropy(x[0], w[:4].softmax(-1)),
    ),
    "cross_entropy with a masked class": lambda x, w, ids: F.cross_entropy(
        x[0].masked_fill(SCALE > 1.4, -math.inf), ids[0].long()
    ),
    "more losses": lambda x, w, ids: joined(
        F.smooth_l1_loss(x[0], w[:4]) + F.huber_loss(x[1], w[2:], delta=0.5),
        F.binary_cross_entropy(x[..., 0].sigmoid(), ids / 3),
        F.binary_cross_entropy_with_logits(x, x.detach().sigmoid(), SCALE, pos_weight=SCALE),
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


class TorchLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(6, 2, 8, 0.0, batch_first=True)
        self.attention = nn.MultiheadAttention(6, 3, batch_first=True)
        self.norm = nn.RMSNorm(6) if hasattr(nn, "RMSNorm") else nn.Identity()
        self.cell = nn.GRUCell(6, 6)

    def forward(self, x, ids):
        hidden = self.encoder(x, src_key_padding_mask=ids == 2)
        mixed, weights = self.attention(x, hidden, hidden, key_padding_mask=ids == 0)
        return self.norm(mixed + weights @ x) + self.cell(x[:, 0])[:, None]


class TanhPooler(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 2), nn.Sigmoid())

    def forward(self, x, ids):
        return self.pool(x[:, 0])


class Given(nn.Module):
    def __init__(self):
        super().__init__()
        self.x = nn.Parameter(torch.zeros(X_SHAPE))

    def forward(self, ids):
        return self.x * 1


class Loss(nn.Module):
    def forward(self, x):
        return {"loss": x.sum()}


def lower_with(stage, precision="float32"):
    """Lower a graph whose second stage, "middle", is the one given."""
    graph = Graph(
        {"given": Given(), "middle": stage, "loss": Loss()},
        {"ids": Stream(IDS_SHAPE[1:], torch.int32)},
        {"loss": Stream((), torch.float32)},
    )
    program = SimpleNamespace(batch=Batch(2, 1), outputs=("loss",), training=True)
    builder = Builder(ipus(precision=precision))
    return builder, lower_stages(builder, graph, program)[1].graph


def on_emulator(module, x, ids, output_gradient, precision):
    """One call of a stage's graph and of its gradient's. Returns all results by name."""
    builder, stage = lower_with(module, precision)
    floats = {BOUNDARY: x, **dict(module.named_parameters())}
    with builder.ir.main_graph:
        values = {key: builder.constant(t.detach(), builder.precision) for key, t in floats.items()}
        seed = builder.constant([1, 2], builder.popxl.uint32)
        outputs, call = stage.forward({**values, "ids": builder.int32(ids), SEED: seed})
        gradients = {BOUNDARY: builder.constant(output_gradient, outputs[BOUNDARY].dtype)}
        streams = {}
        for name, tensor in {
            "result": outputs[BOUNDARY],
            **stage.backward(call, gradients),
        }.items():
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
    expected = {"result": result.detach(), BOUNDARY: x.grad}
    expected.update({name: tensor.grad for name, tensor in module.named_parameters()})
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
@pytest.mark.parametrize("module", [Gpt2Block, TanhPooler, TorchLayers])
def test_ordinary_modules(module, precision, tolerance):
    assert_lowers_like_torch(module, precision, tolerance)


RANDOM = {
    # Each with the mean and the standard deviation of what it gives for ones.
    "dropout": (lambda ones: F.dropout(ones, 0.2), 1, 0.5),
    "dropout of channels": (lambda ones: F.dropout1d(ones[..., None], 0.2), 1, 0.5),
    "rand_like": (torch.rand_like, 0.5, 12**-0.5),
    "randn_like": (torch.randn_like, 0, 1),
    "uniform_": (lambda ones: torch.empty_like(ones).uniform_(1, 3), 2, 3**-0.5),
    "normal_": (lambda ones: torch.empty_like(ones).normal_(1, 0.5), 1, 0.5),
}


def random_stage(case):
    return Expression(lambda x, w, ids: RANDOM[case][0](x[0, 0, 0].expand(100, 100)) * x[0, 0, 0])


@pytest.mark.parametrize("case", RANDOM)
def test_random_numbers_have_torchs_distribution(case):
    ones, ids = torch.ones(X_SHAPE), torch.zeros(IDS_SHAPE)
    shape = random_stage(case)(ones, ids).shape
    drawn = on_emulator(random_stage(case), ones, ids, torch.ones(shape), "float32")["result"]
    assert (drawn.mean(), drawn.std()) == pytest.approx(RANDOM[case][1:], abs=0.03)


def test_the_mean_of_a_float16_tensor_is_summed_in_float32():
    stage = Expression(lambda x, w, ids: (x * 20000).half().mean(-1).float())
    ones = torch.ones(X_SHAPE)
    results = on_emulator(stage, ones, torch.zeros(IDS_SHAPE), torch.ones(IDS_SHAPE), "float32")
    assert (results["result"] == 20000).all()


def test_every_rule_has_a_case(monkeypatch):
    called, call = set(), Lowering.call

    def watch(low, node, values):
        called.add(node.name)
        return call(low, node, values)

    monkeypatch.setattr(Lowering, "call", watch)
    for stage in (*map(Expression, CASES.values()), *map(random_stage, RANDOM)):
        lower_with(stage)
    assert set(RULES) - called == set()


def test_the_manual_lists_every_rule():
    manual = (Path(__file__).parents[3] / "docs" / "popxl.md").read_text()
    table = manual.partition("## Operations")[2].partition("\n## ")[0]
    assert [name for name in RULES if f"`{name}`" not in table] == []


def test_one_registration_adds_a_rule(monkeypatch):
    def tangent():
        return Expression(lambda x, w, ids: torch.tan(x.tanh()))

    with pytest.raises(UserError, match="no rule for `tan`"):
        assert_lowers_like_torch(tangent)
    monkeypatch.setitem(RULES, "tan", None)  # so that it is removed afterwards
    rule("tan")(lambda low, input: low.ops.sin(input) / low.ops.cos(input))
    assert_lowers_like_torch(tangent)


REFUSED = {
    "no rule for `sort`": lambda x, w, ids: x.sort(-1)[0],
    "`round` called so .*decimals": lambda x, w, ids: x * x.round(decimals=2),
    "shape of `index` depends on a tensor's data": lambda x, w, ids: x * x[x > 0].sum(),
    "`bitwise_and` on the bits": lambda x, w, ids: x * (ids & 1)[..., None],
    "beyond 32 bits": lambda x, w, ids: x * (ids.long() + 2**40)[..., None],
    "without num_classes": lambda x, w, ids: x * F.one_hot(ids.long()).sum(),
    "branches on a tensor's data": lambda x, w, ids: x if x.sum() > 0 else -x,
    "reads a number from a tensor's data": lambda x, w, ids: x * x.sum().item(),
    "writes to its parameter 'w'": lambda x, w, ids: x @ w.detach().mul_(2),
    "fails on example rows": lambda x, w, ids: x @ x,
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_the_cause_module_and_line(message):
    function = REFUSED[message]
    with pytest.raises(UserError, match=message) as refusal:
        lower_with(Expression(function))
    place = f"middle (Expression) at {__file__}:{function.__code__.co_firstlineno}: "
    assert str(refusal.value).startswith(place)


def test_an_lstm_is_refused_at_its_line():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(6, 6, batch_first=True)

        def forward(self, x):
            return self.lstm(x)[0]

    line = inspect.getsourcelines(Recurrent.forward)[1] + 1
    with pytest.raises(
        UserError, match=rf"middle.lstm \(LSTM\) at .*py:{line}: .*PopXL has no LSTM"
    ):
        lower_with(Recurrent())


def test_a_stage_must_pass_on_tensors():
    with pytest.raises(UserError, match=r"middle.*must return a tensor"):
        lower_with(Expression(lambda x, w, ids: [x, x]))


def test_lowering_leaves_the_graph_and_the_random_state_alone():
    stage = Expression(lambda x, w, ids: F.dropout(x * torch.ones(6), 0.5))
    attributes = set(vars(stage))
    state = torch.get_rng_state()
    lower_with(stage)
    assert set(vars(stage)) == attributes and stage.training
    np.testing.assert_array_equal(torch.get_rng_state(), state)
