"""The GPU's code paths: on a GPU if there is one, and on a CPU as far as they run there."""

import pytest
import torch

from graphs import packed_attention
from ipu_lm.backends.torch import executor
from ipu_lm.backends.torch.device import Processor
from ipu_lm.backends.torch.interpreter import StepInterpreter
from ipu_lm.backends.torch.kernels import CUDA_KERNELS, cuda
from ipu_lm.program.target import Target
from tests import support
from tests.backends.torch.kernel_support import Calling, WithKernels, assert_same
from tests.backends.torch.test_kernels import CONTIGUOUS, WITH_HOLES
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


def attention_on_noted_examples(segments, causal, dropout):
    ids = torch.tensor(segments)
    cuda.note_examples(ids, ids.numpy())
    return Calling(lambda *heads: packed_attention(*heads, ids, causal=causal, dropout=dropout))


def flash_stand_in(query, key, value, starts, _, longest, __, dropout, causal, ___):
    """The operator's contract, as its documentation gives it."""
    lengths = starts.diff().tolist()
    assert starts.dtype == torch.int32 and longest == max(lengths)
    examples = zip(*(each.transpose(0, 1).split(lengths, 1) for each in (query, key, value)))
    attend = torch.nn.functional.scaled_dot_product_attention
    contexts = [attend(*each, dropout_p=dropout, is_causal=causal) for each in examples]
    return (torch.cat(contexts, 1).transpose(0, 1),)


@pytest.fixture
def flash(monkeypatch):
    """Puts a function in the place of the GPU's operator."""
    cuda._has_flash.cache_clear()
    yield lambda function: monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", function)
    cuda._has_flash.cache_clear()


@pytest.mark.parametrize("operator", ["missing", "right", "wrong"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("segments", [CONTIGUOUS, WITH_HOLES, [[1] * 7] * 3])
def test_attention_matches_the_definition(segments, causal, operator, flash):
    if operator != "missing":
        flash(lambda *given: (flash_stand_in(*given)[0] * (1 if operator == "right" else 2),))
    torch.manual_seed(0)
    attention = attention_on_noted_examples(segments, causal, torch.nn.Dropout(0.5).eval())
    inputs = torch.randn(3, 4, 7, 8), *torch.randn(2, 3, 2, 7, 8)
    assert_same(WithKernels(attention, CUDA_KERNELS), attention, *inputs)
    assert cuda._has_flash(torch.device("cpu"), torch.float32, 8) == (operator == "right")


@pytest.mark.skipif(torch.__version__ < (2, 2), reason="this torch's operator has no meta kernel")
def test_the_flash_operator_takes_the_arguments_that_it_is_given():
    heads = torch.empty(3, 2, 4, 16, 64, dtype=torch.bfloat16, device="meta")
    starts = torch.empty(4, dtype=torch.int32, device="meta")
    assert cuda._flash(heads.unbind(), starts, 16, 0.1, True).shape == heads.shape[1:]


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

    graph, target = support.small_graph(), Target("cuda", precision="bfloat16")
    rows = support.random_rows(graph, 7)
    support.gradients(graph, rows, target)  # The flash kernel's first use checks it, and waits.
    for name in "_forward", "_backward":
        monkeypatch.setattr(StepInterpreter, name, forbidding_waits(getattr(StepInterpreter, name)))
    actual = support.gradients(graph, rows, target, layers_per_phase=1, offload=offload)
    assert_same_tensors(actual, support.unsplit_gradients(graph, rows), atol=0.01, rtol=0.1)
