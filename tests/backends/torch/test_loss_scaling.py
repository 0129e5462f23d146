"""float16 with fixed and dynamic loss scales."""

import numpy as np
import pytest
import torch
from torch.torch_version import TorchVersion

from ipu_lm.program.target import Target
from tests import support
from tests.support import assert_same_tensors, random_steps, small_graph, train

NEEDS_KERNELS = pytest.mark.skipif(
    TorchVersion(torch.__version__) < (2, 2), reason="this torch has no float16 kernels on a CPU"
)
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DYNAMIC = {"dynamic_loss_scaling": True, "incr_every_n_steps": 2, "decr_every_n_nan_or_inf": 1}


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=NEEDS_KERNELS),
        pytest.param("cuda", marks=[pytest.mark.cuda, NEEDS_GPU]),
    ]
)
def half(request):
    return Target(request.param, precision="float16")


def scaled(step, factor):
    return {**step, "label_weights": step["label_weights"] * np.float32(factor)}


@pytest.mark.parametrize("execution", [{"layers_per_phase": 1}, {"layers_per_ipu": 1}], ids=str)
def test_the_scale_is_removed_before_clipping(half, execution):
    graph = small_graph()
    steps = random_steps(graph)
    weights, _, norms = support.train_unsplit(graph, steps)
    state, outputs = train(graph, steps, half, loss_scaling=64.0, **execution)
    assert [float(step["grad_norm"]) for step in outputs] == pytest.approx(norms, rel=0.02)
    assert_same_tensors(state.weights, weights, atol=0.003)
    assert "loss_scale" not in outputs[0]


def test_a_scale_saves_gradients_from_underflow(half):
    graph = small_graph()
    faint = scaled(support.random_rows(graph, 7), 1e-9)
    name = "layer0.output.weight"
    expected = support.unsplit_gradients(graph, faint)[name]
    assert not support.gradients(graph, faint, half)[name].any()
    saved = support.gradients(graph, faint, half, loss_scaling=2.0**30)[name]
    assert (saved - expected).norm() < 0.02 * expected.norm()


def test_an_overflowing_step_changes_neither_weights_nor_moments(half):
    graph = small_graph()
    first, second = random_steps(graph)[:2]
    before, _ = train(graph, [first], half)
    after, (outputs,) = train(graph, [second], half, state=before, loss_scaling=1e7)
    assert outputs["skipped"]
    assert np.isfinite(outputs["loss"]).all()
    assert (after.step, after.updates) == (2, 1)
    assert_same_tensors(after.weights, before.weights, atol=0, rtol=0)
    assert_same_tensors(after.moments, before.moments, atol=0, rtol=0)


def test_a_dynamic_scale_follows_sentas_rule_across_a_resume(half):
    graph = small_graph()
    fine = random_steps(graph)[-1]
    overflow = scaled(fine, 1e7)
    # Three finite steps in a row raise it, two overflows lower it, and it never goes below 1.
    history = [
        *[(fine, 1.0)] * 3,
        *[(overflow, 2.0), (fine, 2.0), (fine, 2.0), (overflow, 2.0), (overflow, 2.0)],
        *[(overflow, 1.2)] * 2,
        (fine, 1.0),
    ]
    steps, scales = zip(*history)
    state, earlier = train(graph, steps[:7], half, decr_ratio=0.6, **DYNAMIC)
    _, later = train(graph, steps[7:], half, state=state, decr_ratio=0.6, **DYNAMIC)
    outputs = earlier + later
    assert [float(step["loss_scale"]) for step in outputs] == pytest.approx(scales)
    assert [bool(step["skipped"]) for step in outputs] == [step is overflow for step in steps]
