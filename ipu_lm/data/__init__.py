"""Readers, packing and the order of examples: NumPy on the host, with no torch."""
