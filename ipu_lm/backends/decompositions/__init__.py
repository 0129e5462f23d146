"""Simpler forms of torch operations, for IPUs. Importing a module here fills the table."""

from ipu_lm.backends.decompositions import arithmetic, indexing
from ipu_lm.backends.decompositions.table import DECOMPOSITIONS, Unsupported

__all__ = ["DECOMPOSITIONS", "Unsupported", "arithmetic", "indexing"]
