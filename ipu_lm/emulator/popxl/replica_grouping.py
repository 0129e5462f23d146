"""Partitions of the replicas into groups of equal size."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Sequence

from ..unsupported import not_emulated
from .errors import refusal

if TYPE_CHECKING:
    from .ir import Ir


class ReplicaGrouping:
    """Says which replicas share a variable's value, or take part in a collective together."""

    _ir: Ir
    _groups: list[list[int]]
    const_rg: ReplicaGrouping  # Emulated only where the stride is constant already.

    def __init__(self) -> None:
        raise refusal("Make groupings with Ir.replica_grouping.", RuntimeError)

    @classmethod
    def _strided(cls, ir: Ir, stride: int, group_size: int | None) -> ReplicaGrouping:
        replicas = ir.replication_factor
        if stride < 1 or replicas % stride:
            raise refusal(f"A stride of {stride} does not divide {replicas} replicas.", ValueError)
        size = replicas // stride if group_size is None else group_size
        if size < 1 or replicas % (size * stride):
            problem = f"Groups of {size} with stride {stride} do not tile {replicas} replicas."
            raise refusal(problem, ValueError)
        block = size * stride
        return cls._assigned(ir, [r // block * stride + r % stride for r in range(replicas)])

    @classmethod
    def _assigned(cls, ir: Ir, assignment: Sequence[int]) -> ReplicaGrouping:
        groups: dict[int, list[int]] = {}
        for replica, group in enumerate(assignment):
            groups.setdefault(group, []).append(replica)
        if len(assignment) != ir.replication_factor:
            raise refusal(f"Assign each of the {ir.replication_factor} replicas.", ValueError)
        if list(groups) != list(range(len(groups))):
            raise refusal("Number the groups from 0, in order of appearance.", ValueError)
        if len({len(members) for members in groups.values()}) != 1:
            raise refusal("All groups must have the same size.", ValueError)
        grouping = object.__new__(cls)
        grouping._ir = ir
        grouping._groups = list(groups.values())
        if grouping.is_const:
            grouping.const_rg = grouping
        return grouping

    def _gaps(self) -> set[int]:
        return {b - a for members in self._groups for a, b in zip(members, members[1:])} or {1}

    @property
    def is_const(self) -> bool:
        return len(self._gaps()) == 1

    @property
    def stride(self) -> int:
        if not self.is_const:
            raise refusal(f"{self} has no constant stride.", NotImplementedError)
        return min(self._gaps())

    @property
    def _pb_replica_grouping(self) -> ReplicaGrouping:
        return self

    @property
    def group_size(self) -> int:
        return len(self._groups[0])

    @property
    def num_groups(self) -> int:
        return len(self._groups)

    @property
    def assignment(self) -> list[int]:
        group_of = {r: group for group, members in enumerate(self._groups) for r in members}
        return [group_of[replica] for replica in sorted(group_of)]

    def transpose(self) -> ReplicaGrouping:
        """Group the first members of all groups together, then the second, and so on."""
        rank_of = {r: rank for members in self._groups for rank, r in enumerate(members)}
        return self._assigned(self._ir, [rank_of[replica] for replica in sorted(rank_of)])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ReplicaGrouping):
            raise refusal(f"Cannot compare a grouping with {type(other).__name__}.", TypeError)
        return self._ir is other._ir and self._groups == other._groups

    def __repr__(self) -> str:
        return f"ReplicaGrouping(assignment={self.assignment})"

    def __getattr__(self, name: str) -> Any:
        raise not_emulated(f"ReplicaGrouping.{name}")
