"""The functions that `ipu_lm` exports for training and planning."""
