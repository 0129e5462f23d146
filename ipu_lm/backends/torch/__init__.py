"""The torch back end, for CPUs and CUDA devices."""
