"""What every layer uses: errors, limits, state, storage, logging and the group of processes."""
