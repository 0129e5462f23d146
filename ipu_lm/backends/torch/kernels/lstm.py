"""The LSTM's modules, stopped at the end of a micro-batch's longest text.

On rows sorted by length little padding is left, and the LSTM stays on oneDNN's fused kernel, which
a `PackedSequence` would leave.
"""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional

from graphs.lstm import LstmLayer, MaxPooling

# oneDNN builds and keeps a kernel for each length that it meets.
_LENGTH_MULTIPLE = 8


def _cut(hidden: Tensor, lengths: Tensor) -> Tensor:
    longest = max(1, int(lengths.max()))
    return hidden[:, : longest + -longest % _LENGTH_MULTIPLE]


class CutLstmLayer(LstmLayer):
    def forward(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        outputs = super().forward(_cut(hidden, lengths), lengths)
        return functional.pad(outputs, (0, 0, 0, hidden.shape[1] - outputs.shape[1]))


class CutMaxPooling(MaxPooling):
    def forward(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        return super().forward(_cut(hidden, lengths), lengths)
