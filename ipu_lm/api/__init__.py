"""The functions and classes that `ipu_lm` exports."""
