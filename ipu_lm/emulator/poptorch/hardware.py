"""Reserves IPUs on the emulated machine by PopTorch's rules."""

from __future__ import annotations

import os

from ipu_lm.emulator import machine

from .enums import ConnectionType
from .errors import refusal, require
from .options import Options

_MOST_PER_PROCESS = 64


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    """Say whether the emulated machine has that many IPUs, attached or not."""
    return machine.total_ipus() >= num_ipus


def ipuHardwareVersion() -> int:
    require(ipuHardwareIsAvailable(), "The emulated machine has no IPU.")
    return 2


def _on_simulator(options: Options) -> bool:
    """Say whether the SDK would use its IPU Model, which occupies no IPU."""
    if options.exists("use_model"):
        return options.use_model
    return "1" in (os.getenv("POPTORCH_IPU_MODEL"), os.getenv("POPTORCH_SMALL_IPU_MODEL"))


def ipus_to_reserve(used: int, options: Options) -> int:
    offline = options.connection_type == ConnectionType.Never
    if used > _MOST_PER_PROCESS:
        raise refusal(f"One process can use at most {_MOST_PER_PROCESS} IPUs, not {used}.")
    if _on_simulator(options) and offline:
        raise refusal("The IPU Model has no offline target.")
    if _on_simulator(options) or offline:
        return 0
    rounded = 1 << (used - 1).bit_length()
    if rounded != used and not options.auto_round_num_ipus:
        raise refusal(
            f"The model uses {used} IPUs, but they are reserved in powers of 2. Change the "
            f"model, or call Options.autoRoundNumIPUs(True) to reserve {rounded}."
        )
    if rounded > machine.total_ipus():
        raise refusal(f"The model needs {rounded} IPUs, and there are {machine.total_ipus()}.")
    return rounded


def attach(count: int) -> machine.Attachment:
    try:
        return machine.attach(count)
    except machine.NotEnoughIpusError as error:
        raise refusal(str(error)) from None
