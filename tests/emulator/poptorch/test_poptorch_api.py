"""Holds the emulator's names against tables taken from the SDK's source."""

import enum
import inspect
import json
from pathlib import Path

import pytest
import torch

from ipu_lm.emulator import poptorch
from ipu_lm.emulator.poptorch.aten_names import SUPPORTED


def members(path, cls):
    """Yield what the emulator's own classes define, as opposed to torch's or Python's."""
    if issubclass(cls, enum.Enum):
        yield from ((f"{path}.{member.name}", member) for member in cls)
    elif not issubclass(cls, Exception):
        ours = [base for base in cls.__mro__ if base.__module__.startswith("ipu_lm")]
        for name in {name for base in ours for name in vars(base) if not name.startswith("_")}:
            member = inspect.getattr_static(cls, name)
            # torch 2.0 copies its own `step` into an optimiser's class when one is first made.
            if not (name == "step" and member.__module__.startswith("torch")):
                yield f"{path}.{name}", member


def emulated_names():
    top = {f"poptorch.{name}": getattr(poptorch, name) for name in poptorch.__all__}
    for name in ("SGD", "Adam", "AdamW", "RMSprop", "LAMB", "Optimizer", "VariableAttributes"):
        top[f"poptorch.optim.{name}"] = getattr(poptorch.optim, name)
    found = dict(top)
    for path, value in top.items():
        if inspect.isclass(value):
            found.update(members(path, value))
    for group in ("Training", "Precision", "TensorLocations", "Distributed", "_Popart"):
        cls = type(getattr(poptorch.Options(), group))
        found.update(members(f"poptorch.Options.{group}", cls))
    return found


def parameters(value):
    if inspect.isclass(value):
        value = value.__init__
    listed = inspect.signature(getattr(value, "__func__", value)).parameters.values()
    return [
        {"name": p.name, "kind": p.kind.name.lower(), "has_default": p.default is not p.empty}
        for p in listed
        if p.name != "self"
    ]


def test_every_name_and_parameter_is_the_sdks(sdk_tables):
    symbols = json.loads((sdk_tables / "poptorch-api.json").read_text())["symbols"]
    emulated = emulated_names()
    assert len(emulated) > 200
    assert sorted(emulated.keys() - symbols.keys()) == []
    different = [
        name
        for name, value in emulated.items()
        if symbols[name]["kind"] in ("function", "method", "class")
        and not (inspect.isclass(value) and issubclass(value, (enum.Enum, Exception)))
        and parameters(value) != symbols[name]["params"]
    ]
    assert different == []


def test_the_operator_list_is_the_sdks(sdk_tables):
    listed = (sdk_tables / "poptorch-aten-ops.txt").read_text().split()
    assert {f"aten::{name}" for name in SUPPORTED} == set(listed)


@pytest.mark.parametrize(
    "use",
    [
        lambda: poptorch.custom_op([], "Cube", "com.acme", 1, []),
        lambda: poptorch.Attribute(__ipu_number={"value": "1"}),
        lambda: poptorch.optim.Adagrad,
        lambda: poptorch.Options().anchorTensor,
        lambda: poptorch.Options()._Popart.set("syntheticDataMode", 2),
        lambda: poptorch.Options().Training.setAutomaticLossScaling(True),
        lambda: poptorch.inferenceModel(torch.nn.ReLU()).cycleCount,
    ],
)
def test_what_is_missing_says_so_at_the_callers_line(use):
    with pytest.raises(NotImplementedError, match=r"test_poptorch_api.py:\d+: .* is not emulated"):
        use()


def test_options_freeze_when_used_and_a_clone_thaws():
    options = poptorch.Options()
    poptorch.inferenceModel(torch.nn.ReLU(), options)
    for change in (
        lambda o: o.deviceIterations(2),
        lambda o: o.Training.gradientAccumulation(2),
        lambda o: o.Precision.enableStochasticRounding(True),
        lambda o: o.setExecutionStrategy(poptorch.ShardedExecution()),
    ):
        with pytest.raises(AttributeError, match="frozen"):
            change(options)
        change(options.clone())
    assert options.device_iterations == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda o: o.deviceIterations(2.0),
        lambda o: o.outputMode(poptorch.OutputMode.EveryN),
        lambda o: o.setAvailableMemoryProportion({"0": 0.2}),
        lambda o: o.TensorLocations.numIOTiles(31),
        lambda o: o.enableExecutableCaching(Path("cache")),
    ],
)
def test_options_check_their_values(change):
    with pytest.raises(AssertionError, match=r"test_poptorch_api\.py"):
        change(poptorch.Options())


def test_the_loader_gives_one_call_of_data(options):
    loader = poptorch.DataLoader(options(3, 2, 2), torch.arange(50), batch_size=2)
    assert [batch.tolist() for batch in loader] == [list(range(24)), list(range(24, 48))]
    assert loader.combinedBatchSize == 24
