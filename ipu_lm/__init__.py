"""Train language models on Graphcore IPUs, or on a CPU with the same graphs."""
