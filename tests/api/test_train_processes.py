"""`ipu_lm.train` in two processes, on the loopback interface."""

import os
import time

import pytest
import torch
from torch.utils.data import DataLoader

from ipu_lm import UserError
from ipu_lm.core.distributed import rank
from tests import kills
from tests.api.models import arrays, classifier
from tests.api.test_train import records
from tests.api.test_train_runs import HELD_OUT, WRONG, at_step, scripted, train, with_dropout
from tests.backends.torch.test_processes import environments
from tests.support import assert_same_tensors

SPLITS = {"replicas": {"data_parallel": 2}, "pipeline": {"pipeline_stages": 2}}


def assert_same_weights(graph, other, atol=0):
    assert_same_tensors(graph.state_dict(), other.state_dict(), atol=atol, rtol=0)


def stops_early(**settings):
    graph, loader = classifier(), DataLoader(records(), 4, shuffle=True)
    result = train(graph, loader, epochs=9, validation=WRONG, early_stopping_patience=2, **settings)
    return graph, result


def validates_as_one_process_does(alone, split):
    for output_dir in None, "early":
        graph, result = stops_early(output_dir=output_dir, **split)
        assert result.losses == pytest.approx(alone[1].losses, abs=1e-5)
        assert result.best_step == alone[1].best_step < len(result.losses) < 27
        assert_same_weights(graph, alone[0], atol=1e-4)


def follows_the_first_processs_metric(split):
    metric = scripted(1, 2, 3) if rank() else scripted(3, 2, 1)
    common = {"validation": HELD_OUT, "eval_steps": 1, "early_stopping_patience": 1, **split}
    result = train(classifier(), arrays(), metric=metric, **common)
    assert (len(result.losses), result.best_step) == (2, 1)


def goes_on_after_an_error_in_one_process(split):
    unbroken, graph, common = with_dropout(), with_dropout(), {"output_dir": "failed", **split}
    expected = train(unbroken, arrays(), **split)
    with pytest.raises(ZeroDivisionError if rank() else UserError, match="division by zero"):
        train(graph, arrays(), on_step=at_step(2, lambda: rank() and 1 / 0), **common)
    time.sleep(0.3 * rank())  # The first to return must not find the other's old address.
    assert train(graph, arrays(), **common) == expected
    assert_same_weights(graph, unbroken)


def loses_no_training_to_a_bad_example(split):
    expected = classifier()
    train(expected, records()[:8], shuffle=False, **split)
    for output_dir in None, "bad":
        graph, data = classifier(), iter([*records()[:9], "text"] if rank() else records())
        with pytest.raises(UserError, match="example 9"):
            train(graph, data, output_dir=output_dir, **split)
        assert_same_weights(graph, expected)
    assert os.listdir("bad/checkpoints") == ["step-2"]


def refuses_batches_that_drift_apart(split):
    loader = DataLoader(records(), 4, shuffle=True)
    draw = at_step(4, lambda: torch.rand(rank()))
    with pytest.raises(UserError, match="different batches for step 7"):
        train(with_dropout(), loader, epochs=3, on_step=draw, **split)
    with pytest.raises(UserError, match="different batches for step 3"):
        train(classifier(), iter(records()[: 8 + rank()]), **split)


def worker(folder, environment):
    torch.set_num_threads(1)
    alone = stops_early()
    os.environ.update(environment)
    for name, split in SPLITS.items():
        (folder / name).mkdir(exist_ok=True)
        os.chdir(folder / name)
        validates_as_one_process_does(alone, split)
        follows_the_first_processs_metric(split)
        goes_on_after_an_error_in_one_process(split)
        loses_no_training_to_a_bad_example(split)
        refuses_batches_that_drift_apart(split)


@pytest.mark.slow
def test_two_processes_validate_stop_fail_and_resume_together(tmp_path):
    # As under torchrun, the store at which they meet is not theirs, and outlasts their group.
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    meeting = {"MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    meeting["TORCHELASTIC_RESTART_COUNT"] = "0"
    workers = [kills.fork(worker, tmp_path, {**each, **meeting}) for each in environments(2)]
    assert [kills.wait(each) for each in workers] == [0, 0]
