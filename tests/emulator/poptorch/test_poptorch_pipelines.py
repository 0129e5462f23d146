"""Blocks, stages and the IPUs that they reserve."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from ipu_lm.emulator import machine, poptorch
from ipu_lm.emulator.poptorch import AutoStage, Block, PipelinedExecution


class Tied(nn.Module):
    """An embedding, a layer and a head that shares the embedding's weight."""

    def __init__(self, ipus):
        super().__init__()
        self.ipus = ipus
        self.embedding, self.layer = nn.Embedding(5, 4), nn.Linear(4, 4)
        self.head = nn.Linear(4, 5, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        with Block("embedding", self.ipus[0]):
            hidden = self.embedding(ids)
        with Block("layer", self.ipus[1]):
            hidden = poptorch.recomputationCheckpoint(self.layer(hidden).tanh())
        with Block("head", self.ipus[2]):
            return F.cross_entropy(self.head(hidden), ids)


def ids(rows):
    return torch.arange(rows) % 5


@pytest.fixture
def pipelined(options):
    strategy = PipelinedExecution(AutoStage.AutoIncrement)
    return lambda **sizes: options(**sizes).setExecutionStrategy(strategy)


def test_a_tied_pipeline_learns_what_the_plain_model_does(pipelined):
    model = Tied((0, 1, 0))
    reference = copy.deepcopy(model)
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=0.1)
    trainer = poptorch.trainingModel(model, pipelined(accumulation=5, replicas=2), optimizer)
    plain = torch.optim.AdamW(reference.parameters(), lr=0.1)
    for _ in range(3):
        trainer(ids(20))
        plain.zero_grad()
        reference(ids(20)).backward()
        plain.step()
    assert_close(model.state_dict(), reference.state_dict())
    assert model.head.weight is model.embedding.weight
    assert "Accl1___embedding.weight" in optimizer.state_dict()["ipu_state"]


@pytest.mark.parametrize(("ipus", "stages"), [((0, 1, 0), 3), ((1, 1, 1), 2), ((1, 0, 1), 4)])
def test_every_change_of_ipu_deepens_the_pipeline(pipelined, ipus, stages):
    least = 2 * stages - 1
    poptorch.trainingModel(Tied(ipus), pipelined(accumulation=least))(ids(least))
    with pytest.raises(poptorch.Error, match=f"gradientAccumulation of at least {least}"):
        poptorch.trainingModel(Tied(ipus), pipelined(accumulation=least - 1))(ids(least - 1))
    poptorch.inferenceModel(Tied(ipus), pipelined(iterations=stages))(ids(stages))
    with pytest.raises(poptorch.Error, match=f"deviceIterations of at least {stages}"):
        poptorch.inferenceModel(Tied(ipus), pipelined(iterations=stages - 1))(ids(stages - 1))


def test_sharded_execution_has_no_minimum(options):
    model, settings = Tied((0, 1, 0)), options().setExecutionStrategy(poptorch.ShardedExecution())
    assert_close(poptorch.inferenceModel(model, settings)(ids(2)), model(ids(2)))


def test_shared_weights_share_an_ipu(pipelined):
    with pytest.raises(poptorch.Error, match=r"embedding.weight is used here on IPU 1, and at"):
        poptorch.trainingModel(Tied((0, 1, 1)), pipelined(accumulation=3))(ids(3))


def test_returning_to_an_ipu_needs_a_new_stage(options):
    with pytest.raises(poptorch.Error, match="AutoIncrement"):
        poptorch.trainingModel(Tied((0, 1, 0)), options(accumulation=5))(ids(5))


def test_listed_stages_place_their_blocks(options):
    def compile_with(*stages):
        settings = options(iterations=3).setExecutionStrategy(PipelinedExecution(*stages))
        poptorch.inferenceModel(Tied((0, 1, None)), settings).compile(ids(3))

    compile_with("embedding", "layer", poptorch.Stage("head").ipu(0))
    with pytest.raises(AssertionError, match="Unknown Block 'head'"):
        compile_with("embedding", "layer")
    with pytest.raises(poptorch.Error, match="both IPU 0 and IPU 1"):
        compile_with(["embedding", "layer"], poptorch.Stage("head").ipu(0))


