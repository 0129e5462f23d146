"""pytest's `--emulate-ipu` option. pytest loads this for every project, so it imports little."""

from __future__ import annotations

from typing import Any

from ipu_lm.emulator import install


def pytest_addoption(parser: Any) -> None:
    parser.getgroup("ipu-lm").addoption(
        "--emulate-ipu",
        action="store_true",
        help="make popxl, poptorch, popart and popdist import ipu-lm's emulator",
    )


def pytest_load_initial_conftests(early_config: Any) -> None:
    """Install the emulator before any conftest.py is loaded, since one may import the SDK."""
    if early_config.known_args_namespace.emulate_ipu:
        install()


def pytest_report_header(config: Any) -> list[str]:
    return ["Poplar SDK: emulated on the CPU by ipu-lm"] if config.option.emulate_ipu else []
