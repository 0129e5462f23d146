"""Models as a user would write them, knowing nothing of label weights or filler."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from graphs import Graph, Stream

FEATURES, WIDTH, CLASSES = 5, 8, 3
EMULATED = {"emulate": True, "executable_cache_dir": None, "micro_batch_size": 2}
BACKENDS = {
    "cpu": {"backend": "cpu", "micro_batch_size": 3},
    "popxl": {"backend": "popxl", "data_parallel": 2, **EMULATED},
    "poptorch": {"backend": "poptorch", "data_parallel": 2, **EMULATED},
}


class Stem(nn.Module):
    """On a row of zeros, it divides by zero."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(FEATURES, WIDTH)
        self.register_buffer("scale", torch.linspace(0.5, 1.5, FEATURES))

    def forward(self, features):
        unit = features / features.abs().sum(-1, keepdim=True)
        return self.linear(unit * self.scale).tanh()


class Middle(nn.Module):
    def __init__(self, after=torch.tanh):
        super().__init__()
        self.linear, self.after = nn.Linear(WIDTH, WIDTH), after

    def forward(self, hidden):
        return self.after(self.linear(hidden))


class Head(nn.Module):
    def __init__(self, reduce=lambda losses: losses):
        super().__init__()
        self.linear, self.reduce = nn.Linear(WIDTH, CLASSES), reduce

    def forward(self, hidden, label):
        logits = self.linear(hidden).float()
        losses = functional.cross_entropy(logits, label, reduction="none")
        return {"loss": self.reduce(losses), "logits": logits}


class Whole(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = Stem(), Head()

    def forward(self, features, label):
        return self.head(self.stem(features), label)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden):
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def graph_of(**stages):
    return Graph(
        stages,
        inputs={"features": Stream((FEATURES,), torch.float32), "label": Stream((), torch.int64)},
        outputs={"loss": Stream((), torch.float32), "logits": Stream((CLASSES,), torch.float32)},
    )


def classifier(stages=3, middle=None, head=None):
    torch.manual_seed(0)
    if stages == 1:
        return graph_of(whole=Whole())
    between = {"middle": middle or Middle()} if stages == 3 else {}
    return graph_of(stem=Stem(), **between, head=head or Head())


def arrays(count=11):
    """In NumPy's default types."""
    features = np.random.RandomState(0).randn(count, FEATURES)
    return {"features": features, "label": features[:, :CLASSES].argmax(-1)}


def tensors(data):
    return {
        "features": torch.tensor(data["features"]).float(),
        "label": torch.tensor(data["label"]),
    }
