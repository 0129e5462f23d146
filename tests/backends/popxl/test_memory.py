"""The planner's estimate of an IPU's memory, against the tensors that the program holds."""

import dataclasses

import numpy as np
import pytest
import torch
import transformers

import ipu_lm
from ipu_lm.api.adapter import for_training
from ipu_lm.backends.session import Session
from ipu_lm.core.state import LazyTensors, State
from ipu_lm.emulator.popxl._engine.counting import count
from ipu_lm.program.target import IpuOptions
from tests.pretraining import PAIRS, objectives_for
from tests.program.planning import BASE, LARGE, described, ipus, squad_graph


def shallow(config):
    """A phase's peak doesn't depend on the model's depth."""
    return dataclasses.replace(config, layers=2)


def pretraining(length, slots):
    with torch.device("meta"):
        return objectives_for(shallow(LARGE), PAIRS, length, slots).graph


def captured(head, family, data, **settings):
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=2, **settings)
    with torch.device("meta"):
        model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    return for_training(ipu_lm.to_graph(model, data))


def text(length):
    return dict.fromkeys(("input_ids", "attention_mask", "labels"), np.ones((2, length), np.int64))


IMAGES = {"pixel_values": np.zeros((2, 3, 224, 224), np.float32), "labels": np.arange(2)}
LLAMA = {"hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12}

# Each with its micro-batch size.
PROGRAMS = {
    "SQuAD, base": (lambda: squad_graph(shallow(BASE)), 4),
    "SQuAD, large": (lambda: squad_graph(shallow(LARGE)), 4),
    "pre-training, large, 128": (lambda: pretraining(128, 20), 8),
    "pre-training, large, 512": (lambda: pretraining(512, 76), 2),
    "GPT-2": (lambda: captured("CausalLM", "gpt2", text(128)), 2),
    "Llama": (lambda: captured("CausalLM", "llama", text(512), vocab_size=2000, **LLAMA), 2),
    "ViT": (lambda: captured("ImageClassification", "vit", IMAGES), 4),
}


@pytest.mark.slow
@pytest.mark.parametrize("program", PROGRAMS)
def test_the_estimate_is_never_below_the_peak_of_live_tensors(program, free_machine):
    make_graph, size = PROGRAMS[program]
    graph = make_graph()
    free_machine.configure(16)
    options = IpuOptions(io_tiles=64, half_partials=True)
    target = ipus("popxl", 16, emulated=True, ipu=options)
    plan = described(graph, target, rows=64 * size, micro_batch_size=size, data_parallel=16)
    shapes = {name: tensor.shape for name, tensor in graph.named_parameters()}
    state = State(LazyTensors(shapes, lambda name: torch.zeros(()).expand(shapes[name])))
    ir = Session(graph, plan.program, target, state).executor.ir
    usage = plan.memory[0]
    (peak,) = count(ir).peak_live_bytes
    # What is reserved is for code and exchange buffers, which the emulator doesn't count.
    assert peak <= usage.total - usage.kinds["reserved"] < 2 * peak
