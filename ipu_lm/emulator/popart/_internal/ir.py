"""The names that programs import as `popart._internal.ir`."""

# ruff: noqa: F401
from __future__ import annotations

from enum import Enum
from types import SimpleNamespace
from typing import NamedTuple, Sequence

from ...popxl.context import ExecutionContext
from ...popxl.transforms import ExpectedConnectionType
from ...unsupported import missing_names
from . import op
from .graph import Graph, GraphId, Region, Tensor, TopoCons
from .op import Op


class ExpectedConnection(NamedTuple):
    """An input or output of a gradient graph, named by a tensor of the forward graph."""

    fwdId: str
    type: ExpectedConnectionType


class BwdGraphInfo(NamedTuple):
    """A gradient graph and the meaning of its inputs and outputs."""

    bwdGraphId: GraphId
    expectedInputs: Sequence[ExpectedConnection]
    expectedOutputs: Sequence[ExpectedConnection]


class PatternsLevel(Enum):
    """How many of PopART's rewrites to apply."""

    NoPatterns, Minimal, Default, All = range(4)


class Patterns(NamedTuple):
    """A choice of PopART's rewrites."""

    level: PatternsLevel


patterns = SimpleNamespace(Patterns=Patterns, PatternsLevel=PatternsLevel)
view = SimpleNamespace(Region=Region)

__getattr__ = missing_names("popart._internal.ir")
