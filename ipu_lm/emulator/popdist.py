"""PopDist for one instance, which holds every replica.

Set POPDIST_NUM_TOTAL_REPLICAS to stand in for `poprun --num-instances 1 --num-replicas N`.
"""

from __future__ import annotations

import os

from .unsupported import missing_names, not_emulated


def isPopdistEnvSet() -> bool:
    return "POPDIST_NUM_TOTAL_REPLICAS" in os.environ


def getNumTotalReplicas() -> int:
    return int(os.environ.get("POPDIST_NUM_TOTAL_REPLICAS", 1))


def getNumLocalReplicas() -> int:
    total = getNumTotalReplicas()
    if int(os.environ.get("POPDIST_NUM_LOCAL_REPLICAS", total)) != total:
        raise not_emulated("Running several PopDist instances")
    return total


def getNumInstances() -> int:
    return getNumTotalReplicas() // getNumLocalReplicas()


def getInstanceIndex() -> int:
    return getNumInstances() - 1


def getReplicaIndexOffset() -> int:
    return getInstanceIndex() * getNumLocalReplicas()


def getNumIpusPerReplica() -> int:
    return int(os.environ.get("POPDIST_NUM_IPUS_PER_REPLICA", 1))


__path__: list[str] = []  # A package, so that importing a submodule says "not emulated".
__getattr__ = missing_names("popdist")
