"""Communication between the processes that `torchrun` or `poprun` started, or a single one.

What needs the others is collective: every process makes the same calls in the same order.
"""

from __future__ import annotations

import atexit
import functools
import importlib
import itertools
import os
from collections import Counter
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Iterator, Mapping, Sequence, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from ipu_lm.core.errors import Stopped, UserError, describe
from ipu_lm.core.state import LazyTensors
from ipu_lm.core.watchdog import Watchdog, defer_to_first_process, lost_contact

Value = TypeVar("Value")

_TIME_TO_JOIN = timedelta(minutes=5)
# A peer may be slow for any length of time. It is the watchdog that notices a dead one.
_PATIENCE = timedelta(days=20)
_groups: dict[tuple[tuple[int, ...], str, str], Any] = {}
_instances: Any = None  # the MPI communicator of poprun's instances, while they are joined
_group_numbers = itertools.count()
_joins = 0
_store_uses: Counter[str] = Counter()  # in this join
_inside_join = False
_owns_group = False  # A script may have made the default group itself.


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def local_world_size() -> int:
    """The processes on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", world_size()))


def rank() -> int:
    return int(os.environ.get("RANK", "0")) if _instances is None else _instances.Get_rank()


def is_alone() -> bool:
    return _instances is None and world_size() == 1


def is_joined() -> bool:
    """Whether this is one of torchrun's processes, inside `join_processes`."""
    return _inside_join


@contextmanager
def join_instances(count: int) -> Iterator[None]:
    """Connect the `count` instances that poprun started. It ends them all if one fails."""
    global _instances
    if count > 1:
        try:
            _instances = importlib.import_module("mpi4py.MPI").COMM_WORLD
        except ImportError as error:
            raise UserError(
                "poprun's instances need mpi4py to agree on checkpoints: pip install mpi4py"
            ) from error
    try:
        yield
    finally:
        _instances = None


@contextmanager
def join_processes(backend: str) -> Iterator[None]:
    """Connect to the other processes, if any, and for `cuda` take this one's GPU.

    Leaving without an error waits for the others. If one dies, the rest raise a UserError when
    they next need it, or are ended with the same message if they don't get that far.
    """
    global _inside_join, _joins
    if world_size() == 1 or _inside_join:
        yield
        return
    if backend == "cuda":
        _take_local_gpu()
    watchdog = Watchdog(rank(), world_size())
    _inside_join, _joins, finished = True, _joins + 1, False
    _store_uses.clear()
    try:
        _connect(watchdog)
        yield
        barrier()
        finished = True
    except Stopped:
        barrier()
        finished = True
        raise
    except UserError:
        # While still connected: the others would fail for want of this one, and hide its cause.
        defer_to_first_process()
        raise
    finally:
        _inside_join = False
        watchdog.close()
        if not finished and _owns_group:
            atexit.unregister(_disconnect)
            # NCCL would wait for ever for transfers that a failure left unfinished.
            if backend != "cuda":
                _disconnect()


def _connect(watchdog: Watchdog) -> None:
    global _owns_group
    try:
        if not dist.is_initialized():  # The group lasts until exit, or until an error.
            # Under the same keys, a later group would find the addresses of the one before it.
            store = dist.PrefixStore(f"ipu-lm-{next(_group_numbers)}", _store())
            dist.init_process_group(
                "gloo", store=store, rank=rank(), world_size=world_size(), timeout=_TIME_TO_JOIN
            )
            atexit.register(_disconnect)
            _owns_group = True
        watchdog.connect(_first_machine(), broadcast)
    except (RuntimeError, ValueError, OSError) as error:
        raise UserError(f"cannot join the other processes: {describe(error)}") from error


@functools.lru_cache(maxsize=None)
def _store() -> Any:
    """The key-value store through which the processes find each other."""
    store, _, _ = next(dist.rendezvous("env://", timeout=_TIME_TO_JOIN))
    return store


def shared_store(name: str) -> Any:
    """A key-value store that is shared by each process's nth call with this name; None if alone."""
    if not (_inside_join and dist.is_initialized()):
        return None
    _store_uses[name] += 1
    store = dist.distributed_c10d._get_default_store()
    return dist.PrefixStore(f"ipu-lm/{_joins}/{name}/{_store_uses[name]}", store)


def _disconnect() -> None:
    global _owns_group
    if dist.is_initialized():
        dist.destroy_process_group()
    _owns_group = False
    _groups.clear()


def barrier() -> None:
    """Wait until every process is here."""
    if _instances is not None:
        _instances.barrier()
    else:
        _meet("barrier", None)


def broadcast(value: Value) -> Value:
    """Return rank 0's value in every process. It should be small and plain, like JSON."""
    if _instances is not None:
        return _instances.bcast(value)
    return _meet("broadcast", None if rank() else value)[0]


