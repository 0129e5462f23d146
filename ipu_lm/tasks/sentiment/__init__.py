"""Classifying texts, with an LSTM or an encoder."""
