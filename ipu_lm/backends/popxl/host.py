"""The layout of one call's arrays on the host."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np

from ipu_lm.program.program import Batch


@dataclass(frozen=True)
class HostLayout:
    """PopXL's arrays are `[transfers, this instance's replicas, ...]`, less any axis of one.

    A transfer is a micro-batch. A stream that is used once a step takes the first rows.
    """

    batch: Batch
    instance: int = 0
    instances: int = 1

    def rows_in(self, stream: Any, steps: Sequence[np.ndarray]) -> np.ndarray:
        """From each step's data for all replicas, in the order of `Batch.rows_of`."""
        data = np.stack(steps).reshape(-1, self.batch.replicas, *stream.shape)
        start = self.instance * self._local_replicas
        return self._padded(stream, data[:, start : start + self._local_replicas])

    def rows_out(self, array: np.ndarray, row_shape: Sequence[int]) -> np.ndarray:
        """`[device iterations, rows, ...]`. With several instances, each replica sent all rows."""
        if self.instances > 1:
            array = array.reshape(self._transfers, self._local_replicas, -1)[:, 0]
        return array.reshape(self.batch.device_iterations, self.batch.rows, *row_shape)

    def per_step_in(self, stream: Any, steps: Sequence[Sequence[float]]) -> np.ndarray:
        return self._padded(stream, np.asarray(steps)[:, None])

    def per_step_out(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(self._transfers, self._local_replicas, -1)[:, 0]

    @property
    def _transfers(self) -> int:
        return self.batch.device_iterations * self.batch.micro_batches

    @property
    def _local_replicas(self) -> int:
        return self.batch.replicas // self.instances

    def _padded(self, stream: Any, data: np.ndarray) -> np.ndarray:
        leading = (self._transfers, self._local_replicas)
        array = np.zeros((*leading, *stream.shape), stream.dtype.as_numpy())
        array[: len(data)] = data
        return array.reshape(*(size for size in leading if size > 1), *stream.shape)