def gather(value: Value) -> list[Value]:
    """Return every process's value, in order of rank."""
    if _instances is not None:
        return _instances.allgather(value)
    return _meet("gather", value)


def _meet(kind: str, value: Any) -> list[Any]:
    """Gather a value from every process, and check that all are making the same kind of call.

    `barrier`, `broadcast` and `gather` all use this one collective, so that a mismatch raises and
    doesn't hang.
    """
    entries = [(kind, value)] * world_size()
    if world_size() > 1:
        with peer_errors():
            dist.all_gather_object(entries, (kind, value), everyone())
    kinds, values = zip(*entries)
    if other := first_to_differ(kinds):
        raise UserError(
            f"process {other} is at another point of the run than process 0; every process must "
            "make the same calls to ipu_lm, with the same settings"
        )
    return list(values)


def first_to_differ(values: Sequence[Any]) -> int:
    """The first rank whose value is not rank 0's, or else 0."""
    return next((index for index, value in enumerate(values) if value != values[0]), 0)


def agree(facts: Mapping[str, Any], remedy: str) -> None:
    """Raise in every process unless each of the named `facts` is equal in all of them."""
    everyones = gather(dict(facts))
    if other := first_to_differ(everyones):
        ours, theirs = everyones[0], everyones[other]
        name = next(n for n in {**ours, **theirs} if ours.get(n, ...) != theirs.get(n, ...))
        raise UserError(
            f"{name} is {theirs.get(name)} in process {other}, but {ours.get(name)} in process 0; "
            f"{remedy}"
        )


def all_gather_tensors(
    own: Mapping[str, Tensor], like: Mapping[str, Tensor]
) -> Mapping[str, Tensor]:
    """Complete each process's tensors, which are `like` these, with copies of the rest."""
    holders, received = _holders(own, like), {}
    for name, ranks in holders.items():
        if len(ranks) < world_size():
            tensor = own[name] if rank() == ranks[0] else _room_for(like[name])
            with peer_errors():
                dist.broadcast(tensor, ranks[0], everyone())
            if name not in own:
                received[name] = tensor
    return LazyTensors(holders, lambda name: (own if name in own else received)[name])


@contextmanager
def serving_tensors(
    own: Mapping[str, Tensor], like: Mapping[str, Tensor]
) -> Iterator[Mapping[str, Tensor]]:
    """Let rank 0 read everyone's tensors, one at a time and in any order.

    The others answer its requests until it leaves the block. They then enter it with no tensors.
    """
    holders = _holders(own, like)

    def fetch(name: str) -> Tensor:
        if name in own:
            return own[name]
        broadcast(name)
        tensor = _room_for(like[name])
        with peer_errors():
            dist.recv(tensor, holders[name][0], everyone())
        return tensor

    if rank() == 0:
        try:
            yield LazyTensors(holders, fetch)
        finally:
            broadcast(None)
        return
    while name := broadcast(""):
        if holders[name][0] == rank():
            with peer_errors():
                dist.send(own[name], 0, everyone())
    yield {}


def _holders(own: Mapping[str, Tensor], like: Mapping[str, Tensor]) -> dict[str, list[int]]:
    held = gather(set(own))
    return {name: [each for each, names in enumerate(held) if name in names] for name in like}


def _room_for(like: Tensor) -> Tensor:
    """Allocate a tensor to receive into. A State's floats are always float32."""
    return torch.empty(like.shape, dtype=torch.float32 if like.is_floating_point() else like.dtype)


def everyone() -> Any:
    """The group of all processes, for tensors on the CPU."""
    return group_of(range(world_size()), "gloo")


def group_of(members: Sequence[int], transport: str, purpose: str = "") -> Any:
    """Return the process group of `members`. Every process must call this, member or not.

    Each `purpose` gets a group, and so a queue, of its own.
    """
    if not dist.is_initialized():
        raise ValueError("several processes work together only inside `with join_processes(...)`")
    key = (tuple(sorted(members)), transport, purpose)
    if key not in _groups:
        _groups[key] = dist.new_group(list(key[0]), _PATIENCE, transport)
    return _groups[key]


@contextmanager
def peer_errors() -> Iterator[None]:
    """Turn the errors of `torch.distributed` calls into a message that a process has gone."""
    try:
        yield
    except torch.cuda.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise UserError(f"{lost_contact(rank())} ({describe(error)})") from error


def _first_machine() -> str:
    alone = local_world_size() == world_size()
    return "127.0.0.1" if alone else os.environ["MASTER_ADDR"]


def _take_local_gpu() -> None:
    gpus = torch.cuda.device_count()
    if local_world_size() > gpus:
        raise UserError(
            f"{local_world_size()} processes on this machine need a GPU each, and it has "
            f"{gpus}: lower torchrun's --nproc_per_node, or use --backend cpu"
        )
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", rank())))
