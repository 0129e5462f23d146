"""The GPU's code paths: on a GPU if there is one, and on a CPU as far as they run there."""

import pytest
import torch

from graphs.attention import PackedAttention
from ipu_lm.backends.torch import executor
from ipu_lm.backends.torch.device import Processor
from ipu_lm.backends.torch.interpreter import StepInterpreter
from ipu_lm.backends.torch.kernels import CUDA_KERNELS
from ipu_lm.backends.torch.kernels.attention import BatchedAttention
from ipu_lm.program.target import Target
from tests import support
from tests.backends.torch.test_kernels import CONTIGUOUS, WITH_HOLES, outputs_and_gradients
from tests.support import assert_same_tensors, random_steps, tied_graph, train

ON_GPU = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
GPU = Target("cuda")


class SeparateMemory(Processor):
    """A CPU with the GPU's kernels, whose transfers copy. It has no streams, so proves no order."""

    kernels = CUDA_KERNELS
    has_own_memory = True

    def upload(self, tensor):
        return tensor.clone().detach

    def download(self, tensor):
        return tensor.clone()


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=ON_GPU)])
def target(request, monkeypatch):
    if request.param == "gpu":
        return GPU
    monkeypatch.setattr(executor, "make_processor", lambda backend: SeparateMemory())
    return Target()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("segments", [CONTIGUOUS, WITH_HOLES])
def test_batched_attention_matches_the_definition(segments, training):
    torch.manual_seed(0)
    inputs, dropout = (torch.randn(3, 7, 18), torch.tensor(segments)), 0.0 if training else 0.5
    actual, expected = (
        outputs_and_gradients(kind(2, 3, dropout).train(training), *inputs)
        for kind in (BatchedAttention, PackedAttention)
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    "execution",
    [
        {},
        {"layers_per_ipu": 1, "data_parallel": 2},
        {"layers_per_phase": 1, "offload": "ram", "device_iterations": 2},
        {"layers_per_phase": 2, "offload": "ram", "data_parallel": 2},
        {"layers_per_phase": 1, "offload": "disk"},
    ],
    ids=str,
)
def test_weights_match_the_unsplit_model(target, execution):
    graph = tied_graph()
    steps = random_steps(graph)
    state, _ = train(graph, steps, target, **execution)
    assert_same_tensors(state.weights, support.train_unsplit(graph, steps)[0])


def test_recomputation_replays_dropout(target):
    graph = support.small_graph(dropout=0.3, hidden_size=16)  # heads that fused kernels take
    rows = support.random_rows(graph, 7)
    kept = support.gradients(graph, rows, target)
    assert_same_tensors(support.gradients(graph, rows, target, layers_per_phase=1), kept)
    without_dropout = support.gradients(support.small_graph(hidden_size=16), rows, target)
    with pytest.raises(AssertionError):
        assert_same_tensors(without_dropout, kept)


@pytest.mark.parametrize("offload", [pytest.param(name, marks=ON_GPU) for name in ("auto", "ram")])
def test_bfloat16_micro_batches_never_wait_for_the_gpu(offload, monkeypatch):
    def forbidding_waits(handler):
        def handle(*arguments):
            torch.cuda.set_sync_debug_mode("error")
            try:
                handler(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        return handle

    for name in "_forward", "_backward":
        monkeypatch.setattr(StepInterpreter, name, forbidding_waits(getattr(StepInterpreter, name)))
    graph, target = support.small_graph(), Target("cuda", precision="bfloat16")
    rows = support.random_rows(graph, 7)
    actual = support.gradients(graph, rows, target, layers_per_phase=1, offload=offload)
    assert_same_tensors(actual, support.unsplit_gradients(graph, rows), atol=0.01, rtol=0.1)
