"""How each torch operation is written in PopXL. Importing a module here fills the table."""

from ipu_lm.backends.popxl.rules import elementwise, indexing, layers, reductions
from ipu_lm.backends.popxl.rules.table import RULES, Lowering, Unsupported, rule

__all__ = [
    "RULES",
    "Lowering",
    "Unsupported",
    "elementwise",
    "indexing",
    "layers",
    "reductions",
    "rule",
]
