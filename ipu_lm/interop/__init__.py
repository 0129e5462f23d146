"""Models in the Transformers format: reading them, exporting to it, and random weights."""