def test_nothing_runs_after_the_last_block(module):
    def forward(_, x):
        with Block(ipu_id=0):
            x = x + 1
        return x * 2

    with pytest.raises(poptorch.Error, match="No active Block"):
        poptorch.inferenceModel(module(forward))(torch.ones(1))


def test_begin_block_is_a_hook_that_forward_skips(module):
    layer, x = poptorch.BeginBlock(nn.ReLU(), ipu_id=1), torch.ones(1)
    with pytest.raises(poptorch.Error, match="already begins a Block"):
        poptorch.BeginBlock(layer, ipu_id=2)
    called = module(lambda model, x: model.layer(x + 1), layer=layer)
    with pytest.raises(poptorch.Error, match="2 forward stages"):
        poptorch.inferenceModel(called)(x)
    skipped = module(lambda model, x: model.layer.forward(x + 1), layer=layer)
    assert poptorch.inferenceModel(skipped)(x) == 2
    poptorch.removeBlocks(called)
    assert poptorch.inferenceModel(called)(x) == 2


def test_ipus_are_reserved_in_powers_of_two(options, two_ipus):
    machine.configure(ipus=4)
    x = torch.ones(3)
    with pytest.raises(poptorch.Error, match="autoRoundNumIPUs"):
        poptorch.inferenceModel(nn.ReLU(), options(replicas=3))(x)
    model = poptorch.inferenceModel(nn.ReLU(), options(replicas=3).autoRoundNumIPUs())
    model(x)
    assert machine.attached_ipus() == 4


def test_training_and_inference_take_turns(pipelined, two_ipus):
    model = Tied((0, 1, 0))
    trainer = poptorch.trainingModel(model, pipelined(accumulation=5))
    evaluator = poptorch.inferenceModel(model, pipelined(iterations=3))
    for _ in range(2):
        trainer(ids(5))
        with pytest.raises(poptorch.Error, match="already attached"):
            evaluator(ids(3))
        trainer.detachFromDevice()
        assert_close(evaluator(ids(3)).mean(), model(ids(3)))
        evaluator.detachFromDevice()
    assert machine.attached_ipus() == 0


def test_an_offline_target_compiles_for_a_larger_machine(pipelined, two_ipus):
    settings = pipelined(accumulation=5, replicas=8).useOfflineIpuTarget()
    trainer = poptorch.trainingModel(Tied((0, 1, 0)), settings)
    trainer.compile(ids(40))
    assert trainer.isCompiled()
    assert not trainer.isAttachedToDevice()
    with pytest.raises(AssertionError, match="offline"):
        trainer(ids(40))


def test_the_cache_holds_one_entry_for_each_program(pipelined, tmp_path):
    def entries(seed=1, rows=5, offline=False, **hyperparameters):
        settings = pipelined(accumulation=5).randomSeed(seed).enableExecutableCaching(str(tmp_path))
        model = Tied((0, 1, 0))
        optimizer = poptorch.optim.AdamW(model.parameters(), **{"lr": 0.1, **hyperparameters})
        settings = settings.useOfflineIpuTarget() if offline else settings
        poptorch.trainingModel(model, settings, optimizer).compile(ids(rows))
        return len(list(tmp_path.iterdir()))

    assert [entries(offline=True), entries(), entries(seed=2), entries(lr=0.5)] == [1, 1, 1, 1]
    assert [entries(rows=10), entries(max_grad_norm=1.0), entries(max_grad_norm=2.0)] == [2, 3, 4]


def test_a_stale_cached_program_is_refused_unless_a_name_differs(tmp_path):
    def compile_scaling(factor, name="scaling"):
        class Scaling(torch.nn.Module):
            def forward(self, values):
                with poptorch.NameScope(name):
                    return values * factor

        settings = poptorch.Options().enableExecutableCaching(str(tmp_path))
        poptorch.inferenceModel(Scaling(), settings.useOfflineIpuTarget()).compile(torch.ones(2))

    compile_scaling(0.5)
    compile_scaling(0.5)
    compile_scaling(0.3, "renamed")
    with pytest.raises(poptorch.Error, match="other constants or options"):
        compile_scaling(0.3)
