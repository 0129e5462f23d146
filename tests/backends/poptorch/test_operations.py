"""Each kind of operation against torch, in value and gradient."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from graphs import Graph, Stream
from ipu_lm.testing.executions import KEEPS_GRADIENTS
from tests import support
from tests.backends.poptorch.targets import FLOAT16, FLOAT32
from tests.backends.popxl import test_rules as shared
from tests.backends.popxl.test_rules import Expression, image, joined

IDS = np.int32([[[0, 3, 1, 2], [2, 2, 0, 1]]])

# What only PopTorch has, or has in a way of its own. The arguments are those of the shared cases.
CASES = {
    **shared.CASES,
    "trigonometry": lambda x, w, ids: joined(
        *(f(x / 4) for f in (torch.asin, torch.acos, torch.atan, torch.atanh, torch.tan)),
        *(f(x) for f in (torch.sinh, torch.cosh, torch.asinh, torch.erf, torch.erfc, torch.frac)),
        x.atan2(w[0]),
    ),
    "shrinks": lambda x, w, ids: F.hardshrink(x) + F.softshrink(x) + F.softsign(x),
    "products along an axis": lambda x, w, ids: x.cumprod(1) + x.prod(-1, keepdim=True),
    "sorting": lambda x, w, ids: x.sort(1)[0] + x.argsort(-1) + x.median(1, True)[0],
    "counts": lambda x, w, ids: (
        x.nansum(-1) * ids.count_nonzero(1)[:, None] + (ids & 1 | ids ^ ids + 1)
    ),
    "distances": lambda x, w, ids: joined(
        torch.cdist(x, w), F.pairwise_distance(x[0], w[:4]), x[..., :3].cross(x[..., 3:], 2)
    ),
    "bilinear": lambda x, w, ids: F.bilinear(x, x[..., :3], w.view(2, 6, 3)),
    "embedding_bag": lambda x, w, ids: F.embedding_bag(ids.long(), w),
    "index_fill and scatter_reduce": lambda x, w, ids: (
        x.index_fill(1, ids[0, :2].long(), 2)
        + x.scatter_reduce(1, ids.long()[..., None].expand(2, 4, 6), x * x, "sum")
    ),
    "losses with margins": lambda x, w, ids: joined(
        F.kl_div(x.log_softmax(-1), w[:4].softmax(-1), reduction="sum"),
        F.soft_margin_loss(x, x.detach().sign()) + F.triplet_margin_loss(x[0], x[1], w[:4]),
        F.hinge_embedding_loss(x, x.detach().sign()) + F.poisson_nll_loss(x, x.detach().abs()),
        F.cosine_embedding_loss(x[0], x[1], x[0, :, 0].detach().sign()),
    ),
    "pixels": lambda x, w, ids: joined(
        F.pixel_shuffle(x.view(2, 4, 2, 3), 2), F.fold(x, (3, 4), 2), F.dropout2d(image(x), 0.0)
    ),
    "pools in three dimensions": lambda x, w, ids: joined(
        F.max_pool3d(image(x - x.detach())[None], 2, 1, 1),
        F.max_pool3d(image(x), (1, 3, 2), ceil_mode=True),
        F.avg_pool3d(image(x)[None], 2),
        F.interpolate(image(x)[None], scale_factor=2),
    ),
    "a norm without a bias": lambda x, w, ids: (
        F.layer_norm(x, (6,), w[0]) + F.group_norm(x, 2, w[1, :4])
    ),
    "a gather of one row": lambda x, w, ids: x[:1].gather(
        1, ids.long()[:1, 1:2, None].expand(1, 1, 6)
    ),
    "integers beyond float32": lambda x, w, ids: x[..., 0] * ((ids + 2**30 + 1) // 3 % 7),
    "rarer arguments": lambda x, w, ids: joined(
        x * x.round(decimals=1) + F.rrelu(x), (x.abs() + 1).norm(0.5, 1), ids[0].bincount(None, 4)
    ),
    "random numbers": lambda x, w, ids: joined(
        F.gumbel_softmax(x).sum(-1) * x[..., 0],
        x * (torch.empty(6).random_(4) < 4) + F.dropout1d(x * 0, 0.5),
    ),
    "an empty tensor": lambda x, w, ids: torch.cat([x[:, :0], x, x[:, 4:]], 1),
}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(kind(6, 6) for kind in (nn.LSTM, nn.GRU, nn.RNN))

    def forward(self, x, ids):
        return sum(layer(x)[0] for layer in self.layers)


class Weighted(nn.Module):
    """One row holds the whole case, and its loss is a random mixture of the result's elements."""

    def __init__(self, module):
        super().__init__()
        self.module, self.x = module, nn.Parameter(torch.randn(shared.X_SHAPE))
        self.mixture = torch.randn(module(self.x, torch.as_tensor(IDS[0])).shape)

    def forward(self, ids):
        result = self.module(self.x * 1, ids[0]) * self.mixture
        return {"loss": result.sum()[None], "result": result[None]}


def assert_runs_like_torch(make_module, target=FLOAT32, tolerance=1e-5):
    torch.manual_seed(0)
    # Exact in float16, so that a comparison falls the same way in both precisions.
    stage = Weighted(make_module()).half().float()
    outputs = {
        "loss": Stream((), torch.float32),
        "result": Stream(stage.mixture.shape, torch.float32),
    }
    graph = Graph({"only": stage}, {"ids": Stream(IDS.shape[1:], torch.int32)}, outputs)
    settings = support.ExecutionSettings(micro_batch_size=1, data_parallel=1, loss_scaling=1)
    program = support.plan_program(
        graph, target, settings, rows=1, outputs=tuple(outputs), optimizer=KEEPS_GRADIENTS
    )
    with support.Session(graph, program, target) as session:
        actual = {"result": session.run({"ids": IDS, "learning_rate": 0.0})["result"]}
        actual.update(
            (key.partition("first_moment/")[2], t) for key, t in session.state().moments.items()
        )
    expected = support.unsplit_gradients(graph, {"ids": IDS})
    expected["result"] = stage(torch.as_tensor(IDS))["result"].detach()
    for name, tensor in expected.items():
        atol = tolerance * max(1.0, float(tensor.abs().max()))
        torch.testing.assert_close(
            torch.as_tensor(actual[name]), tensor, atol=atol, rtol=0, msg=f"{name}: {{}}".format
        )


@pytest.mark.parametrize("case", CASES)
def test_an_operation_matches_torch(case):
    assert_runs_like_torch(lambda: Expression(CASES[case]))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_an_operation_is_close_in_float16(case):
    assert_runs_like_torch(lambda: Expression(CASES[case]), FLOAT16, 2e-2)


@pytest.mark.parametrize("target, tolerance", [(FLOAT32, 1e-5), (FLOAT16, 2e-2)], ids=["32", "16"])
@pytest.mark.parametrize("module", [shared.Gpt2Block, shared.TorchLayers, Recurrent])
def test_ordinary_modules_match_torch(module, target, tolerance):
    assert_runs_like_torch(module, target, tolerance)
