"""The collectives on Python objects that PopXL programs use between instances."""

from __future__ import annotations

from typing import Any

from .. import popdist, poprun
from ..unsupported import missing_names, not_emulated


class Intracomm:
    """All the instances."""

    def Get_rank(self) -> int:
        return popdist.getInstanceIndex()

    def Get_size(self) -> int:
        return popdist.getNumInstances()

    rank, size = property(Get_rank), property(Get_size)

    def allgather(self, sendobj: Any) -> list[Any]:
        return poprun.all_gather("MPI allgather", sendobj)

    def bcast(self, obj: Any, root: int = 0) -> Any:
        return poprun.all_gather("MPI bcast", obj if self.rank == root else None)[root]

    def Barrier(self) -> None:
        poprun.all_gather("MPI Barrier", None)

    barrier = Barrier

    def __getattr__(self, name: str) -> Any:
        raise not_emulated(f"MPI.COMM_WORLD.{name}")


COMM_WORLD = Intracomm()

__getattr__ = missing_names("mpi4py.MPI")
