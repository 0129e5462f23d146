"""`ipu-lm answer` and `ipu-lm classify`, which use a trained model."""
