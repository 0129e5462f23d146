"""Kernels in C, for float32 on a CPU. Each Python module wraps the C file of the same name."""
