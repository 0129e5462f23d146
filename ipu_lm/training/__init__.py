"""The one training loop, with its rate schedule, checkpoints and logs."""
