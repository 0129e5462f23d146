"""Proves, with no device, that a Program runs to its end and trains the whole graph.

What a device knows depends only on its own instructions, so each is followed alone. That leaves
the points where devices meet, which `linearise` then plays against each other.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from typing import TYPE_CHECKING

from ipu_lm.program.instructions import (
    Backward,
    Clip,
    Forward,
    Kind,
    Load,
    Operation,
    Receive,
    Reduce,
    Send,
    Store,
    Update,
    WeightGradients,
)
from ipu_lm.program.program import Program
from ipu_lm.program.replay import ProgramError, linearise

if TYPE_CHECKING:
    from graphs import Graph


def check_program(program: Program, graph: Graph) -> None:
    """Raise ProgramError at the first fault."""
    _check_blocks(program, graph)
    written_out = (getattr(step, "micro_batch", None) for step in sum(program.devices, ()))
    if all(micro_batch is None for micro_batch in written_out):
        # Repeat treats all micro-batches alike, so three show whatever more would.
        few = min(3, program.batch.micro_batches)
        batch = dataclasses.replace(program.batch, micro_batches=few)
        program = dataclasses.replace(program, batch=batch)
    for device in range(len(program.devices)):
        _Device(program, device).follow()
    list(linearise(program))


def _check_blocks(program: Program, graph: Graph) -> None:
    stages = [stage for block in program.blocks for stage in block.stages]
    if stages != list(range(len(graph.stage_names))):
        raise ProgramError(f"the blocks hold stages {stages}, not each stage once and in order")
    for block in program.blocks:
        if not 0 <= block.device < len(program.devices):
            raise ProgramError(f"{block.name} is on device {block.device}, which has no program")
        read = {name for stage in block.stages for name in graph.stage_parameters(stage).values()}
        if read != set(block.parameters) or not read.issuperset(block.updates):
            raise ProgramError(f"{block.name} lists other parameters than its stages read")
    trainable = {name for name, tensor in graph.named_parameters() if tensor.requires_grad}
    for stage in range(program.first_trained if program.training else 0):
        skipped = trainable.intersection(graph.stage_parameters(stage).values())
        _require(not skipped, f"the backward pass never reaches {sorted(skipped)[:1]}")
    for device in range(len(program.devices)):
        blocks = [block for block in program.blocks if block.device == device]
        updates = Counter(name for block in blocks for name in block.updates)
        for name in (name for block in blocks for name in block.parameters):
            if updates[name] != (name in trainable):
                raise ProgramError(f"device {device} updates {name} {updates[name]} times")


class _Device:
    """What one device holds and has done, after each of its instructions."""

    def __init__(self, program: Program, device: int) -> None:
        self.program, self.device = program, device
        self.micro_batches = range(program.batch.micro_batches)
        self.blocks = {i: block for i, block in enumerate(program.blocks) if block.device == device}
        self.trained = set(filter(program.runs_backward, self.blocks))
        self.loaded: dict[int, set[Kind]] = {index: set() for index in self.blocks}
        self.unsaved: dict[int, set[Kind]] = {index: set() for index in self.blocks}
        # For each block, the micro-batches run forward, with whether their activations were kept.
        self.forwards: dict[int, dict[int, bool]] = {index: {} for index in self.blocks}
        self.backwards: dict[int, set[int]] = {index: set() for index in self.blocks}
        self.deferred: set[tuple[int, int]] = set()  # block and micro-batch
        self.held: set[tuple[int, str, int | None]] = set()  # consuming block, payload, micro-batch
        self.reduced: set[int] = set()
        self.updated: set[int] = set()
        self.clipped = False

    def follow(self) -> None:
        for operation in self.program.operations(self.device):
            try:
                self._apply(operation)
            except ProgramError as fault:
                raise ProgramError(f"device {self.device}, {operation}: {fault}") from None
        self._check_finished()

    def _apply(self, operation: Operation) -> None:
        if not isinstance(operation, (Send, Clip)):
            _require(operation.block in self.blocks, "the block is not on this device")
        if isinstance(operation, (Backward, Reduce, Clip, Update)):
            _require(self.program.training, "the program doesn't train")
        getattr(self, f"_{type(operation).__name__.lower()}")(operation)

    def _load(self, load: Load) -> None:
        _require(not self.loaded[load.block].intersection(load.kinds), "already loaded")
        self.loaded[load.block].update(load.kinds)

    def _store(self, store: Store) -> None:
        block = store.block
        self._need(block, *store.kinds)
        lost = self.unsaved[block].difference(store.kinds)
        _require(not lost, f"changes to {', '.join(sorted(lost))} are lost")
        kept = {micro_batch for micro_batch, keep in self.forwards[block].items() if keep}
        _require(kept <= self.backwards[block], "kept activations still need these weights")
        _require(not self._defers(block), "deferred gradients have yet to be added")
        self.loaded[block].clear()
        self.unsaved[block].clear()

    def _forward(self, forward: Forward) -> None:
        block, micro_batch = forward.block, self._micro_batch(forward)
        _require(micro_batch not in self.forwards[block], "runs twice")
        self._need(block, "weights")
        if block > 0:
            self._take(block, "activations", micro_batch)
        self.forwards[block][micro_batch] = forward.keep
        if block + 1 < len(self.program.blocks):
            self.held.add((block + 1, "activations", micro_batch))

    def _backward(self, backward: Backward) -> None:
        block, micro_batch = backward.block, self._micro_batch(backward)
        _require(micro_batch not in self.backwards[block], "runs twice")
        _require(micro_batch in self.forwards[block], "comes before its Forward")
        kept = self.forwards[block][micro_batch]
        _require(kept != backward.recompute, f"its Forward has keep={kept}")
        self._need(block, "weights", "gradients")
        if block + 1 < len(self.program.blocks):
            self._take(block, "gradients", micro_batch)
        self.backwards[block].add(micro_batch)
        self.unsaved[block].add("gradients")
        if self.program.runs_backward(block - 1):
            self.held.add((block - 1, "gradients", micro_batch))
        if backward.defer:
            self.deferred.add((block, micro_batch))

    def _weightgradients(self, gradients: WeightGradients) -> None:
        place = gradients.block, self._micro_batch(gradients)
        _require(place in self.deferred, "no Backward has deferred them")
        self.deferred.remove(place)

    def _defers(self, block: int) -> bool:
        return any(index == block for index, _ in self.deferred)

    def _send(self, send: Send) -> None:
        self._take(send.block, send.payload, send.micro_batch)
        device = self.program.blocks[send.block].device
        _require(send.peer == device, f"a Send has no Receive unless it goes to device {device}")

    def _receive(self, receive: Receive) -> None:
        self.held.add((receive.block, receive.payload, receive.micro_batch))

    def _reduce(self, reduce: Reduce) -> None:
        _require(reduce.block not in self.reduced, "runs twice")
        self._need(reduce.block, "gradients")
        updates = set(self.blocks[reduce.block].updates)
        for index, block in self.blocks.items():
            if index == reduce.block or not updates.isdisjoint(block.parameters):
                complete = len(self.backwards[index]) == len(self.micro_batches)
                complete = complete and not self._defers(index)
                _require(complete, f"block {index} has gradients still to add")
        self.reduced.add(reduce.block)
        self.unsaved[reduce.block].add("gradients")

    def _clip(self, clip: Clip) -> None:
        _require(not self.clipped, "runs twice")
        _require(self.reduced == self.trained, "comes before a Reduce")
        self.clipped = True

    def _update(self, update: Update) -> None:
        _require(update.block not in self.updated, "runs twice")
        _require(self.clipped, "comes before Clip")
        self._need(update.block, "weights", "gradients", "moments")
        self.updated.add(update.block)
        self.unsaved[update.block] = {"weights", "moments"}

    def _check_finished(self) -> None:
        for index in self.blocks:
            where = f"device {self.device}: block {index}"
            every = len(self.micro_batches)
            _require(len(self.forwards[index]) == every, f"{where} misses a Forward")
            if index in self.trained:
                _require(len(self.backwards[index]) == every, f"{where} misses a Backward")
            if self.program.training and self.blocks[index].updates:
                _require(index in self.updated, f"{where} is never updated")
            _require(not self.loaded[index], f"{where} is never stored")
        _require(not self.held, f"device {self.device} never uses or sends {sorted(self.held)[:1]}")

    def _micro_batch(self, work: Forward | Backward | WeightGradients) -> int:
        if work.micro_batch is None or work.micro_batch not in self.micro_batches:
            raise ProgramError("there is no such micro-batch")
        return work.micro_batch

    def _need(self, block: int, *kinds: Kind) -> None:
        for kind in kinds:
            _require(kind in self.loaded[block], f"its {kind} are not loaded")

    def _take(self, block: int, payload: str, micro_batch: int | None) -> None:
        _require((block, payload, micro_batch) in self.held, f"its {payload} are not here")
        self.held.remove((block, payload, micro_batch))


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ProgramError(fault)
