"""How replicas share an update: each sums, keeps moments for and updates a shard of each weight."""

from __future__ import annotations

import time
from collections import deque
from typing import Any, Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch import distributed as dist

from ipu_lm.core import distributed
from ipu_lm.core.state import Shards
from ipu_lm.program.memory import BUCKET_ELEMENTS, BUCKETS_UNDER_WAY
from ipu_lm.program.target import Link

Pieces = Sequence[Tensor]  # of one tensor: a view into each replica's shard


class Buckets:
    """Exchanges tensors' shards between replicas, in calls of about BUCKET_ELEMENTS.

    With `sums`, each replica ends with the sum of everyone's values in its own shard. Without, each
    replica's own shard replaces everyone else's copy of it. Only the order of the tensors decides
    the buckets, so a replica with nothing to compute makes the same calls as the rest.
    """

    def __init__(self, shards: Shards, group: Any, sums: bool) -> None:
        self._own, self._shards, self._group, self._sums = shards.index, shards, group, sums
        self._filling: list[Pieces] = []
        self._filled = 0
        self._under_way: deque[Callable[[], None]] = deque()

    def add(self, tensors: Iterable[Tensor]) -> None:
        """Add tensors, and send each bucket that fills. Don't change them until `finish`."""
        length = max(1, BUCKET_ELEMENTS // self._shards.count)
        for tensor in tensors:
            shards = self._shards.split(tensor)
            for start in range(0, len(shards[0]), length):
                pieces = [shard[start : start + length] for shard in shards]
                if self._filled + len(pieces[0]) > length:
                    self._start()
                self._filling.append(pieces)
                self._filled += len(pieces[0])

    def finish(self) -> None:
        if self._filling:
            self._start()
        while self._under_way:
            self._under_way.popleft()()

    def _start(self) -> None:
        """Start exchanging the current bucket by all-to-all, since Gloo has no reduce-scatter."""
        if len(self._under_way) == BUCKETS_UNDER_WAY:
            self._under_way.popleft()()
        bucket, self._filling, self._filled = self._filling, [], 0
        theirs = [list(pieces) for pieces in zip(*bucket)]  # by replica
        ours = [theirs[self._own]] * len(theirs)
        theirs[self._own] = ours[self._own] = []
        sources, targets = (theirs, ours) if self._sums else (ours, theirs)
        sent = torch.cat([piece for pieces in sources for piece in pieces])
        places = [piece for pieces in targets for piece in pieces]
        received = sent.new_empty(sum(map(len, places)))
        taken, given = ([sum(map(len, pieces)) for pieces in side] for side in (targets, sources))
        work = dist.all_to_all_single(received, sent, taken, given, self._group, async_op=True)

        def take_in(sent: Tensor = sent) -> None:
            work.wait()
            for place, values in zip(places, received.split(list(map(len, places)))):
                (place.add_ if self._sums else place.copy_)(values)

        self._under_way.append(take_in)


@distributed.peer_errors()
def measure_link(transport: str, device: torch.device, synchronise: Callable[[], None]) -> Link:
    """Time sums over all processes, with the copying into buckets that a step does too."""
    shards = Shards(distributed.world_size(), distributed.rank())
    buckets = Buckets(shards, distributed.group_of(range(shards.count), transport), sums=True)

    def seconds(elements: int) -> float:
        tensor, times = torch.zeros(elements, device=device), []
        for _ in range(4):
            distributed.barrier()
            began = time.perf_counter()
            buckets.add([tensor])
            buckets.finish()
            synchronise()
            times.append(time.perf_counter() - began)
        return max(distributed.gather(min(times)))

    elements = 2 * BUCKET_ELEMENTS
    sent = 4 * elements * (1 - 1 / shards.count)
    return Link(sent / seconds(elements), latency=seconds(shards.count))
