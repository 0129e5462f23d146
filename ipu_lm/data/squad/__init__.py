"""Extractive question answering, from files to packed rows and from logits to answers."""
