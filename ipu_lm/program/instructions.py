"""What a device can be told to do. `block` is an index into `Program.blocks`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, Union

Kind = Literal["weights", "gradients", "moments"]
Payload = Literal["activations", "gradients"]


@dataclass(frozen=True)
class Load:
    """Bring a block's tensors from the store to the device.

    Gradients that nothing has stored in this step start at zero.
    """

    block: int
    kinds: tuple[Kind, ...]


@dataclass(frozen=True)
class Store:
    """Write these kinds back to the store, then free all that the block has loaded."""

    block: int
    kinds: tuple[Kind, ...]


@dataclass(frozen=True)
class Forward:
    """Run a block on a micro-batch.

    With `keep`, everything that its Backward needs stays on the device. Without, only the block's
    input is kept, and the Backward recomputes the rest.
    """

    block: int
    keep: bool
    micro_batch: int | None = None


@dataclass(frozen=True)
class Backward:
    """Add a micro-batch's gradients to the block's, and pass on those of its input.

    With `defer`, the products that give its matrices' gradients are left to a WeightGradients.
    """

    block: int
    recompute: bool
    micro_batch: int | None = None
    defer: bool = False


@dataclass(frozen=True)
class WeightGradients:
    """Add the gradients that a micro-batch's Backward deferred."""

    block: int
    micro_batch: int | None = None


@dataclass(frozen=True)
class Send:
    """Start sending what `block` needs for a micro-batch to its device, `peer`."""

    block: int
    payload: Payload
    peer: int
    micro_batch: int | None = None


@dataclass(frozen=True)
class Receive:
    """Wait for the Send from `peer` with the same block, payload and micro-batch."""

    block: int
    payload: Payload
    peer: int
    micro_batch: int | None = None


@dataclass(frozen=True)
class Reduce:
    """Sum the gradients that a block updates, over replicas and over devices that share them."""

    block: int


@dataclass(frozen=True)
class Clip:
    """Agree on the global gradient norm, and so on the factor for Update, or on skipping it."""


@dataclass(frozen=True)
class Update:
    """Apply the optimiser to the parameters in the block's `updates`."""

    block: int


Work = Union[Forward, Backward, Send, Receive]


@dataclass(frozen=True)
class Repeat:
    """Run `body` for each micro-batch in turn. Its instructions leave `micro_batch` unset."""

    body: tuple[Work, ...]

    @property
    def block(self) -> int:
        return self.body[0].block


Operation = Union[Load, Store, Work, WeightGradients, Reduce, Clip, Update]
Instruction = Union[Operation, Repeat]
