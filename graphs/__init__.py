"""What is computed: models as plain PyTorch stages. Nothing here knows how they run."""

from graphs.graph import Graph, Stream

__all__ = ["Graph", "Stream"]
