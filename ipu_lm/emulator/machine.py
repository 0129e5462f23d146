"""The emulated machine: how many IPUs it has, and which are attached."""

from __future__ import annotations

import weakref

DEFAULT_IPUS = 64

_ipus = DEFAULT_IPUS
# Weak, because the SDK also frees a device whose owner is garbage-collected.
_attachments: weakref.WeakSet[Attachment] = weakref.WeakSet()


class NotEnoughIpusError(RuntimeError):
    """More IPUs were asked for than are free."""


class Attachment:
    """A claim on some of the machine's IPUs."""

    def __init__(self, count: int) -> None:
        self.count = count

    def detach(self) -> None:
        """Free the IPUs. Calling this twice is harmless."""
        _attachments.discard(self)


def configure(ipus: int = DEFAULT_IPUS) -> None:
    """Set how many IPUs the machine has."""
    global _ipus
    if ipus < 0:
        raise ValueError(f"A machine cannot have {ipus} IPUs.")
    _ipus = ipus


def total_ipus() -> int:
    return _ipus


def attached_ipus() -> int:
    return sum(attachment.count for attachment in _attachments)


def attach(count: int) -> Attachment:
    """Claim `count` IPUs until the result is detached or dropped."""
    in_use = attached_ipus()
    if in_use + count > _ipus:
        raise NotEnoughIpusError(
            f"Cannot attach {count} IPU(s): the emulated machine has {_ipus}, "
            f"of which {in_use} are already attached."
        )
    attachment = Attachment(count)
    _attachments.add(attachment)
    return attachment
