"""Transforms of graphs."""

# ruff: noqa: F401
from ...unsupported import missing_names
from .autodiff import autodiff
from .exchange import decompose_sum, io_tile_exchange, merge_exchange
from .grad_graph_info import ExpectedConnection, ExpectedConnectionType, GradGraphInfo

__getattr__ = missing_names("popxl.transforms")
