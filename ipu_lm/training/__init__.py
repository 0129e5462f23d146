"""The one trainer, with its settings, checkpoints, logs and predictor."""
