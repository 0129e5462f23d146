"""A DataLoader whose batches are as large as one call of the model."""

from __future__ import annotations

from typing import Any

import torch

from .enums import DataLoaderMode
from .errors import not_emulated, require
from .options import Options


class DataLoader(torch.utils.data.DataLoader):
    """`batch_size` is the micro-batch. The asynchronous modes give the same batches, in step."""

    def __init__(
        self,
        options: Options,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        num_workers: int = 0,
        drop_last: bool = True,
        persistent_workers: bool | None = None,
        auto_distributed_partitioning: bool = True,
        mode: DataLoaderMode = DataLoaderMode.Sync,
        async_options: dict[str, Any] | None = None,
        rebatched_worker_size: int | None = None,
        batch_sampler: Any = None,
        **kwargs: Any,
    ) -> None:
        require(isinstance(options, Options), "The first argument must be a poptorch.Options.")
        if batch_sampler is not None:
            raise not_emulated("DataLoader's batch_sampler")
        if options.Distributed.numProcesses > 1 and auto_distributed_partitioning:
            raise not_emulated("Partitioning a data set between processes")
        options._freeze()
        self._options = options
        super().__init__(
            dataset,
            batch_size=None if batch_size is None else batch_size * options._micro_batches,
            shuffle=bool(shuffle),
            num_workers=num_workers,
            drop_last=drop_last,
            persistent_workers=num_workers > 0
            if persistent_workers is None
            else persistent_workers,
            **kwargs,
        )

    @property
    def combinedBatchSize(self) -> int | None:
        return self.batch_size

    @property
    def options(self) -> Options:
        return self._options

    def terminate(self) -> None:
        """Stop the worker processes, if any are kept between epochs."""
        self._iterator = None
