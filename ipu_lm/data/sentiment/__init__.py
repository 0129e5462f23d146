"""Labelled texts and word vectors: reading them, and laying texts out in rows."""
