"""Graphs whose stages do what ordinary modules do, and the built-in encoder doesn't."""

import torch
from torch import nn

from graphs import Graph, Stream
from tests.support import LENGTH, VOCABULARY

WIDTH = 6
INPUTS = {
    "input_ids": Stream((LENGTH,), torch.int32),
    "token_weights": Stream((LENGTH,), torch.float32),
}
LOSS = {"loss": Stream((), torch.float32)}


class Lookup(nn.Embedding):
    def __init__(self):
        super().__init__(VOCABULARY, WIDTH)

    def forward(self, input_ids):
        return super().forward(input_ids)


class Head(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, 1)

    def forward(self, hidden, token_weights):
        return {"loss": (super().forward(hidden)[..., 0].float().square() * token_weights).sum(-1)}


class Fork(Lookup):
    def forward(self, input_ids):
        hidden = super().forward(input_ids)
        scale = hidden.new_full((1, 1, 1), 0.5).expand_as(hidden)
        return hidden, hidden, input_ids > 0, scale, hidden.cos(), input_ids.long()


class Mix(nn.Linear):
    """Changes one tensor, and hands the others on untouched."""

    def forward(self, boundary):
        hidden, skip, is_token, scale, _, _ = boundary
        return (super().forward(hidden + skip).tanh() * scale * is_token[..., None], *boundary[1:])


class Join(Head):
    def forward(self, boundary, token_weights):
        hidden, skip, _, _, _, ids = boundary
        return super().forward(hidden + skip * (ids[..., None] % 3), token_weights)


def tuple_graph():
    """Its boundaries hold a tensor twice, a bool, an expanded one, an unused one and an int."""
    torch.manual_seed(0)
    stages = {"fork": Fork(), "a": Mix(WIDTH, WIDTH), "b": Mix(WIDTH, WIDTH), "join": Join()}
    return Graph(stages, INPUTS, LOSS)


class Shuffle(nn.Module):
    def __init__(self):
        super().__init__()
        # Too large for float32 to tell apart.
        self.order = nn.Parameter(2**40 + torch.randperm(WIDTH), requires_grad=False)

    def forward(self, hidden):
        return hidden[..., self.order - 2**40]


def around(*middle):
    """A lookup and a head, with these stages between them."""
    torch.manual_seed(0)
    stages = {f"middle{index}": stage for index, stage in enumerate(middle)}
    return Graph({"lookup": Lookup(), **stages, "head": Head()}, INPUTS, LOSS)


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(1.5))

    def forward(self, hidden):
        return hidden * self.gain


class Encode(nn.TransformerEncoderLayer):
    def __init__(self):
        super().__init__(WIDTH, 2, 8, dropout=0.0, batch_first=True)


class Decode(nn.TransformerDecoderLayer):
    """The first looks its targets up in the encoder's table. The encoder's states ride along."""

    def __init__(self, table=None):
        super().__init__(WIDTH, 2, 8, dropout=0.0, batch_first=True)
        self.table = table

    def forward(self, boundary, input_ids):
        targets, states = (self.table(input_ids.flip(1)), boundary) if self.table else boundary
        return super().forward(targets, states), states


class Predict(nn.Linear):
    def __init__(self, table):
        super().__init__(WIDTH, VOCABULARY)
        self.weight = table.weight

    def forward(self, boundary, input_ids, token_weights):
        logits = super().forward(boundary[0]).transpose(1, 2)
        losses = nn.functional.cross_entropy(logits, input_ids.long(), reduction="none")
        return {"loss": (losses * token_weights).sum(-1)}


def encoder_decoder():
    """As in T5, one table serves the encoder, the decoder and the head."""
    torch.manual_seed(0)
    table = Lookup()
    encoder = {"lookup": table, "encode0": Encode(), "encode1": Encode()}
    decoder = {"decode0": Decode(table), "decode1": Decode(), "head": Predict(table)}
    return Graph({**encoder, **decoder}, INPUTS, LOSS)
