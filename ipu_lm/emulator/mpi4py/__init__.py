"""A stand-in for mpi4py, whose world is the emulated `poprun`'s instances."""
