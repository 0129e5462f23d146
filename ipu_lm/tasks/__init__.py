"""The built-in tasks. Each folder has one's settings, readers, metric, predictor and commands."""
