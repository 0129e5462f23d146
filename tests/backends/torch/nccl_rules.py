"""Records each rank's calls on the devices' groups, and holds them to NCCL's rules.

Gloo forgives a breach of either rule, and NCCL may hang:

1. A rank waits for its calls on one group before it uses another.
2. The calls have one order on all ranks. So they must all end even though each rank's run one after
   another, and each runs only when its other ends do.
"""

import contextlib
import inspect
from collections import deque, namedtuple
from unittest import mock

from torch import distributed as dist

from ipu_lm.backends.torch.device import Processor
from ipu_lm.core import distributed

Call = namedtuple("Call", "group kind ranks size")
Wait = namedtuple("Wait", "call")  # by its place in the rank's log

_COLLECTIVES = "all_reduce all_to_all_single all_gather broadcast reduce barrier"


@contextlib.contextmanager
def recording(on_gpus):
    """Yields this rank's log. A CPU asks for NCCL as a GPU does, and is given gloo."""
    log, names, group_of = [], {}, distributed.group_of

    def noted_group(members, transport, purpose=""):
        group = group_of(members, transport if on_gpus else "gloo", purpose)
        if transport == "nccl":
            names[group] = purpose, tuple(members)
        return group

    def noted(kind, function):
        def call(*args, **kwargs):
            given = inspect.signature(function).bind(*args, **kwargs).arguments
            if given.get("group") not in names:
                return function(*args, **kwargs)
            name, rank = names[given["group"]], distributed.rank()
            size = given["tensor"].numel() if "tensor" in given else None
            if "send" in kind or "recv" in kind:
                ends = (rank, given["dst"]) if "send" in kind else (given["src"], rank)
                log.append(Call(name, "transfer", ends, size))
            else:
                log.append(Call(name, kind, name[1], size))
            wait, work = Wait(len(log) - 1), function(*args, **kwargs)
            if not (kind in ("isend", "irecv") or given.get("async_op")):
                log.append(wait)
                return work
            return mock.Mock(wait=lambda: (work.wait(), log.append(wait)))

        return call

    kinds = ["send", "isend", "recv", "irecv", *_COLLECTIVES.split()]
    calls = {kind: noted(kind, getattr(dist, kind)) for kind in kinds}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(Processor, "transport", "nccl"))
        stack.enter_context(mock.patch.object(distributed, "group_of", noted_group))
        stack.enter_context(mock.patch.multiple(dist, **calls))
        yield log


def check(logs):
    for rank, log in enumerate(logs):
        unwaited = {}
        for place, entry in enumerate(log):
            if isinstance(entry, Wait):
                del unwaited[entry.call]
                continue
            for other in unwaited.values():
                assert other.group == entry.group, f"rank {rank} left {other} unwaited at {entry}"
            unwaited[place] = entry
        assert not unwaited, f"rank {rank} never waits for {unwaited}"

    queues = [deque(entry for entry in log if isinstance(entry, Call)) for log in logs]
    while any(queues):
        heads = [queue[0] if queue else None for queue in queues]
        met = [call for call in heads if call and all(heads[rank] == call for rank in call.ranks)]
        assert met, f"the ranks wait for each other in {heads}"
        for rank in met[0].ranks:
            queues[rank].popleft()
