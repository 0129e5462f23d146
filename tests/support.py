"""Small models, random steps and the unsplit reference that every back end is compared with."""

import copy
import dataclasses

import numpy as np
import torch
from torch import nn

from graphs import Graph, Stream
from graphs.encoder import EncoderConfig, encoder_inputs, encoder_stages
from graphs.span import span_graph
from ipu_lm.backends.session import Session
from ipu_lm.program.optimizer import Optimizer
from ipu_lm.program.planner import plan_program
from ipu_lm.program.settings import ExecutionSettings
from ipu_lm.program.target import Target
from ipu_lm.testing.executions import KEEPS_GRADIENTS, step_gradients

LENGTH, SLOTS, VOCABULARY = 16, 3, 37
CPU = Target()
# A large epsilon keeps Adam from blowing up rounding noise in gradients that are really zero.
ADAMW = Optimizer(epsilon=1e-3, weight_decay=0.1, gradient_clipping=0.5)


def small_config(layers=3, dropout=0.0, **changes):
    config = EncoderConfig(
        VOCABULARY, 12, layers, 2, 20, LENGTH, dropout=dropout, attention_dropout=dropout
    )
    return dataclasses.replace(config, **changes)


def small_graph(layers=3, dropout=0.0, **changes):
    torch.manual_seed(0)
    return span_graph(small_config(layers, dropout, **changes), LENGTH, SLOTS)


class TiedHead(nn.Module):
    """Predicts each token from the word embeddings."""

    def __init__(self, word):
        super().__init__()
        self.decoder = nn.Linear(word.embedding_dim, word.num_embeddings)
        self.decoder.weight = word.weight
        self.register_buffer("words", torch.arange(word.num_embeddings, dtype=torch.int32))

    def forward(self, hidden, input_ids, token_weights):
        log_probabilities = self.decoder(hidden).float().log_softmax(-1)
        is_label = (input_ids.unsqueeze(-1) == self.words).float()
        return {"loss": -((log_probabilities * is_label).sum(-1) * token_weights).sum(-1)}


def tied_graph(layers=3, dropout=0.0, share_layers=False):
    """A head tied to the embeddings; with `share_layers`, one layer repeated, as in ALBERT."""
    torch.manual_seed(0)
    stages = encoder_stages(small_config(layers, dropout))
    if share_layers:
        stages.update({f"layer{index}": stages["layer0"] for index in range(layers)})
    stages["head"] = TiedHead(stages["embeddings"].word)
    inputs = {**encoder_inputs(LENGTH), "token_weights": Stream((LENGTH,), torch.float32)}
    return Graph(stages, inputs, {"loss": Stream((), torch.float32)}, segments="segment_ids")


def random_rows(graph, rows, seed=0):
    """Packed rows with unequal numbers of examples and some padding."""
    random = np.random.default_rng(seed)
    tokens = {name: np.zeros((rows, LENGTH), np.int32) for name in encoder_inputs(LENGTH)}
    labels = np.zeros((2, rows, SLOTS), np.int32)
    used = np.zeros((rows, SLOTS), np.float32)
    for row in range(rows):
        start = 0
        for slot in range(random.integers(1, SLOTS + 1)):
            size = int(random.integers(2, LENGTH // SLOTS + 1))
            span = slice(start, start + size)
            tokens["input_ids"][row, span] = random.integers(1, VOCABULARY, size)
            tokens["token_type_ids"][row, span] = random.integers(0, 2, size)
            tokens["position_ids"][row, span] = np.arange(size)
            tokens["segment_ids"][row, span] = slot + 1
            labels[:, row, slot] = start + random.integers(0, size, 2)
            used[row, slot] = 1
            start += size
    real = (tokens["segment_ids"] > 0).astype(np.float32)
    streams = {
        **tokens,
        "start_positions": labels[0],
        "end_positions": labels[1],
        "label_weights": used / used.sum(),
        "token_weights": real / real.sum(),
    }
    return {name: streams[name] for name in graph.inputs}


def random_steps(graph, rows=(7, 6, 7, 2), rates=(0.01, 0.03, 0.02, 0.005)):
    """Steps under a varying rate, the last one short."""
    return [
        {**random_rows(graph, count, seed), "learning_rate": rate}
        for seed, (count, rate) in enumerate(zip(rows, rates))
    ]


def unsplit_outputs(graph, inputs):
    return graph(**{name: torch.as_tensor(inputs[name]) for name in graph.inputs})


def train_unsplit(graph, steps, optimizer=ADAMW):
    """Plain torch.optim on whole steps. Returns the weights, losses and gradient norms."""
    model = copy.deepcopy(graph).train()
    trainable = [tensor for tensor in model.parameters() if tensor.requires_grad]
    groups = [
        {"params": [t for t in trainable if t.ndim > 1], "weight_decay": optimizer.weight_decay},
        {"params": [t for t in trainable if t.ndim <= 1], "weight_decay": 0.0},
    ]
    betas = (optimizer.beta1, optimizer.beta2)
    adamw = torch.optim.AdamW(groups, betas=betas, eps=optimizer.epsilon)
    losses, norms = [], []
    for step in steps:
        adamw.zero_grad()
        loss = unsplit_outputs(model, step)["loss"].sum()
        loss.backward()
        limit = optimizer.gradient_clipping or float("inf")
        norms.append(float(nn.utils.clip_grad_norm_(trainable, limit)))
        losses.append(loss.item())
        for group in adamw.param_groups:
            group["lr"] = step["learning_rate"]
        adamw.step()
    return {name: tensor.detach() for name, tensor in model.named_parameters()}, losses, norms


def make_session(graph, target=CPU, *, rows=7, optimizer=ADAMW, state=None, **execution):
    """A training session, or with `optimizer=None` one that infers every output."""
    settings = ExecutionSettings(**{"micro_batch_size": 2, "data_parallel": 1, **execution})
    outputs = ("loss",) if optimizer else tuple(graph.outputs)
    program = plan_program(graph, target, settings, rows=rows, outputs=outputs, optimizer=optimizer)
    return Session(graph, program, target, state)


def copied_state(session):
    state = session.state()
    weights = {name: tensor.clone() for name, tensor in state.weights.items()}
    moments = {name: tensor.clone() for name, tensor in state.moments.items()}
    return dataclasses.replace(state, weights=weights, moments=moments)


def train(graph, steps, target=CPU, **arguments):
    """Returns the final state and each step's outputs."""
    session = make_session(graph, target, **arguments)
    with session:
        outputs = session.run_steps(steps)
        state = copied_state(session)
    session.close()
    return state, outputs


def gradients(graph, inputs, target=CPU, **arguments):
    session = make_session(graph, target, optimizer=KEEPS_GRADIENTS, **arguments)
    return step_gradients(session, inputs)


def assert_same_tensors(actual, expected, atol=1e-5, rtol=1e-4):
    """Parameter by parameter; a failure names the first that differs."""
    torch.testing.assert_close(dict(actual), dict(expected), atol=atol, rtol=rtol)


def unsplit_gradients(graph, streams):
    """Plain torch on the whole step."""
    model = copy.deepcopy(graph).train()
    with torch.enable_grad():
        outputs = model(**{name: torch.as_tensor(streams[name]) for name in graph.inputs})
        outputs["loss"].sum().backward()
    return {
        name: torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
        for name, tensor in model.named_parameters()
        if tensor.requires_grad
    }
