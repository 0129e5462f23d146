"""Sentiment classification, written against the public API alone."""
