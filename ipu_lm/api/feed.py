"""A user's data as the trainer's feed, which resumes where it stopped, random numbers included."""

from __future__ import annotations

import itertools
import math
import random
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch.utils.data import IterableDataset

from graphs import Graph
from ipu_lm.api.examples import Examples, Streams, row_count, weighted
from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError
from ipu_lm.data.feed import StepBatch
from ipu_lm.training.agreement import checksum
from ipu_lm.training.settings import TrainingSettings

_SAMPLED_EXAMPLES = 256  # of a data set, for its fingerprint


class RandomState:
    """The generators that a data set may draw from: Python's, NumPy's, torch's and a loader's."""

    def __init__(self, loader: Any = None) -> None:
        owners = (loader, getattr(getattr(loader, "batch_sampler", None), "sampler", None))
        own = (getattr(owner, "generator", None) for owner in owners)
        self._torch = [torch.default_generator, *(g for g in own if isinstance(g, torch.Generator))]

    def get(self) -> list[Any]:
        """Return the generators' states as JSON."""
        name, keys, *rest = np.random.get_state()
        states = [generator.get_state().numpy().tobytes().hex() for generator in self._torch]
        return [random.getstate(), [name, np.asarray(keys).tolist(), *rest], states]

    def set(self, state: Sequence[Any]) -> None:
        (version, words, gaussian), of_numpy, of_torch = state
        random.setstate((version, tuple(words), gaussian))
        np.random.set_state(tuple(of_numpy))
        for generator, text in zip(self._torch, of_torch):
            generator.set_state(torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8))

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Seed the generators with 0 inside the block, and restore their states afterwards."""
        before = self.get()
        random.seed(0)
        np.random.seed(0)
        for generator in self._torch:
            generator.manual_seed(0)
        try:
            yield
        finally:
            self.set(before)


class ExampleFeed:
    """Epochs of a user's examples, with weights that make each step's summed loss a mean.

    Constructing it reads the first batch. Nothing else is read ahead, so a data set draws its
    random numbers between steps, as in a plain training loop, and never during dropout.
    """

    def __init__(
        self, model: Graph, examples: Examples, training: TrainingSettings, shuffle: bool
    ) -> None:
        self._model, self._examples, self._training = model, examples, training
        self._size, self._shuffle = training.global_batch_size, shuffle
        self.random_state, loader = RandomState(examples.loader), examples.loader
        self.is_indexed = loader is None and bool(examples.count)
        self.epoch_steps = math.ceil(examples.count / self._size) if examples.count else None
        if loader is not None and not isinstance(loader.dataset, IterableDataset):
            self.epoch_steps = len(loader) if hasattr(loader.batch_sampler, "__len__") else None
        self._random_at_start, batches = self.random_state.get(), self._epoch(0)
        if not (first := next(batches, None)):
            raise UserError("the data holds no examples")
        self.first = first
        self._first_epoch: Iterator[Streams] = itertools.chain([first], batches)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the number of steps and, if it is indexed and repeatable, of the data."""
        count, digests = self._examples.count or 0, set()
        stride = 1 if self._examples.is_arrays else max(1, count // _SAMPLED_EXAMPLES)
        for _ in range(2 if count else 0):
            with self.random_state.borrowed():
                sample = self._examples.batches(self._size, range(0, count, stride))
                digests.add(checksum(array for batch in sample for array in batch.values()))
        return f"{self.epoch_steps} steps, {digests.pop() if len(digests) == 1 else None}"

    def most_rows(self, steps: int, exactly: bool = False) -> int:
        return self._size

    def steps(self, position: Mapping[str, Any] | None) -> Iterator[StepBatch]:
        epoch, done, batches, at_start = 0, 0, self._first_epoch, self._random_at_start
        if position:
            epoch, done, at_start = position["epoch"], position["done"], position["epoch_random"]
            batches = self._resumed(position)
        while True:
            for number, batch in enumerate(batches, done + 1):
                if (rows := row_count(batch)) > self._size:
                    raise UserError(
                        f"the DataLoader gave a batch of {rows} rows; set global_batch_size to "
                        "the most that it gives"
                    )
                done = number
                place = {"epoch": epoch, "done": done, "epoch_random": at_start, "batch": batch}
                yield StepBatch(weighted(self._model, batch), rows, place)
            if not done:
                raise UserError(
                    "the data ran out, and is empty when read again, as a generator is; give a "
                    "list or a data set, or train for fewer steps or epochs"
                )
            epoch, done, at_start = epoch + 1, 0, self.random_state.get()
            if epoch >= self._training.epochs and not self._training.steps:
                return
            batches = self._epoch(epoch)

    def stored_position(self, batch: StepBatch) -> dict[str, Any]:
        """Return the position after the latest batch and the generators' states, as JSON."""
        place = batch.position
        return {
            **place,
            "batch": checksum(place["batch"].values()),
            "random": self.random_state.get(),
        }

    def _epoch(self, epoch: int, skipped: int = 0) -> Iterator[Streams]:
        order: Any = range(self._examples.count or 0)
        if self._shuffle and order:
            seed = [self._training.seed, epoch]
            order = np.random.RandomState(seed).permutation(len(order)).tolist()
        return self._examples.batches(self._size, order[skipped * self._size :])

    def _resumed(self, position: Mapping[str, Any]) -> Iterator[Streams]:
        """The rest of a checkpoint's epoch. Data that can't be indexed is read up to that place."""
        epoch, done = position["epoch"], position["done"]
        batches = self._epoch(epoch, done)
        if not self._examples.count:
            if self._examples.is_one_shot:
                batches = self._first_epoch
            else:
                self.random_state.set(position["epoch_random"])
            last = next(itertools.islice(batches, done - 1, None), None)
            if last is None:
                raise UserError(f"the data ends before the checkpoint's place, batch {done}")
            if checksum(last.values()) != position["batch"]:
                logger.warning(
                    f"Batch {done} is not what it was before the checkpoint, so this run will "
                    "differ from an unbroken one"
                )
        self.random_state.set(position["random"])
        return batches
