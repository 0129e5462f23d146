"""What is computed: models as plain PyTorch stages. Nothing here knows how they run."""

from graphs.graph import Graph, Stream
from graphs.operations import add_norm, linear_cross_entropy, packed_attention

__all__ = ["Graph", "Stream", "add_norm", "linear_cross_entropy", "packed_attention"]
