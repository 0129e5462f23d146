"""How each aten operation is written in PopXL. Importing a module here fills the table."""

from ipu_lm.backends.popxl.rules import elementwise, indexing, layers
from ipu_lm.backends.popxl.rules.table import RULES, Lowering, rule

__all__ = ["RULES", "Lowering", "elementwise", "indexing", "layers", "rule"]
