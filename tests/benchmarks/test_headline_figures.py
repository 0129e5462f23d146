"""What the README's speed and memory rest on, counted in bytes and operations and never timed."""

import sys

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import planner_memory
from benchmarks.support.processes import in_fresh_process
from tests.runs import squad

MINILM_BYTES = 22.6e6 * 4  # its weights in float32


@pytest.fixture(scope="module")
def memory():
    """The estimate and the measured peak of MiniLM-L6's shape, without the imports' share."""
    if sys.platform != "linux":
        pytest.skip("the estimate is fitted to glibc's allocator")
    found = {}
    for execution in "one-phase", "disk":
        estimate, peak, imports = in_fresh_process(planner_memory.measure, "MiniLM-L6", execution)
        found[execution] = estimate, peak - imports
    return found


@pytest.mark.slow
@pytest.mark.full_size
@pytest.mark.parametrize("execution", ["one-phase", "disk"])
def test_the_planners_estimate_is_near_the_measured_peak(memory, execution):
    estimate, measured = memory[execution]
    assert 0.85 < estimate / measured < 1.25


@pytest.mark.slow
@pytest.mark.full_size
def test_offload_to_disk_holds_less_than_the_training_state(memory):
    """That is the weights, their gradients and Adam's two moments."""
    assert memory["disk"][1] < 4 * MINILM_BYTES < memory["one-phase"][1]


class Multiplications(TorchDispatchMode):
    """Counts the multiplications in matrix products."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.overloadpacket.__name__.rstrip("_") in ("mm", "addmm", "bmm", "baddbmm"):
            left, right = args[-2:]
            self.count += left.numel() * right.shape[-1]
        return operation(*args, **(kwargs or {}))


def test_longer_rows_add_no_work_for_the_same_examples(in_tmp_path):
    def work(length, steps):
        flags = {"sequence_length": length, "max_positional_length": 384, "steps": steps}
        with Multiplications() as multiplications:
            assert squad(output_dir=f"run-{length}-{steps}", **flags) == 0
        return multiplications.count

    # The difference leaves out the full row that the planner tries.
    short, long = (work(length, 3) - work(length, 1) for length in (128, 384))
    assert short > 0 and long == pytest.approx(short, rel=0.02)
