import gc
import logging
import os
from pathlib import Path

import pytest

os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"


def pytest_collection_finish():
    """Spare the garbage collector torch and Transformers, which took a tenth of the time."""
    gc.freeze()


@pytest.fixture(scope="session")
def test_data():
    """The folder of real data sets, which the project doesn't ship."""
    if "IPU_LM_TEST_DATA" not in os.environ:
        pytest.skip("IPU_LM_TEST_DATA is not set")
    return Path(os.environ["IPU_LM_TEST_DATA"])


@pytest.fixture(scope="session")
def sdk_tables(test_data):
    """The folder of tables of the SDK's API, which the project doesn't ship either."""
    folder = test_data.parent / "sdk"
    if not folder.is_dir():
        pytest.skip(f"{folder} is absent, so the emulator is not compared with the SDK's API")
    return folder


@pytest.fixture(autouse=True)
def _seeded():
    """Random weights are then the same whichever tests ran before."""
    import torch

    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _default_logging():
    """A run takes the logger over, which would hide later tests' records from caplog."""
    yield
    logger = logging.getLogger("ipu_lm")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)


@pytest.fixture
def free_machine():
    """The emulated machine, without the IPUs that earlier tests' garbage still holds."""
    from ipu_lm.emulator import machine

    gc.collect()
    yield machine
    machine.configure()


@pytest.fixture
def forget_registrations():
    """Substitutes and PopXL rules otherwise last as long as the process."""
    from ipu_lm.backends import custom

    yield
    for table in (custom.POPXL_RULES, *custom.SUBSTITUTES.values()):
        table.clear()


@pytest.fixture
def in_tmp_path(tmp_path, tmp_path_factory, monkeypatch, request):
    """An empty working folder, with a cache of its own."""
    if request.node.get_closest_marker("slow"):  # Its processes would each compile the kernels.
        shared = tmp_path_factory.getbasetemp() / "kernels"
        shared.mkdir(exist_ok=True)
        (tmp_path / "cache/ipu-lm").mkdir(parents=True)
        (tmp_path / "cache/ipu-lm/kernels").symlink_to(shared)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path
