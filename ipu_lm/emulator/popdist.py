"""PopDist, which tells a process its place among the instances that `poprun` started."""

from __future__ import annotations

import os

from .unsupported import missing_names


def isPopdistEnvSet() -> bool:
    return "POPDIST_NUM_TOTAL_REPLICAS" in os.environ


def getNumTotalReplicas() -> int:
    return int(os.environ.get("POPDIST_NUM_TOTAL_REPLICAS", 1))


def getNumLocalReplicas() -> int:
    return int(os.environ.get("POPDIST_NUM_LOCAL_REPLICAS", getNumTotalReplicas()))


def getNumInstances() -> int:
    return getNumTotalReplicas() // getNumLocalReplicas()


def getInstanceIndex() -> int:
    return getReplicaIndexOffset() // getNumLocalReplicas()


def getReplicaIndexOffset() -> int:
    return int(os.environ.get("POPDIST_REPLICA_INDEX_OFFSET", 0))


def getNumIpusPerReplica() -> int:
    return int(os.environ.get("POPDIST_NUM_IPUS_PER_REPLICA", 1))


__path__: list[str] = []  # A package, so that importing a submodule says "not emulated".
__getattr__ = missing_names("popdist")
