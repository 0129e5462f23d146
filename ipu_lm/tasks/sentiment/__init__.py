"""Sentiment classification, written with `ipu_lm.task_kit` and the encoder that tasks share."""
