"""The version of ipu-lm, which a checkout knows without being installed."""

VERSION = "0.1.0"
