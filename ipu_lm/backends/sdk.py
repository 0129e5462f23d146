"""The one point through which the IPU back ends reach the Poplar SDK, or the emulator."""

from __future__ import annotations

import importlib
from typing import Any

from ipu_lm.core.errors import UserError


def import_sdk(name: str, emulated: bool) -> Any:
    """Import `popxl`, `poptorch`, `popdist`, `popart` or one of their submodules."""
    if emulated:
        return importlib.import_module(f"ipu_lm.emulator.{name}")
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UserError(
            f"cannot import {name} ({error}). It comes with Graphcore's Poplar SDK 3.4, not from "
            "pip: get that from graphcore.ai/downloads and source its `enable` script, or add "
            "--emulate to run without it"
        ) from error
