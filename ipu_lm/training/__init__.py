"""The trainer that all tasks share, with its settings, checkpoints, logs and predictor."""
