"""What the SDK says about this machine and about `poprun`."""

from __future__ import annotations

from ipu_lm.backends.sdk import import_sdk


def instance_position(emulated: bool) -> tuple[int, int]:
    """This process's index among `poprun`'s instances, and their number; alone, (0, 1)."""
    popdist = import_sdk("popdist", emulated)
    if not popdist.isPopdistEnvSet():
        return 0, 1
    return popdist.getInstanceIndex(), popdist.getNumInstances()


def count_ipus(emulated: bool) -> int:
    """The IPUs that `poprun` gave to all instances together, or else all that the host can see."""
    popdist = import_sdk("popdist", emulated)
    if popdist.isPopdistEnvSet():
        return popdist.getNumTotalReplicas() * popdist.getNumIpusPerReplica()
    return len(import_sdk("popart", emulated).DeviceManager().enumerateDevices(numIpus=1))
